// The producer warp of a decode worker: it runs the scheduler and loads K and V, by TMA on Hopper.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"

namespace ropewalk::cuda::decode {

// One for each lane.
__device__ __forceinline__ const char* QueryRow(const AttentionJob& job, const Segment& segment) {
  return QuerySource(job, segment.sequence, segment.kv_head, segment.first_row + Lane());
}

// They land with the segment's first keys.
template <class Tile>
__device__ __forceinline__ void LoadQueries(const AttentionJob& job, const Segment& segment,
                                            Tile tile, ptx::Barrier& full) {
  const char* source = QueryRow(job, segment);
#pragma unroll 1
  for (int row = 0; row < segment.rows; row += 4)
    GatherRows<4>(tile, source, 2 * job.params.qk_dim, ~0u, row);
  full.AwaitCopies();
  __syncwarp();
}

// While the previous kernel runs it schedules speculatively, and prefetches the first tile to L2.
// Unless the indices are constant, it checks that schedule after the PDL wait, and makes it again
// if need be.
template <bool kPlain, class Shape>
__device__ __forceinline__ void Produce(const Worker<Shape>& worker, const KvDescriptors& pages) {
  const int halves = Shape::HasValueTiles(worker.job) ? 2 : 1;  // K and V
  const AttentionParams& p = worker.job.params;
  Signals& signals = worker.signals;
  StreamKScheduler<Shape::kKeys, Shape::kTileRows, kPlain> scheduler(
      worker.job, worker.grid_index, worker.plan.workers, worker.plan.rows_log2);
  PipelineState state;
  const uint32_t first = worker.plan.warms_up;
  if (first) {
    signals.segments.Write(0, Segment::WithoutRows());
    for (int half = 0; half < 2; ++half) {
      const PipelineState at = state.Advance(worker.plan.stages);
      if (Lane() == 0) signals.pipeline.full[at.stage].Arrive();
    }
  }
  constexpr int kPatience = 300;  // clocks
  bool speculating =
      ptx::kHopper &&
      (p.constant_indices || !__any_sync(kAllLanes, signals.inputs_ready.EndsSoon(0, kPatience)));
  if (!speculating) AwaitInputs();
#pragma unroll 1
  for (uint32_t count = first;;) {
    const Segment segment = scheduler.Next();
    KvLoader<typename Shape::KvTile, Shape::kElementBytes, false> loader(worker.job, segment,
                                                                         pages.k.box_rows);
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
      if (const char* row = QueryRow(worker.job, segment)) {
        ptx::PrefetchL2(row);
        ptx::PrefetchL2(row + 2 * p.qk_dim - 1);
      }
      AwaitInputs();
      if (!p.constant_indices) {
        const int page = loader.PageNow();
        if (!__all_sync(kAllLanes, scheduler.IsCurrent() && page == loader.Page())) {
          scheduler.Restart();
          continue;
        }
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
