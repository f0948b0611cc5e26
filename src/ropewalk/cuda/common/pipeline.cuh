// Rings of shared-memory tiles that one warp fills and several warps read.
#pragma once

#include "ropewalk/cuda/ptx/sync.cuh"

namespace ropewalk::cuda {

struct RingPlace {
  uint32_t stage = 0;
  uint32_t lap = 0;  // odd or even

  // Returns this place, and moves to the next.
  __device__ __forceinline__ RingPlace Take(uint32_t stages) {
    const RingPlace taken = *this;
    if (++stage == stages) *this = {0, lap ^ 1};
    return taken;
  }
};

template <int kStages>
struct Ring {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  // For a whole warp.
  __device__ __forceinline__ void Init(int readers, int writers = 1) {
    if (const int stage = threadIdx.x % 32; stage < kStages) {
      full[stage].Init(writers);
      empty[stage].Init(readers);
    }
  }

  // The place of the ring's tile number `use`, when all stages are in use.
  __device__ __forceinline__ static RingPlace At(uint32_t use) {
    return {use % kStages, use / kStages & 1};
  }
  __device__ __forceinline__ void WaitUntilFull(RingPlace at) { full[at.stage].Wait(at.lap); }
  __device__ __forceinline__ void WaitUntilEmpty(RingPlace at) { empty[at.stage].Wait(at.lap ^ 1); }

  // Each writing thread arrives, for a stage that no copy fills.
  __device__ __forceinline__ void Fill(RingPlace at) { full[at.stage].Arrive(); }
  // Each reading thread arrives.
  __device__ __forceinline__ void Release(RingPlace at) { empty[at.stage].Arrive(); }
  // Each warp arrives, in every block of the team, for a tile that only the tensor cores read.
  __device__ __forceinline__ void ReleaseToTeam(RingPlace at, int team) {
    if (threadIdx.x % 32 < team) empty[at.stage].ArriveAt(threadIdx.x % 32);
  }
};

// Small values passed on in order. The writer never laps a reader, because a ring of tiles holds
// it back first.
template <class Value>
struct Feed {
  static constexpr int kSlots = 8;
  ptx::Barrier ready[kSlots];
  Value values[kSlots];

  // For a whole warp.
  __device__ __forceinline__ void Init() {
    if (threadIdx.x % 32 < kSlots) ready[threadIdx.x % 32].Init(1);
  }
  // For a whole warp.
  __device__ __forceinline__ void Write(uint32_t use, const Value& value) {
    if (threadIdx.x % 32 != 0) return;
    values[use % kSlots] = value;
    ready[use % kSlots].Arrive();
  }
  __device__ __forceinline__ const Value& Read(uint32_t use) {
    ready[use % kSlots].Wait(use / kSlots & 1);
    return values[use % kSlots];
  }
};

}  // namespace ropewalk::cuda
