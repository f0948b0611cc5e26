// What the two products share: a block's weights, and the way from its sums to the output.
#pragma once

#include "ropewalk/cpu/kernels/layers.h"
#include "ropewalk/cpu/product_block.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

// Hides the projections: a block is a list of weight rows, each of which gives one sum for each row
// of x. A gated block lists all its gates first.
class Columns {
 public:
  // The list runs on by this many rows, to fill a last strip and to prefetch the next block's
  // first.
  static constexpr int kOverrun = 16;
  static constexpr int kMostSums = kMaxBlockColumns + kMaxLanes;

  Columns(const LinearParams& p, const ProductBlock& block);

  // Asks for the memory that Write will touch. A block's rows are too short for the hardware to.
  void Prefetch(int row) const;
  // Reads `count` sums, and up to a vector more.
  void Write(int row, const float* sums) const;

  const int count;
  const void* weights[kMaxBlockColumns + kOverrun];

 private:
  template <class T>
  void List(int projection, int column, int first, int end);

  const LinearParams& p_;
  const ProductBlock& block_;
  float biases_[kMostSums];
};

}  // namespace ropewalk::cpu::ROPEWALK_ISA
