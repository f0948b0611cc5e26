// How an attention kernel begins and ends beside its neighbours in the stream.
#pragma once

#include "ropewalk/cuda/common/attention_job.h"
#include "ropewalk/cuda/common/tensor_maps.h"
#include "ropewalk/cuda/ptx/grid.cuh"
#include "ropewalk/cuda/ptx/tensor_copy.cuh"

namespace ropewalk::cuda {

// Finding the first keys takes a chain of dependent loads. Threads with nothing else to do yet
// shorten it.
__device__ __forceinline__ void Prepare(const AttentionJob& job, const BoxedPages& pages) {
  if (ptx::kHopper && threadIdx.x % 128 == 0 && pages.k.box_rows) {
    ptx::PrefetchTensorMap(pages.k.map);
    ptx::PrefetchTensorMap(pages.v.map);
  }
  const Indices& ids = job.params.table.page_ids;
  const int sector = 8 * (threadIdx.x % 128 * gridDim.x + blockIdx.x);
  if (sector < ids.size) ptx::PrefetchL2(ids.Address(sector));
}

// A launch's parameters come from memory a line at a time, on first use. Here each warp asks for
// one line, so that they travel together.
template <class Launch>
__device__ __forceinline__ void FetchParameters(const Launch& launch) {
  constexpr uint32_t kLineBytes = 64, kFirst = offsetof(Launch, job);
  const uint32_t offset = min(kFirst + threadIdx.x / 32 * kLineBytes, uint32_t{sizeof(Launch) - 4});
  // An unused load would be dropped.
  if (reinterpret_cast<const uint32_t*>(&launch)[offset / 4] == 0x7fffdead) __nanosleep(0);
}

// Until it has called this, a thread may only guess from what it reads. A follower starts only once
// its leader has waited, so its inputs are ready.
__device__ __forceinline__ void AwaitInputs(const AttentionJob& job) {
  if (!job.follows) ptx::WaitForPreviousKernel();
  ptx::LetNextKernelStart();
  ptx::ForgetCachedReads();
}

// Lets a warp learn, without waiting, whether its inputs are ready. If not, it has time for a
// guess.
class InputSignal {
 public:
  static constexpr int kPatience = 500;  // clocks

  __device__ __forceinline__ void Init() {
    if (threadIdx.x % 32 == 0) ready_.Init(1);
  }
  // For one warp that has nothing to do before then.
  __device__ __forceinline__ void Raise() {
    if (threadIdx.x % 32 == 0) ready_.Arrive();
  }
  // Either returns true, or has awaited the inputs.
  __device__ __forceinline__ bool LeavesTimeToGuess(const AttentionJob& job,
                                                    int patience = kPatience) {
    if (ptx::kHopper && !__any_sync(~0u, ready_.EndsSoon(0, patience))) return true;
    AwaitInputs(job);
    return false;
  }

 private:
  ptx::Barrier ready_;
};

// Later kernels wait for the follower alone, so it must outlast its leader.
__device__ __forceinline__ void EndAttention(const AttentionJob& job) {
  if (job.follows && blockIdx.x == 0) ptx::WaitForPreviousKernel();
}

}  // namespace ropewalk::cuda
