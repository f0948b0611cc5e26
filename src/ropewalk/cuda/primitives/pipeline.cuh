// Producer-consumer pipelines over stages in shared memory, with a full and an empty mbarrier for
// each stage.
#pragma once

#include "ropewalk/cuda/ptx/sync.cuh"

namespace ropewalk::cuda {

struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;  // odd or even

  // Returns this state, and moves to the next stage.
  __device__ __forceinline__ PipelineState Advance(uint32_t stages) {
    const PipelineState taken = *this;
    if (++stage == stages) *this = {0, phase ^ 1};
    return taken;
  }
};

template <int kStages>
struct Pipeline {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  // For a whole warp. One lane is quicker than several, which would take turns.
  __device__ __forceinline__ void Init(int readers, int writers = 1) {
    if (threadIdx.x % 32 != 0) return;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].Init(writers);
      empty[stage].Init(readers);
    }
  }

  // The state of the pipeline's tile number `use`, when all stages are in use.
  __device__ __forceinline__ static PipelineState At(uint32_t use) {
    return {use % kStages, use / kStages & 1};
  }
  __device__ __forceinline__ void WaitUntilFull(PipelineState at) { full[at.stage].Wait(at.phase); }
  __device__ __forceinline__ void WaitUntilEmpty(PipelineState at) {
    empty[at.stage].Wait(at.phase ^ 1);
  }

  // Each writing thread arrives, for a stage that no copy fills.
  __device__ __forceinline__ void Commit(PipelineState at) { full[at.stage].Arrive(); }
  // Each reading thread arrives.
  __device__ __forceinline__ void Release(PipelineState at) { empty[at.stage].Arrive(); }
  // Each warp arrives, in every block of the cluster, for a tile that only the tensor cores read.
  __device__ __forceinline__ void ReleaseToCluster(PipelineState at, int cluster_size) {
    if (threadIdx.x % 32 < cluster_size) empty[at.stage].ArriveAt(threadIdx.x % 32);
  }
};

// Small values passed on in order. It needs no empty barriers, because the pipeline of tiles stops
// the writer before it can overtake a reader.
template <class Value>
struct SharedQueue {
  static constexpr int kCapacity = 8;
  ptx::Barrier ready[kCapacity];
  Value values[kCapacity];

  // For a whole warp.
  __device__ __forceinline__ void Init() {
    if (threadIdx.x % 32 != 0) return;
#pragma unroll
    for (ptx::Barrier& barrier : ready) barrier.Init(1);
  }
  // For a whole warp.
  __device__ __forceinline__ void Write(uint32_t use, const Value& value) {
    if (threadIdx.x % 32 != 0) return;
    values[use % kCapacity] = value;
    ready[use % kCapacity].Arrive();
  }
  __device__ __forceinline__ const Value& Read(uint32_t use) {
    ready[use % kCapacity].Wait(use / kCapacity & 1);
    return values[use % kCapacity];
  }
};

}  // namespace ropewalk::cuda
