// Split-KV for the Hopper prefill, after Flash-Decoding. A sequence with few rows and many keys
// would leave most of the GPU idle, so its keys are partitioned into splits. The partition depends
// on the sequence alone, and the splits are always combined from first to last. The batch decides
// only whether one block computes them serially, or many blocks in parallel.
//
// A unit is one tile of rows for one KV head. A partial is the result of 16 of its rows for one
// split.
#pragma once

#include "ropewalk/cuda/attention/kv_loader.cuh"

namespace ropewalk::cuda {

inline constexpr int kPartialRows = 16;
// About the blocks of a GPU. It is a constant, so that the bits do not depend on the GPU's size.
inline constexpr int kMaxSequenceSplits = 128;  // over all its units
inline constexpr int kMaxUnitSplits = 64;
// Combining slows a full batch down, which only a sequence with this many splits can justify.
inline constexpr int kLeastUnitSplits = 3;

// Combining a split costs time for each of its partials, and the split must be long enough to repay
// it.
struct SplitRule {
  int least_keys = 0;  // of a split; 0 where no sequence is split
  int least_keys_per_partial = 0;

  // Every row gets every split, so most keys must be ones that all rows see.
  ROPEWALK_INLINE bool MaySplit(int keys, int tokens) const {
    return least_keys > 0 && keys >= kLeastUnitSplits * least_keys && keys / 4 >= tokens;
  }
};

struct Partition {
  int first_key = 0;  // of the first tile
  int tiles = 0;
  int split_tiles = 0;
  int splits = 1;
  int partials = 0;  // of a split

  __device__ __forceinline__ Partition OfLane(int lane) const {
    const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(first_key), get(tiles), get(split_tiles), get(splits), get(partials)};
  }
};

// For a sequence with rows.
template <int kTileKeys>
__device__ __forceinline__ Partition PartitionOf(const AttentionJob& job, const SplitRule& rule,
                                                 const Sequence& sequence, int tile_rows) {
  const int begin = RowsRange(job.params, sequence, 0, 0).begin;
  const int keys = sequence.keys.size - begin;
  const int first_key = AlignKeyDown<kTileKeys>(sequence, begin);
  const int tiles = CeilDiv<uint32_t>(sequence.keys.size - first_key, kTileKeys);
  if (!rule.MaySplit(keys, sequence.queries.size)) return {first_key, tiles, tiles};
  const uint32_t rows = PackedRows(job, sequence);
  const int partials = CeilDiv<uint32_t>(min(rows, tile_rows), kPartialRows);
  const uint32_t units = CeilDiv<uint32_t>(rows, tile_rows) * job.params.num_kv_heads;
  const uint32_t least_keys = max(rule.least_keys, partials * rule.least_keys_per_partial);
  const uint32_t fitting = keys < kLeastUnitSplits * least_keys ? 1 : keys / least_keys;
  const uint32_t most =
      Clamp<uint32_t>(min(kMaxSequenceSplits / units, fitting), 1, kMaxUnitSplits);
  const int split_tiles = CeilDiv<uint32_t>(tiles, most);
  return {first_key, tiles, split_tiles, static_cast<int>(CeilDiv<uint32_t>(tiles, split_tiles)),
          partials};
}

// Where a parallel split leaves its result. The partials of a unit's splits follow one another.
struct ParallelSplit {
  int splits = 0;  // 0 for a work tile that is not one of them
  int partials;    // of each split
  int first_partial;
  int unit;  // its number among the parallel units, in the first split; otherwise -1
};

}  // namespace ropewalk::cuda
