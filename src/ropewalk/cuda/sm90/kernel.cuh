// All of a batch in one launch, on Hopper. A persistent block has one warpgroup that feeds and two
// that compute. These first work as crews of the split kernel, and then draw prefill tickets.
#pragma once

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/sm90/latent_math.cuh"
#include "ropewalk/cuda/sm90/prefill_feeders.cuh"
#include "ropewalk/cuda/sm90/prefill_math.cuh"
#include "ropewalk/cuda/split/feeder.cuh"
#include "ropewalk/cuda/split/math.cuh"

namespace ropewalk::cuda::sm90 {

template <class Shape, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    AttentionKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char hopper_shared[];
  Layout& shared = *reinterpret_cast<Layout*>(hopper_shared);
  const int warp = Warp();
  const int team = launch.queue.team;
  if (warp >= 4) {
    Prepare(launch.job, warp < 8 ? launch.pages : launch.split_pages);
  } else {
    if (warp == 0) shared.Init(team);
    if (warp == 1 && launch.q.box_rows) ptx::PrefetchTensorMap(launch.q.map);
    if (warp >= 2 && warp - 2 < Layout::kCrews) shared.crews[warp - 2].Init();
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  if (team > 1) ptx::SyncCluster();
  const auto crew = [&](int index) {
    return split::Crew<Shape>::Of(launch.job, launch.split, shared.crews, shared.tiles, index,
                                  Layout::kCrews);
  };
  if (warp < 4) {
    ptx::ShrinkRegisters<56>();
    if (warp == 0) {
      FeedKeys(launch, shared);
    } else if (warp == 1 || warp - 2 >= Layout::kCrews) {
      AwaitInputs(launch.job);
      if constexpr (!Layout::kLatent) FeedValues(launch, shared);
    } else {
      split::FeedCrew<false>(crew(warp - 2), launch.split_pages);
      if (warp == 2) FeedQueries(launch, shared);
    }
    // A block stays while its partner may still arrive at its barriers.
    if (team > 1) ptx::SyncCluster();
  } else {
    ptx::GrowRegisters<224>();
    AwaitInputs(launch.job);
    const int group = warp / 4 - 1;
    if (group < Layout::kCrews && split::Compute<Shape, false>(crew(group))) ptx::FenceAsyncProxy();
    __syncwarp();
    if (Lane() < team) shared.tiles_free.ArriveAt(Lane());
    using Math = std::conditional_t<Layout::kLatent, LatentMath<typename Shape::T, Layout>,
                                    PrefillMath<typename Shape::T, Layout>>;
    Math(launch, shared, warp - 4).Run();
    if (team > 1) ptx::SyncCluster();
  }
}

template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  using Layout = PrefillLayout<kDim>;
  using Shape = split::Shape<Element<kType>, false, kDim == 192 ? 256 : kDim>;
  const AttentionParams& p = job.params;
  const int group = job.group.value;
  const int tile_rows = group <= Layout::kRows ? Layout::kRows / group * group : Layout::kRows;
  // Two blocks that share their keys halve the reads from L2, unless one is often left without
  // rows.
  const int mean_rows = p.num_tokens * group / p.num_entries;
  const int team = Tune(
      "TEAM",
      mean_rows >= 8 * tile_rows || (mean_rows > 0 && mean_rows % (2 * tile_rows) == 0) ? 2 : 1);
  const Kernel kernel(AttentionKernel<Shape, Layout>, stream, kPrefillThreads, sizeof(Layout));
  const int blocks = CardOf(stream.device).multiprocessors / team * team;
  const split::Bounds<Shape> bounds(job);
  const Scratch scratch(stream, bounds.MailboxBytes(blocks * Layout::kCrews));
  const PrefillJob launch{
      BoxRows(p, p.q, p.qk_dim, tile_rows),
      Tune("OBOX", 1) && tile_rows % 16 == 0
          ? BoxRows(p, {p.out.data, p.out.token_stride, p.out.head_stride}, p.v_dim, 16)
          : BoxedTensor{},
      BoxPages(p, 64, 1),
      bounds.Boxes(job),
      job,
      QueuePlan::Of(job, scratch.header()->queue, tile_rows, team),
      bounds.PlanFor(job, scratch.mailboxes(), blocks * Layout::kCrews,
                     kTileBytes / Layout::kCrews)};
  kernel.Launch(blocks, &launch, true, team);
}

}  // namespace ropewalk::cuda::sm90
