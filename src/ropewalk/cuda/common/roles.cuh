// How an attention kernel begins and ends beside its neighbours in the stream.
#pragma once

#include "ropewalk/cuda/common/attention_job.h"
#include "ropewalk/cuda/ptx/grid.cuh"
#include "ropewalk/cuda/ptx/memory.cuh"

namespace ropewalk::cuda {

// A follower starts only once its leader has waited, so the inputs are ready.
__device__ __forceinline__ void BeginAttention(const AttentionJob& job) {
  const AttentionParams& p = job.params;
  // Finding the first keys takes a chain of dependent loads; these shorten it. Only L2 is safe to
  // fill while the previous kernel may still write.
  const int sector = 8 * threadIdx.x;
  const auto for_each_array = [&](auto prefetch) {
    if (sector < p.q_indptr.size) prefetch(p.q_indptr.Address(sector));
    if (sector < p.table.indptr.size) prefetch(p.table.indptr.Address(sector));
    if (sector < p.table.last_page_len.size) prefetch(p.table.last_page_len.Address(sector));
  };
  for_each_array(ptx::PrefetchL2);
  const int grid_sector = 8 * (threadIdx.x * gridDim.x + blockIdx.x);
  if (grid_sector < p.table.page_ids.size) ptx::PrefetchL2(p.table.page_ids.Address(grid_sector));
  if (job.role == Role::kLeader) ptx::WaitForPreviousKernel();
  ptx::LetNextKernelStart();
  for_each_array(ptx::PrefetchL1);
  if (sector < p.table.page_ids.size) ptx::PrefetchL1(p.table.page_ids.Address(sector));
}

// Later kernels wait for the follower alone, so it must outlast its leader.
__device__ __forceinline__ void EndAttention(const AttentionJob& job) {
  if (job.role != Role::kLeader && blockIdx.x == 0) ptx::WaitForPreviousKernel();
}

}  // namespace ropewalk::cuda
