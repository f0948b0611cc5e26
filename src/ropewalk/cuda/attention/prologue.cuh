// How an attention kernel overlaps its neighbours in the stream, through PDL.
#pragma once

#include "ropewalk/cuda/attention/descriptors.h"
#include "ropewalk/cuda/attention/job.h"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/tma.cuh"

namespace ropewalk::cuda {

// Finding the first keys takes a chain of dependent loads. Threads with nothing else to do yet
// shorten it.
__device__ __forceinline__ void Prepare(const AttentionJob& job, const KvDescriptors& pages) {
  if (ptx::kHopper && threadIdx.x % 128 == 0 && pages.k.box_rows) {
    ptx::PrefetchTensorMap(pages.k.map);
    ptx::PrefetchTensorMap(pages.v.map);
  }
  const Indices& ids = job.params.table.page_ids;
  const int sector = 8 * (threadIdx.x % 128 * gridDim.x + blockIdx.x);
  if (sector < ids.size) ptx::PrefetchL2(ids.Address(sector));
}

// A launch's parameters come from memory a line at a time, on first use. Here each warp asks for
// two lines, so that they travel together.
template <int kWarps, class Launch>
__device__ __forceinline__ void FetchParameters(const Launch& launch) {
  constexpr uint32_t kLineBytes = 64, kFirst = offsetof(Launch, job);
  const auto word = [&](uint32_t line) {
    const uint32_t offset = min(kFirst + line * kLineBytes, uint32_t{sizeof(Launch) - 4});
    return reinterpret_cast<const uint32_t*>(&launch)[offset / 4];
  };
  static_assert(sizeof(Launch) - kFirst <= 2 * kWarps * kLineBytes);
  // An unused load would be dropped.
  if (word(threadIdx.x / 32) + word(threadIdx.x / 32 + kWarps) == 0x7fffdead) __nanosleep(0);
}

// PDL wait. Loads before it are speculative and must be checked again. A secondary kernel starts
// only once its primary has waited, so its inputs are ready.
__device__ __forceinline__ void AwaitInputs(const AttentionJob& job) {
  if (!job.is_secondary) ptx::PdlWait();
  ptx::PdlTrigger();
  ptx::ForgetCachedReads();
}

// Lets a warp learn, without blocking, whether the PDL wait is over. If not, it has time to
// schedule speculatively.
class InputSignal {
 public:
  static constexpr int kPatience = 500;  // clocks

  __device__ __forceinline__ void Init() {
    if (threadIdx.x % 32 == 0) ready_.Init(1);
  }
  // For one warp that has nothing to do before then.
  __device__ __forceinline__ void Signal() {
    if (threadIdx.x % 32 == 0) ready_.Arrive();
  }
  // Either returns true, or has awaited the inputs.
  __device__ __forceinline__ bool HasTimeToSpeculate(const AttentionJob& job,
                                                     int patience = kPatience) {
    if (ptx::kHopper && !__any_sync(~0u, ready_.EndsSoon(0, patience))) return true;
    AwaitInputs(job);
    return false;
  }

 private:
  ptx::Barrier ready_;
};

// Later kernels wait for the secondary alone, so it must outlast its primary.
__device__ __forceinline__ void EndAttention(const AttentionJob& job) {
  if (job.is_secondary && blockIdx.x == 0) ptx::PdlWait();
}

}  // namespace ropewalk::cuda
