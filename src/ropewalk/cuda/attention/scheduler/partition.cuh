// How a sequence's key tiles are partitioned, by the rule of kv_splits.h.
#pragma once

#include "ropewalk/cuda/attention/scheduler/key_tiles.cuh"

namespace ropewalk::cuda {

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
template <int kTileKeys, bool kPlain>
__device__ __forceinline__ Partition PartitionOf(const AttentionJob& job, const Sequence& sequence,
                                                 int tile_rows) {
  const SplitRule& rule = job.split_rule;
  const int begin = RowsRange<kPlain>(job.params, sequence, 0, 0).begin;
  const int keys = sequence.keys.size - begin;
  const int first_key = AlignKeyDown<kTileKeys>(sequence, begin);
  const int tiles = CeilDiv<uint32_t>(sequence.keys.size - first_key, kTileKeys);
  if (!rule.MaySplit(keys, sequence.queries.size)) return {first_key, tiles, tiles};
  const uint32_t rows = PackedRows(job, sequence);
  const int partials = CeilDiv<uint32_t>(min(rows, tile_rows), kPartialRows);
  const uint32_t units = CeilDiv<uint32_t>(rows, tile_rows) * job.params.num_kv_heads;
  const int split_tiles = CeilDiv<uint32_t>(tiles, rule.MostSplits(keys, units, rows));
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
