// Rings of shared-memory tiles that one warp fills and several warps read.
#pragma once

#include "ropewalk/cuda/ptx/hopper_sync.cuh"

namespace ropewalk::cuda::sm90 {

// `use` counts a ring's tiles from the start of the kernel.
template <int kStages>
struct Ring {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  __device__ __forceinline__ void Init(int readers) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].Init(1);
      empty[stage].Init(readers);
    }
  }

  __device__ __forceinline__ static uint32_t Stage(uint32_t use) { return use % kStages; }
  __device__ __forceinline__ ptx::Barrier& Full(uint32_t use) { return full[Stage(use)]; }
  __device__ __forceinline__ void WaitUntilFull(uint32_t use) { Full(use).Wait(use / kStages & 1); }
  __device__ __forceinline__ void WaitUntilEmpty(uint32_t use) { empty[Stage(use)].Wait(~(use / kStages) & 1); }

  // For a whole warp.
  __device__ __forceinline__ void Release(uint32_t use) {
    if (threadIdx.x % 32 == 0) empty[Stage(use)].Arrive();
  }
  // For a tile that every block of the team writes to.
  __device__ __forceinline__ void ReleaseToTeam(uint32_t use, int team) {
    if (threadIdx.x % 32 < team) empty[Stage(use)].ArriveAt(threadIdx.x % 32);
  }
};

// Small values passed on in order. The writer never laps a reader, because a ring of tiles holds
// it back first.
template <class Value>
struct Feed {
  static constexpr int kSlots = 8;
  ptx::Barrier ready[kSlots];
  Value values[kSlots];

  __device__ __forceinline__ void Init() {
#pragma unroll
    for (ptx::Barrier& barrier : ready) barrier.Init(1);
  }
  __device__ __forceinline__ void Write(uint32_t use, const Value& value) {
    values[use % kSlots] = value;
    ready[use % kSlots].Arrive();
  }
  __device__ __forceinline__ const Value& Read(uint32_t use) {
    ready[use % kSlots].Wait(use / kSlots & 1);
    return values[use % kSlots];
  }
};

}  // namespace ropewalk::cuda::sm90
