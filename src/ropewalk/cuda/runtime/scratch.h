// Scratch memory, lent to a stream while it has work pending, or to a graph while it exists.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Kernels leave the counters at zero and the partials at all ones, as they found them, so no
// call begins with a memset.
struct ScratchHeader {
  uint32_t scheduler[2];
  uint32_t combine[2];
  float magnitude;  // of `turns`
  alignas(256) double turns[kMaxRotaryDim / 2];
};

// The bytes that follow the header, in this order. The workspace may hold anything.
struct ScratchSizes {
  size_t partials = 0;
  size_t workspace = 0;

  bool Covers(const ScratchSizes& other) const {
    return partials >= other.partials && workspace >= other.workspace;
  }
  ScratchSizes And(const ScratchSizes& other) const {
    return {Max(partials, other.partials), Max(workspace, other.workspace)};
  }
  size_t WithHeader() const { return sizeof(ScratchHeader) + partials + workspace; }
};

struct ScratchBlock;

// Held while a call launches the kernels that use it. The device must be current.
class Scratch {
 public:
  explicit Scratch(Stream stream, ScratchSizes needed = {});
  ~Scratch();
  Scratch(const Scratch&) = delete;

  ScratchHeader* header() const;
  float4* partials() const { return reinterpret_cast<float4*>(header() + 1); }
  void* workspace() const;
  // Of the allocation. Unlike its address, it never comes back.
  uint64_t id() const;

 private:
  const Stream stream_;
  ScratchBlock* block_;
};

}  // namespace ropewalk::cuda
