// The TMA producer warps of the Hopper prefill, one each for K, V and Q. Each follows the queue of
// work tiles, waits for an empty stage, and issues the loads that complete its full barrier.
#pragma once

#include "ropewalk/cuda/attention/prefill_sm90/partials.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"

namespace ropewalk::cuda::sm90 {

template <int kPanels, class Copy>
__device__ __forceinline__ void ForEachQueryBox(const PrefillJob& launch, const WorkTile& work,
                                                Copy copy) {
  const PackedRow first = Unpack(launch.job, work.sequence, work.kv_head, work.first_row);
  if (launch.q.box_rows == 0 || !ptx::ElectOne()) return;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    copy(panel, BoxAt(launch.job.params, work.sequence, first, 64 * panel));
}

// Rows past the work tile's end get whatever follows them. They are never written out.
template <int kRows, int kRowBytes>
__device__ __forceinline__ void LoadQueries(const PrefillJob& launch, const WorkTile& work,
                                            Tile<kRows, kRowBytes> tile, ptx::Barrier& full) {
  ForEachQueryBox<tile.kPanels>(launch, work, [&](int panel, int4 at) {
    ptx::TmaLoad(tile.address + panel * tile.kPanelBytes, launch.q.map, at, full,
                 ptx::CacheHint::kEvictNormal);
  });
  if (launch.q.box_rows == 0) {
#pragma unroll 1
    for (int row = 0; row < kRows; row += 8) {
      GatherRows<8>(
          tile, row,
          QuerySource(launch.job, work.sequence, work.kv_head, work.first_row + row + Lane() % 8),
          2 * launch.job.params.qk_dim);
    }
    FinishGather();
  }
  if (Lane() == 0) full.ArriveExpecting(launch.q.box_rows * kPanelWidth * tile.kPanels);
}

// No box reaches these rows, and stray bits in them would send every tile the long way.
template <class Tile>
__device__ __forceinline__ void ClearRowsFrom(Tile tile, int first_row) {
  if (first_row == Tile::kRows) return;
#pragma unroll 1
  for (int i = 8 * first_row + Lane(); i < 8 * Tile::kRows; i += 32) {
    for (int panel = 0; panel < Tile::kPanels; ++panel)
      ptx::Shared<uint4>(tile.Chunk(i / 8, 8 * panel + i % 8)) = {};
  }
  ptx::FenceAsyncProxy();
  __syncwarp();
}

template <class Layout>
__device__ __forceinline__ void ProduceKeys(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const WorkTile& work = shared.work_tiles.Read(count);
    if (work.key_tiles == 0) return;
    KvLoader<typename Layout::KeyTile, 2, Layout::kMla> loader(p, work, launch.pages.k.box_rows);
    int combine_at = 2 * work.split_tiles;
#pragma unroll 1
    for (int tile = 1, tiles = work.key_tiles; tile <= tiles; ++tile, ++use) {
      if (tile == tiles && Lane() == 0) shared.work_ending.Arrive();
      // Wide heads leave room for too few tiles to hide the time that memory takes.
      if (Layout::kWide) loader.Prefetch(launch.pages.k, launch.scheduler.cluster_size);
      if (use == 0) shared.tiles_free.Wait(0);
      const PipelineState at = shared.keys.At(use);
      shared.keys.WaitUntilEmpty(at);
      loader.LoadForCluster(shared.Keys(at), launch.pages.k, p.k, p.qk_dim,
                            shared.keys.full[at.stage], launch.scheduler.cluster_size);
      if (tile < tiles) loader.NextTile();
      if (Layout::kSplitKv && tile == min(combine_at, tiles) && tile > work.split_tiles) {
        PrefetchOwnPartials<Layout>(launch, work);
        combine_at += work.split_tiles;
      }
    }
  }
}

template <class Layout>
__device__ __forceinline__ void ProduceValues(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const WorkTile& work = shared.work_tiles.Read(count);
    if (work.key_tiles == 0) return;
    KvLoader<typename Layout::ValueTile, 2, true> loader(p, work, launch.pages.v.box_rows);
#pragma unroll 1
    for (int left = work.key_tiles; left > 0; --left, ++use) {
      if (Layout::kWide) loader.Prefetch(launch.pages.v, launch.scheduler.cluster_size);
      if (use == 0) shared.tiles_free.Wait(0);
      const PipelineState at = shared.values.At(use);
      shared.values.WaitUntilEmpty(at);
      loader.LoadForCluster(shared.Values(at), launch.pages.v, p.v, p.v_dim,
                            shared.values.full[at.stage], launch.scheduler.cluster_size);
      if (left > 1) loader.NextTile();
    }
  }
}

template <class Layout>
__device__ __forceinline__ void ProduceQueries(const PrefillJob& launch, Layout& shared) {
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const WorkTile& work = shared.work_tiles.Read(count);
    if (work.key_tiles == 0) return;
    if (count == 0) shared.tiles_free.Wait(0);
    const PipelineState at = shared.queries.At(count);
    if (count < Layout::kQueryStages && launch.q.box_rows > 0)
      ClearRowsFrom(shared.Queries(at), launch.q.box_rows);
    shared.queries.WaitUntilEmpty(at);
    LoadQueries(launch, work, shared.Queries(at), shared.queries.full[at.stage]);
  }
}

}  // namespace ropewalk::cuda::sm90
