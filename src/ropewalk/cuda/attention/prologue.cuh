// How an attention kernel overlaps its neighbours in the stream, through PDL.
#pragma once

#include "ropewalk/cuda/attention/descriptors.h"
#include "ropewalk/cuda/attention/job.h"
#include "ropewalk/cuda/primitives/warp.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/tma.cuh"

namespace ropewalk::cuda {

// Finding the first keys takes a chain of dependent loads. Threads with nothing else to do yet
// shorten it.
__device__ __forceinline__ void Prepare(const AttentionJob& job, const KvDescriptors& pages) {
  if (ptx::kHopper && threadIdx.x % 128 == 127 && pages.k.box_rows) {
    ptx::PrefetchTensorMap(pages.k.map);
    ptx::PrefetchTensorMap(pages.v.map);
  }
  const Indices& ids = job.params.table.page_ids;
  const int sector = 8 * (threadIdx.x % 128 * gridDim.x + blockIdx.x);
  if (sector < ids.size) ptx::PrefetchL2(ids.Address(sector));
}

// For a warp that sets up no barrier, since the fence after that would wait for these.
__device__ __forceinline__ void PrefetchLengths(const AttentionParams& p) {
  const auto prefetch = [](const Indices& array) {
    if (Lane() * 8 < array.size) ptx::PrefetchL2(array.Address(Lane() * 8));
  };
  prefetch(p.q_indptr);
  prefetch(p.table.indptr);
  prefetch(p.table.last_page_len);
}

// PDL wait. Loads before it are speculative and must be checked again.
__device__ __forceinline__ void AwaitInputs() {
  ptx::PdlWaitAndTrigger();
  ptx::ForgetCachedReads();
}

}  // namespace ropewalk::cuda
