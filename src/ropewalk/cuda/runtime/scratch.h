// Scratch memory, lent to a stream while it has work pending, or to a graph while it exists.
// On request, graphs take turns at the same.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Kernels leave the counters at zero and the partial buffers at all ones, as they found them, so no
// call begins with a memset.
struct ScratchHeader {
  uint32_t scheduler[2];
  uint32_t combine[2];
  float magnitude;  // of `turns`
  alignas(256) double turns[kMaxRotaryDim / 2];
};

// The bytes that follow the header, in this order. The workspace may hold anything.
struct ScratchSizes {
  size_t partial_buffers = 0;
  size_t workspace = 0;

  bool Covers(const ScratchSizes& other) const {
    return partial_buffers >= other.partial_buffers && workspace >= other.workspace;
  }
  ScratchSizes And(const ScratchSizes& other) const {
    return {Max(partial_buffers, other.partial_buffers), Max(workspace, other.workspace)};
  }
  size_t WithHeader() const { return sizeof(ScratchHeader) + partial_buffers + workspace; }
};

struct ScratchBlock;

// Held while a call launches the kernels that use it. The device must be current.
class Scratch {
 public:
  explicit Scratch(Stream stream, ScratchSizes needed = {});
  ~Scratch();
  Scratch(const Scratch&) = delete;

  ScratchHeader* header() const;
  void* partial_buffers() const { return header() + 1; }
  void* workspace() const;
  // Of the allocation. Unlike its address, it never comes back.
  uint64_t id() const;

 private:
  const Stream stream_;
  ScratchBlock* block_;
};

}  // namespace ropewalk::cuda
