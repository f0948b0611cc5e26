// The three warps that feed the Hopper prefill.
#pragma once

#include "ropewalk/cuda/common/roles.cuh"
#include "ropewalk/cuda/sm90/piece_results.cuh"

namespace ropewalk::cuda::sm90 {

template <int kPanels, class Copy>
__device__ __forceinline__ void ForEachQueryBox(const PrefillJob& launch, const PrefillItem& item,
                                                Copy copy) {
  const PackedRow first = Unpack(launch.job, item.entry, item.kv_head, item.first_row);
  if (launch.q.box_rows == 0 || !ptx::ElectOne()) return;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    copy(panel, int4{64 * panel, first.head, first.token, 0});
}

// Rows past the item's end get whatever follows them. They are never written out.
template <int kRows, int kRowBytes>
__device__ __forceinline__ void LoadQueries(const PrefillJob& launch, const PrefillItem& item,
                                            Tile<kRows, kRowBytes> tile, ptx::Barrier& full) {
  ForEachQueryBox<tile.kPanels>(launch, item, [&](int panel, int4 at) {
    ptx::CopyBox(tile.address + panel * tile.kPanelBytes, launch.q.map, at, full,
                 ptx::Reuse::kNormal);
  });
  if (launch.q.box_rows == 0) {
#pragma unroll 1
    for (int row = 0; row < kRows; row += 8) {
      GatherRows<8>(
          tile, row,
          QuerySource(launch.job, item.entry, item.kv_head, item.first_row + row + Lane() % 8),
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
__device__ __forceinline__ void FeedKeys(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const PrefillItem& item = shared.items.Read(count);
    if (item.key_tiles == 0) return;
    BoxLoader<typename Layout::KeyTile, 2, Layout::kLatent> loader(p, item,
                                                                   launch.pages.k.box_rows);
    int fold_at = 2 * item.piece_tiles;
#pragma unroll 1
    for (int tile = 1, tiles = item.key_tiles; tile <= tiles; ++tile, ++use) {
      if (tile == tiles && Lane() == 0) shared.ending_item.Arrive();
      // MLA has room for too few tiles to hide the time that memory takes.
      if (Layout::kLatent) loader.Prefetch(launch.pages.k, launch.queue.team);
      if (use == 0) shared.tiles_free.Wait(0);
      const RingPlace at = shared.keys.At(use);
      shared.keys.WaitUntilEmpty(at);
      loader.LoadForTeam(shared.Keys(at), launch.pages.k, p.k, p.qk_dim, shared.keys.full[at.stage],
                         launch.queue.team);
      if (tile < tiles) loader.NextTile();
      if (Layout::kCuts && tile == min(fold_at, tiles) && tile > item.piece_tiles) {
        PrefetchOwnStrips<Layout>(launch, item);
        fold_at += item.piece_tiles;
      }
    }
  }
}

template <class Layout>
__device__ __forceinline__ void FeedValues(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const PrefillItem& item = shared.items.Read(count);
    if (item.key_tiles == 0) return;
    BoxLoader<typename Layout::ValueTile, 2, true> loader(p, item, launch.pages.v.box_rows);
#pragma unroll 1
    for (int left = item.key_tiles; left > 0; --left, ++use) {
      if (use == 0) shared.tiles_free.Wait(0);
      const RingPlace at = shared.values.At(use);
      shared.values.WaitUntilEmpty(at);
      loader.LoadForTeam(shared.Values(at), launch.pages.v, p.v, p.v_dim,
                         shared.values.full[at.stage], launch.queue.team);
      if (left > 1) loader.NextTile();
    }
  }
}

template <class Layout>
__device__ __forceinline__ void FeedQueries(const PrefillJob& launch, Layout& shared) {
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const PrefillItem& item = shared.items.Read(count);
    if (item.key_tiles == 0) return;
    if (count == 0) shared.tiles_free.Wait(0);
    const RingPlace at = shared.queries.At(count);
    if (count < Layout::kQueryStages && launch.q.box_rows > 0)
      ClearRowsFrom(shared.Queries(at), launch.q.box_rows);
    shared.queries.WaitUntilEmpty(at);
    LoadQueries(launch, item, shared.Queries(at), shared.queries.full[at.stage]);
  }
}

}  // namespace ropewalk::cuda::sm90
