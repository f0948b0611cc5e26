// All of a batch in one launch, on Hopper. A persistent block has one warpgroup that feeds and two
// that compute. These first work as crews of the split kernel, and then draw prefill tickets.
#pragma once

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/sm90/latent_math.cuh"
#include "ropewalk/cuda/sm90/latent_products.cuh"
#include "ropewalk/cuda/sm90/piece_bounds.cuh"
#include "ropewalk/cuda/sm90/prefill_math.cuh"
#include "ropewalk/cuda/sm90/prefill_planner.cuh"
#include "ropewalk/cuda/sm90/spread_fold.cuh"
#include "ropewalk/cuda/split/feeder.cuh"
#include "ropewalk/cuda/split/math.cuh"

namespace ropewalk::cuda::sm90 {

template <class Math, bool kInCrew, class Layout, class Shape>
__device__ __forceinline__ void Compute(const PrefillJob& launch, Layout& shared,
                                        const split::Crew<Shape>& crew, int warp) {
  if constexpr (!kInCrew) {
    AwaitInputs(launch.job);
  } else if constexpr (Layout::kLatent) {
    if (split::Compute<Shape, false, LatentProducts>(crew)) ptx::FenceAsyncProxy();
  } else if (split::Compute<Shape, false>(crew)) {
    ptx::FenceAsyncProxy();
  }
  // Decode leaves here, since fetching the code below from a saturated memory takes a microsecond.
  if (launch.queue.team == 1 && shared.items.Read(0).key_tiles == 0 &&
      shared.ending.spread_units == 0)
    return;
  shared.tiles_free.Arrive();
  __syncwarp();
  if (launch.queue.team > 1 && Lane() == 0) shared.tiles_free.ArriveAt(RankIn(2) ^ 1);
  Math(launch, shared, warp).Run();
  if constexpr (Layout::kCuts) FoldSpreadPieces<typename Shape::T, Layout>(launch, shared, warp);
  if (launch.queue.team > 1) ptx::SyncCluster();
}

template <class Shape, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    AttentionKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char hopper_shared[];
  Layout& shared = *reinterpret_cast<Layout*>(hopper_shared);
  using T = Shape::T;
  FetchParameters(launch);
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
    ptx::ShrinkRegisters<88>();
    if (warp == 0) {
      PlanItems(launch, shared);
    } else if (warp == 1) {
      AwaitInputs(launch.job);
      FeedKeys(launch, shared);
    } else {
      if (warp - 2 < Layout::kCrews) {
        // The warp that signals must first get its registers.
        split::FeedCrew(crew(warp - 2), launch.split_pages, 3 * InputSignal::kPatience);
      } else {
        AwaitInputs(launch.job);
      }
      if (warp == 2) {
        FeedQueries(launch, shared);
      } else if constexpr (!Layout::kLatent) {
        FeedValues(launch, shared);
      }
    }
    // A block stays while its partner may still arrive at its barriers.
    if (team > 1) ptx::SyncCluster();
  } else if constexpr (!Layout::kLatent) {
    ptx::GrowRegisters<208>();
    Compute<PrefillMath<T, Layout>, true>(launch, shared, crew(warp / 4 - 1), warp - 4);
  } else if (warp < 8) {
    ptx::GrowRegisters<240>();
    Compute<LatentMath<T, Layout, true>, true>(launch, shared, crew(0), warp - 4);
  } else {
    ptx::GrowRegisters<176>();
    Compute<LatentMath<T, Layout, false>, false>(launch, shared, crew(0), warp - 4);
  }
}

template <DType kType, class Layout>
void LaunchLayout(const AttentionJob& job, Stream stream) {
  constexpr int kDim = Layout::kKeyDim;
  using Shape = split::Shape<Element<kType>, false, kDim == 192 ? 256 : kDim>;
  static_assert(sizeof(Layout) <= 227 * 1024);
  const AttentionParams& p = job.params;
  const int group = job.group.value;
  const int tile_rows = group <= Layout::kRows ? Layout::kRows / group * group : Layout::kRows;
  // Two blocks that share their keys halve the reads from L2, unless one is often left without
  // rows.
  const int mean_rows = p.num_tokens * group / p.num_entries;
  const int team = kDim > 64 && (mean_rows >= 8 * tile_rows ||
                                 (mean_rows > 0 && mean_rows % (2 * tile_rows) == 0))
                       ? 2
                       : 1;
  const Kernel kernel(AttentionKernel<Shape, Layout>, stream, kPrefillThreads, sizeof(Layout));
  const int blocks = CardOf(stream.device).multiprocessors / team * team;
  const split::Bounds<Shape> bounds(job);
  const int crews = blocks * Layout::kCrews;
  const PieceBounds<Layout> pieces(job, blocks, team);
  const Scratch scratch(stream, {bounds.MailboxBytes(crews), pieces.Bytes()});
  const PrefillJob launch{
      BoxRows(p, p.q, p.qk_dim, tile_rows),
      tile_rows % 16 == 0
          ? BoxRows(p, {p.out.data, p.out.token_stride, p.out.head_stride}, p.v_dim, 16)
          : BoxedTensor{},
      Layout::kLatent ? BoxPages(p, 8, Layout::KeyTile::kPanels) : BoxPages(p, 64, 1),
      bounds.Boxes(job),
      job,
      QueuePlan::Of(job, scratch.header()->queue, tile_rows, team, pieces.rule,
                    pieces.spread_strips),
      bounds.PlanFor(job, scratch.mailboxes(), crews,
                     Shape::StagesWithin(kTileBytes / Layout::kCrews)),
      pieces.MemoryIn(scratch)};
  kernel.Launch(blocks, &launch, true, team);
}

// Prompts are up to 8% faster in a kernel that knows nothing of pieces.
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  if constexpr (kDim <= kMaxHeadDim) {
    if (!MayCut<kDim>(job.params))
      return LaunchLayout<kType, PrefillLayout<kDim, false>>(job, stream);
  }
  LaunchLayout<kType, PrefillLayout<kDim, true>>(job, stream);
}

}  // namespace ropewalk::cuda::sm90
