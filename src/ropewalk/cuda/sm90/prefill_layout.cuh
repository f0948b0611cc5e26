// The sizes and the shared memory of the Hopper kernel.
#pragma once

#include "ropewalk/cuda/common/pipeline.cuh"
#include "ropewalk/cuda/common/prefill_rows.cuh"
#include "ropewalk/cuda/split/crew.cuh"

namespace ropewalk::cuda::sm90 {

struct PieceMemory {
  float4* strips;      // those of spread pieces, and then each block's own
  PrefillItem* units;  // the first piece of each spread unit
  uint32_t* counters;
};

// What a block does once the queue has run out.
struct Ending {
  int spread_units;
  bool may_wait;  // for all other blocks, since they have started
};

struct PrefillJob {
  BoxedTensor q, out;
  BoxedPages pages, split_pages;
  AttentionJob job;
  QueuePlan queue;
  split::Plan split;
  PieceMemory pieces;
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kMathGroups = 2;
inline constexpr int kMathWarps = 4 * kMathGroups;
inline constexpr int kPrefillThreads = kGroupThreads * (1 + kMathGroups);
inline constexpr int kTileBytes = 224 * 1024;

template <int kDim, bool kMayCut>
struct PrefillLayout {
  static constexpr bool kCuts = kMayCut;
  static constexpr bool kLatent = kDim > kMaxHeadDim;  // V is the start of K
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kDim == 192 ? 128 : Min(kDim, kMaxLatentValueDim);
  static constexpr int kRows = kLatent ? 64 : 64 * kMathGroups;
  static constexpr int kKeys = kDim >= 256 ? 64 : 128;
  static constexpr int kStrips = kRows / kStripRows;
  static constexpr int kThreadOutputs = kRows * kValueDim / (kMathGroups * kGroupThreads);
  static constexpr int kCrews = kLatent ? 1 : kMathGroups;
  static constexpr int kQueryStages = kDim <= 128 ? 2 : 1;
  static constexpr int kKvStages = kDim == 64 ? 4 : 2;
  using QueryTile = Tile<kRows, 2 * kKeyDim>;
  // One copy brings a band of MLA's wide rows, where each panel would otherwise take its own.
  using KeyTile = Tile<kKeys, 2 * kKeyDim, kLatent ? 8 : kKeys>;
  using ValueTile = Tile<kKeys, 2 * kValueDim>;
  using StagingTile = Tile<16, kDim == 128 || kDim == 256 ? 256 : 128>;
  static constexpr int kKeyStart = kQueryStages * QueryTile::kBytes;
  static constexpr int kValueStart = kKeyStart + kKvStages * KeyTile::kBytes;
  static constexpr int kStagingStart = kValueStart + (kLatent ? 0 : kKvStages * ValueTile::kBytes);
  static_assert(kStagingStart + kRows / 16 * StagingTile::kBytes <= kTileBytes);

  // The crews of the split kernel use these first. The swizzle needs each tile at a multiple of
  // 1,024 bytes.
  char tiles[kTileBytes];
  split::Signals crews[kCrews];
  ptx::Barrier tiles_free;
  Ring<kQueryStages> queries;
  Ring<kKvStages> keys, values;
  Feed<PrefillItem> items;
  ptx::Barrier ending_item;  // its last keys are about to be loaded
  Ending ending;
  Feed<uint32_t> tickets;  // from the team's first block
  Ring<1> handed;          // from the first warpgroup of MLA to the second
  float2 factors[kLatent ? kGroupThreads : 1];

  // For a whole warp.
  __device__ __forceinline__ void Init(int team) {
    if (Lane() == 0) tiles_free.Init(32 * kMathWarps + (team - 1) * kMathWarps);
    if (Lane() == 0) ending_item.Init(1);
    queries.Init(32 * kMathWarps);
    keys.Init(kMathWarps * team);
    values.Init(kMathWarps * team);
    if (kLatent) handed.Init(kGroupThreads, kGroupThreads);
    items.Init();
    tickets.Init();
  }

  __device__ __forceinline__ static uint32_t QueryOffset(RingPlace at) {
    return at.stage * QueryTile::kBytes;
  }
  __device__ __forceinline__ static uint32_t KeyOffset(RingPlace at) {
    return kKeyStart + at.stage * KeyTile::kBytes;
  }
  __device__ __forceinline__ static uint32_t ValueOffset(RingPlace at) {
    return kValueStart + at.stage * ValueTile::kBytes;
  }
  __device__ __forceinline__ QueryTile Queries(RingPlace at) const {
    return {ptx::SharedAddress(tiles) + QueryOffset(at)};
  }
  __device__ __forceinline__ KeyTile Keys(RingPlace at) const {
    return {ptx::SharedAddress(tiles) + KeyOffset(at)};
  }
  __device__ __forceinline__ ValueTile Values(RingPlace at) const {
    return {ptx::SharedAddress(tiles) + ValueOffset(at)};
  }
  __device__ __forceinline__ StagingTile Staging(int warp) const {
    return {ptx::SharedAddress(tiles) + kStagingStart + warp * StagingTile::kBytes};
  }
};

}  // namespace ropewalk::cuda::sm90
