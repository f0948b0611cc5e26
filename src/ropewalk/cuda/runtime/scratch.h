// The device memory that this library owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Kernels leave the counters at zero and the partial buffers at all ones, as they found them, so no
// call begins with a memset.
struct ScratchHeader {
  uint32_t scheduler[2];
  uint32_t combine[2];
  alignas(256) double turns[kMaxRotaryDim / 2];
};

// The bytes that follow the header, in this order. The splits' may hold anything.
struct ScratchSizes {
  size_t partial_buffers = 0;
  size_t splits = 0;

  bool Covers(const ScratchSizes& other) const {
    return partial_buffers >= other.partial_buffers && splits >= other.splits;
  }
  size_t WithHeader() const { return sizeof(ScratchHeader) + partial_buffers + splits; }
};

// The scratch of one stream, or of one stream in one captured graph, held while a call launches
// its kernels. The device must be current.
class Scratch {
 public:
  explicit Scratch(Stream stream, ScratchSizes needed = {});

  ScratchHeader* header() const { return header_; }
  void* partial_buffers() const { return header_ + 1; }
  void* splits() const { return splits_; }

 private:
  std::unique_lock<std::recursive_mutex> lock_;
  ScratchHeader* header_;
  void* splits_;
};

// A copy of these frequencies on the current device. It is never freed: a graph may refer to it.
const double* DeviceTurns(const double* turns, int count, int device);

}  // namespace ropewalk::cuda
