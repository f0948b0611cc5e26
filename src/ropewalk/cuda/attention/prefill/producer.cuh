// The producer warps of the prefill, one each for K, V and Q. Each follows the queue of
// work tiles, waits for an empty stage, and issues the loads that complete its full barrier.
#pragma once

#include "ropewalk/cuda/attention/prefill/layout.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"

namespace ropewalk::cuda::prefill {

// Rows past the work tile's end get whatever follows them. They are never written out.
template <bool kForWgmma, bool kByTma, int kRows, int kRowBytes>
__device__ __forceinline__ void LoadQueries(const PrefillJob& launch, const WorkTile& work,
                                            Tile<kRows, kRowBytes> tile, ptx::Barrier& full) {
  if constexpr (kForWgmma) {
    const PackedRow first = Unpack(launch.job, work.sequence, work.kv_head, work.first_row);
    if (launch.q.box_rows > 0 && ptx::ElectOne()) {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        ptx::TmaLoad(tile.address + panel * tile.kPanelBytes, launch.q.map,
                     BoxAt(launch.job.params, work.sequence, first, 64 * panel), full,
                     ptx::CacheHint::kEvictNormal);
      }
    }
  }
  if (!kByTma && launch.q.box_rows == 0) {
#pragma unroll 1
    for (int row = 0; row < kRows; row += 32) {
      GatherRows<32>(
          tile.From(row),
          QuerySource(launch.job, work.sequence, work.kv_head, work.first_row + row + Lane()),
          2 * launch.job.params.qk_dim);
    }
    if constexpr (kForWgmma) {
      FinishGather();
    } else {
      full.AwaitCopies();
      __syncwarp();
    }
  }
  if (Lane() == 0) full.ArriveExpecting(launch.q.box_rows * kPanelWidth * tile.kPanels);
}

// No box reaches these rows, and stray bits in them would send every tile the long way.
template <class Tile>
__device__ __forceinline__ void ClearRowsFrom(Tile tile, int first_row) {
  if (first_row % 64 == 0) return;  // a warpgroup without rows reads none
#pragma unroll 1
  for (int i = 8 * first_row + Lane(); i < 8 * CeilDiv(first_row, 64) * 64; i += 32) {
    for (int panel = 0; panel < Tile::kPanels; ++panel)
      ptx::Shared<uint4>(tile.Chunk(i / 8, 8 * panel + i % 8)) = {};
  }
  ptx::FenceAsyncProxy();
  __syncwarp();
}

enum class Widener { kLoader, kQueryWarp, kSchedulerWarp };

// Widens a warp's share of an FP8 tile. K may cost twice as much as V. The scheduler's warp takes
// none of V, which lags behind. The shares are the fastest on an H200.
template <class T, bool kValues, Widener kWho, class Layout>
__device__ __forceinline__ void Widen(const PrefillJob& launch, Layout& shared, uint32_t use) {
  using Wide = std::conditional_t<kValues, typename Layout::template Value<T>, T>;
  constexpr int kEighths[] = {0, kValues ? 4 : 3, kValues ? 8 : 4, 8};
  constexpr int kBegin = Layout::kKeys * kEighths[static_cast<int>(kWho)] / 128 * 16;
  constexpr int kEnd = Layout::kKeys * kEighths[static_cast<int>(kWho) + 1] / 128 * 16;
  constexpr Fp8Format kE4m3 = Fp8Format::Of(DType::kFloat8E4M3, DType::kFloat16);
  constexpr Fp8Format kE5m2 = Fp8Format::Of(DType::kFloat8E5M2, DType::kFloat16);
  const Fp8Format format = std::is_same_v<Wide, T>  ? launch.job.fp8
                           : launch.job.fp8.is_e5m2 ? kE5m2
                                                    : kE4m3;
  auto& pipeline = kValues ? shared.values : shared.keys;
  const PipelineState at = pipeline.At(use);
  shared.landed[kValues][at.stage].Wait(at.phase);
  WidenRows<Wide>(kValues ? shared.Values(at) : shared.Keys(at), format, kBegin, kEnd);
  pipeline.Commit(at);
}

// For K or for V.
template <class T, bool kValues, class Layout>
__device__ __forceinline__ void ProduceTiles(const PrefillJob& launch, Layout& shared) {
  using Tile = std::conditional_t<kValues, typename Layout::ValueTile, typename Layout::KeyTile>;
  using Loaded = std::conditional_t<Layout::kFp8, decltype(Fp8TileIn(Tile{})), Tile>;
  const AttentionParams& p = launch.job.params;
  const TmaDescriptor& tensor = kValues ? launch.pages.v : launch.pages.k;
  const Pages<const void>& pages = kValues ? p.v : p.k;
  const int dim = kValues ? p.v_dim : p.qk_dim, cluster_size = Layout::ClusterSize(launch);
  constexpr bool kZeroFill = kValues || Layout::kMla;
  auto& pipeline = kValues ? shared.values : shared.keys;
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const WorkTile& work = shared.work_tiles.Read(count);
    if (work.key_tiles == 0) return;
    KvLoader<Loaded, Layout::kFp8 ? 1 : 2, kZeroFill, Layout::kBare> loader(
        launch.job, work, Layout::kHopper ? tensor.box_rows : 0);
    // Keys that only this block reads should not push the total of its splits out of L2.
    const bool read_once =
        work.first_row == 0 && work.end_row == PackedRows(launch.job, work.sequence);
    const auto cache_hint =
        Layout::kSplitKv && read_once ? ptx::CacheHint::kEvictFirst : ptx::CacheHint::kEvictNormal;
#pragma unroll 1
    for (int tile = 1, tiles = work.key_tiles; tile <= tiles; ++tile, ++use) {
      if (!kValues && tile == tiles && Lane() == 0) shared.work_ending.Arrive();
      // Wide heads leave room for too few tiles to hide the time that memory takes.
      if (Layout::kWide) loader.Prefetch(tensor, cluster_size);
      loader.LookUpRows();
      if (use == 0) shared.tiles_free.Wait(0);
      const PipelineState at = pipeline.At(use);
      const Tile stage{kValues ? shared.Values(at).address : shared.Keys(at).address};
      Loaded target{stage.address};
      if constexpr (Layout::kFp8) target = Fp8TileIn(stage);
      ptx::Barrier& full =
          Layout::kFp8 ? shared.landed[kValues][at.stage] : pipeline.full[at.stage];
      pipeline.WaitUntilEmpty(at);
      if constexpr (Layout::kHopper) {
        loader.LoadForCluster(target, tensor, pages, dim, full, cache_hint, cluster_size,
                              Layout::kFp8 || Layout::ConsumersFence(launch));
      } else {
        loader.Load(target, tensor, pages, dim, full, cache_hint);
      }
      if (tile < tiles) loader.NextTile();
      if constexpr (Layout::kFp8) {
        if (tile < tiles) loader.Prefetch(tensor, cluster_size);
        Widen<T, kValues, Widener::kLoader>(launch, shared, use);
      }
    }
  }
}

template <class T, class Layout>
__device__ __forceinline__ void ProduceQueries(const PrefillJob& launch, Layout& shared) {
#pragma unroll 1
  for (uint32_t count = 0, use = 0;; ++count) {
    const WorkTile& work = shared.work_tiles.Read(count);
    if (work.key_tiles == 0) return;
    if (count == 0) shared.tiles_free.Wait(0);
    const PipelineState at = shared.queries.At(count);
    if (count < Layout::kQueryStages && launch.q.box_rows > 0)
      ClearRowsFrom(shared.Queries(at), launch.q.box_rows);
    shared.queries.WaitUntilEmpty(at);
    LoadQueries<Layout::kHopper, Layout::kBare>(launch, work, shared.Queries(at),
                                                shared.queries.full[at.stage]);
    if constexpr (Layout::kFp8) {
      using enum Widener;
      // In the order in which the consumers need them, where V lags by a tile on Hopper.
      const int tiles = work.key_tiles;
#pragma unroll 1
      for (int tile = 0; tile <= tiles; ++tile) {
        if (tile > 0 && !Layout::kHopper)
          Widen<T, true, kQueryWarp>(launch, shared, use + tile - 1);
        if (tile < tiles) Widen<T, false, kQueryWarp>(launch, shared, use + tile);
        if (tile > 0 && Layout::kHopper) Widen<T, true, kQueryWarp>(launch, shared, use + tile - 1);
      }
      use += tiles;
    }
  }
}

}  // namespace ropewalk::cuda::prefill
