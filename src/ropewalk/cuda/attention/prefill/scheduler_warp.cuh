// The warp of the prefill that runs the tile scheduler and queues work tiles for the others.
#pragma once

#include "ropewalk/cuda/attention/prefill/combine.cuh"
#include "ropewalk/cuda/attention/prefill/producer.cuh"

namespace ropewalk::cuda::prefill {

// Broadcasts the next tile index across the cluster.
__device__ __forceinline__ uint32_t BroadcastTileIndex(SharedQueue<uint32_t>& tile_indices,
                                                       uint32_t use, uint32_t fetched,
                                                       int cluster_size) {
  const uint32_t index = use % tile_indices.kCapacity;
  if (ClusterRank(cluster_size) == 0) {
    if (ptx::kHopper && cluster_size > 1 && Lane() == 0)
      tile_indices.ready[index].Send(1, tile_indices.values + index, fetched);
    return __shfl_sync(kAllLanes, fetched, 0);
  }
  if (Lane() == 0) tile_indices.ready[index].ArriveExpecting(sizeof(fetched));
  return tile_indices.Read(use);
}

template <class T, class Layout>
__device__ __forceinline__ void ScheduleTiles(const PrefillJob& launch, Layout& shared) {
  // The last cluster sets this bit of the tile index counter, and the GPU starts blocks in order.
  constexpr uint32_t kAllStarted = 1u << 31;
  const int cluster_size = Layout::ClusterSize(launch);
  const bool fetches = Lane() == 0 && ClusterRank(cluster_size) == 0;
  const bool last_cluster = blockIdx.x + cluster_size >= gridDim.x;
  TileScheduler<Layout::kKeys, Layout::kSplitKv, Layout::kOnlyPrefill> scheduler(launch.job,
                                                                                 launch.scheduler);
  uint32_t tile_index = scheduler.FirstTileIndex();
  const bool early = Layout::StartsEarly(launch.job);
#pragma unroll 1
  for (uint32_t count = 0, use = 0;;) {
    const WorkTile work = scheduler.Find(tile_index & ~kAllStarted);
    if (Lane() == 0 && work.key_tiles == 0) shared.parallel_units = scheduler.ParallelUnits();
    shared.work_tiles.Write(count, work);
    if (early && count == 0) ptx::PdlWait();  // the scratch may still be in use
    if (Lane() == 0 && work.parallel.splits > 0 && work.parallel.unit >= 0)
      launch.splits.units[work.parallel.unit] = work;
    if (fetches && last_cluster && count == 0 && launch.scheduler.parallel_partials > 0) {
      atomicOr(launch.scheduler.counters, kAllStarted);
      ptx::FenceAcrossBlocks();
    }
    if (work.key_tiles == 0) break;
    // The next index is fetched as late as its latency allows, so that it goes to the block that
    // really is free first.
#pragma unroll 1
    for (int left = Layout::kFp8 ? work.key_tiles : 1; left > 0; --left) {
      if (left == 1 && ClusterRank(cluster_size) == 0) shared.work_ending.Wait(count & 1);
      if (left == 1 && fetches) tile_index = scheduler.FetchTileIndex();
      if constexpr (Layout::kFp8) Widen<T, false, Widener::kSchedulerWarp>(launch, shared, use++);
    }
    tile_index = BroadcastTileIndex(shared.tile_indices, count++, tile_index, cluster_size);
  }
  if (Layout::kSplitKv && scheduler.ParallelUnits() > 0 && Lane() == 0) {
    // A block without work has fetched no index, but should share the combine.
    constexpr uint32_t kPatience = 5000;  // clocks
    if (last_cluster) tile_index = kAllStarted;
    for (const uint32_t start = clock();
         tile_index < kAllStarted && static_cast<uint32_t>(clock()) - start < kPatience;)
      tile_index = ptx::LoadRelaxed(launch.scheduler.counters);
    const Combiners combiners = MeetOtherBlocks(launch.splits.counters, tile_index >= kAllStarted);
    shared.combiners = combiners;
    shared.met.Arrive();
    LeaveMeeting(launch.splits.counters, combiners);
  }
  if (fetches) scheduler.Leave();
}

}  // namespace ropewalk::cuda::prefill
