// The device memory that this library owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Kernels leave the counters at zero and the mailboxes at all ones, as they found them, so no call
// begins with a memset.
struct ScratchHeader {
  uint32_t queue[2];
  uint32_t fold[2];
  alignas(256) double turns[kMaxRotaryDim / 2];
};

// The bytes that follow the header, in this order. The pieces' may hold anything.
struct ScratchSizes {
  size_t mailboxes = 0;
  size_t pieces = 0;

  bool Covers(const ScratchSizes& other) const {
    return mailboxes >= other.mailboxes && pieces >= other.pieces;
  }
  size_t WithHeader() const { return sizeof(ScratchHeader) + mailboxes + pieces; }
};

// The scratch of one stream, or of one stream in one captured graph, held while a call launches
// its kernels. The device must be current.
class Scratch {
 public:
  explicit Scratch(Stream stream, ScratchSizes needed = {});

  ScratchHeader* header() const { return header_; }
  void* mailboxes() const { return header_ + 1; }
  void* pieces() const { return pieces_; }

 private:
  std::unique_lock<std::recursive_mutex> lock_;
  ScratchHeader* header_;
  void* pieces_;
};

// A copy of these frequencies on the current device. It is never freed: a graph may refer to it.
const double* DeviceTurns(const double* turns, int count, int device);

}  // namespace ropewalk::cuda
