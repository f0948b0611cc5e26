// Attention for entries with many rows, on Hopper: a persistent block of two feeding warps and two
// warpgroups that compute.
#pragma once

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/roles.cuh"
#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/sm90/prefill_feeders.cuh"
#include "ropewalk/cuda/sm90/prefill_math.cuh"

namespace ropewalk::cuda::sm90 {

template <class T, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1) PrefillKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char hopper_shared[];
  Layout& shared = *reinterpret_cast<Layout*>(hopper_shared);
  const int warp = Warp();
  if (threadIdx.x == 0) {
    shared.Init(launch.team);
    ptx::FenceAsyncProxy();
  } else if (threadIdx.x == 32) {
    if (launch.q.box_rows) ptx::PrefetchTensorMap(launch.q.map);
    if (launch.k.box_rows) ptx::PrefetchTensorMap(launch.k.map);
    if (launch.v.box_rows) ptx::PrefetchTensorMap(launch.v.map);
  }
  __syncthreads();
  if (launch.team > 1) ptx::SyncCluster();
  BeginAttention(launch.job);
  // A block stays while its partner may still arrive at its barriers.
  const auto end = [&] {
    if (launch.team > 1) ptx::SyncCluster();
    EndAttention(launch.job);
  };
  if (warp < 4) {
    ptx::ShrinkRegisters<40>();
    if (warp == 0) FeedKeys(launch, shared);
    if (warp == 1) FeedValues(launch, shared);
    end();
  } else {
    ptx::GrowRegisters<232>();
    PrefillMath<T, Layout>(launch, shared, warp - 4).Run();
    end();
  }
}

template <DType kType, int kDim>
void LaunchPrefill(const AttentionJob& job, Stream stream) {
  using Layout = PrefillLayout<kDim>;
  const AttentionParams& p = job.params;
  const int group = job.group.value;
  const int tile_rows = group <= Layout::kRows ? Layout::kRows / group * group : Layout::kRows;
  const int team = Tune("TEAM", 1);
  const Kernel kernel(PrefillKernel<Element<kType>, Layout>, stream, kPrefillThreads, sizeof(Layout));
  const Scratch scratch(stream);
  const PrefillJob launch{BoxQueries(p, tile_rows), BoxPages(p, p.k, p.qk_dim), BoxPages(p, p.v, p.v_dim), job, scratch.header()->queue, tile_rows, team};
  kernel.Launch(team * PrefillTeams(job, tile_rows * team, kernel.ResidentBlocks() / team), &launch, true, team);
}

}  // namespace ropewalk::cuda::sm90
