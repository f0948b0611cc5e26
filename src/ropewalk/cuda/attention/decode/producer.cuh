// The producer warp of a decode worker: it runs the scheduler and loads K and V, by TMA on Hopper.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"

namespace ropewalk::cuda::decode {

// They land with the segment's first keys.
template <class Tile>
__device__ __forceinline__ void LoadQueries(const AttentionJob& job, const Segment& segment,
                                            Tile tile, ptx::Barrier& full) {
  const char* source =
      QuerySource(job, segment.sequence, segment.kv_head, segment.first_row + Lane());
#pragma unroll 1
  for (int row = 0; row < segment.rows; row += 4)
    GatherRows<4>(tile, row, source, 2 * job.params.qk_dim, row);
  full.AwaitCopies();
  __syncwarp();
}

// Before the PDL wait it schedules speculatively, and prefetches the first tile to L2. Unless the
// indices are constant, it checks that schedule after the PDL wait, and makes it again if need be.
template <int kGatherRows, class Shape>
__device__ __forceinline__ void Produce(const Worker<Shape>& worker, const KvDescriptors& pages) {
  const int halves = Shape::HasValueTiles(worker.job) ? 2 : 1;  // K and V
  const AttentionParams& p = worker.job.params;
  Signals& signals = worker.signals;
  StreamKScheduler<Shape::kKeys, Shape::kTileRows, Shape::kWide> scheduler(worker.job);
  PipelineState state;
  const uint32_t first = worker.plan.warms_up;
  if (first) {
    signals.segments.Write(0, Segment::WithoutRows());
    for (int half = 0; half < 2; ++half) {
      const PipelineState at = state.Advance(worker.plan.stages);
      if (Lane() == 0) signals.pipeline.full[at.stage].Arrive();
    }
  }
  bool speculating = ptx::kHopper;
#pragma unroll 1
  for (uint32_t count = first;;) {
    if (count == first) scheduler.Begin(worker.grid_index, worker.plan.workers);
    const Segment segment = scheduler.Next();
    KvLoader<typename Shape::KvTile, Shape::kElementBytes, false, kGatherRows> loader(
        p, segment, pages.k.box_rows);
    if (speculating) {
      speculating = false;
      loader.Prefetch(pages.k);
      if constexpr (Shape::kMla) {
        loader.NextTile();
        loader.Prefetch(pages.k);
        loader.Restart();
      } else {
        loader.Prefetch(pages.v);
      }
      AwaitInputs();
      if (!p.constant_indices) {
        const int page = loader.PageNow();
        if (!__all_sync(kAllLanes, scheduler.IsCurrent() && page == loader.Page())) continue;
      }
    }
    signals.segments.Write(count++, segment);
    if (segment.key_tiles == 0) return;
#pragma unroll 1
    for (int left = segment.key_tiles;; loader.NextTile()) {
      loader.LookUpRows();
#pragma unroll 1
      for (int half = 0; half < halves; ++half) {
        const PipelineState at = state.Advance(worker.plan.stages);
        signals.pipeline.WaitUntilEmpty(at);
        ptx::Barrier& full = signals.pipeline.full[at.stage];
        if (left == segment.key_tiles && half == 0)
          LoadQueries(worker.job, segment, worker.Queries(count - 1), full);
        loader.Load(worker.Stage(at), half ? pages.v : pages.k, half ? p.v : p.k,
                    half ? p.v_dim : p.qk_dim, full, worker.plan.cache_hint);
      }
      if (--left == 0) break;
    }
  }
}

}  // namespace ropewalk::cuda::decode
