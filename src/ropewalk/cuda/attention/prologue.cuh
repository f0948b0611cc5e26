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

// PDL wait. Loads before it are speculative and must be checked again.
__device__ __forceinline__ void AwaitInputs() {
  ptx::PdlWaitAndTrigger();
  ptx::ForgetCachedReads();
}

}  // namespace ropewalk::cuda
