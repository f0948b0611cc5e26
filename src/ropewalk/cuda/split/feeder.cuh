// The warp of a crew that finds the work and loads K and V.
#pragma once

#include "ropewalk/cuda/common/roles.cuh"
#include "ropewalk/cuda/split/crew.cuh"

namespace ropewalk::cuda::split {

// They land with the segment's first keys.
template <class Tile>
__device__ __forceinline__ void LoadQueries(const AttentionJob& job, const Segment& segment,
                                            Tile tile, ptx::Barrier& full) {
  const char* source = QuerySource(job, segment.entry, segment.kv_head, segment.first_row + Lane());
#pragma unroll 1
  for (int row = 0; row < segment.rows; row += 4)
    GatherRows<4>(tile, row, source, 2 * job.params.qk_dim, row);
  full.AwaitCopies();
  __syncwarp();
}

// It first plans while the previous kernel may still run. That plan is a guess, but good enough to
// start the first tile on its way to L2. It is then checked, or else made again.
template <class Shape>
__device__ __forceinline__ void FeedCrew(const Crew<Shape>& crew, const BoxedPages& pages,
                                         int patience = InputSignal::kPatience) {
  constexpr int kHalves = Shape::kLatent ? 1 : 2;  // K and V
  const AttentionParams& p = crew.job.params;
  Signals& signals = crew.signals;
  Schedule<Shape::kKeys, Shape::kTileRows, Shape::kLatent> schedule(crew.job);
  RingPlace place;
  bool guessing = signals.inputs.LeavesTimeToGuess(crew.job, patience);
#pragma unroll 1
  for (uint32_t count = 0;;) {
    if (count == 0) schedule.Begin(crew.place, crew.plan.crews);
    const Segment segment = schedule.Next();
    BoxLoader<typename Shape::KvTile, Shape::kElementBytes, false> loader(p, segment,
                                                                          pages.k.box_rows);
    if (guessing) {
      guessing = false;
      loader.Prefetch(pages.k);
      if constexpr (Shape::kLatent) {
        loader.NextTile();
        loader.Prefetch(pages.k);
        loader.Restart();
      } else {
        loader.Prefetch(pages.v);
      }
      AwaitInputs(crew.job);
      const int page = loader.PageNow();
      if (!__all_sync(kAllLanes, schedule.IsCurrent() && page == loader.Page())) continue;
    }
    signals.segments.Write(count++, segment);
    if (segment.key_tiles == 0) return;
#pragma unroll 1
    for (int left = segment.key_tiles;; loader.NextTile()) {
#pragma unroll 1
      for (int half = 0; half < kHalves; ++half) {
        const RingPlace at = place.Take(crew.plan.stages);
        signals.ring.WaitUntilEmpty(at);
        ptx::Barrier& full = signals.ring.full[at.stage];
        if (left == segment.key_tiles && half == 0)
          LoadQueries(crew.job, segment, crew.Queries(count - 1), full);
        loader.Load(crew.Stage(at), half ? pages.v : pages.k, half ? p.v : p.k,
                    half ? p.own_v : p.own_k, half ? p.v_dim : p.qk_dim, full, crew.plan.reuse);
      }
      if (--left == 0) break;
    }
  }
}

}  // namespace ropewalk::cuda::split
