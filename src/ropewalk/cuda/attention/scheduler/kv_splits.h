// Split-KV, after Flash-Decoding. A sequence with few rows and many keys would leave most of the
// GPU idle, so its keys are partitioned into splits. By default the partition depends on the
// sequence alone, and the splits are always combined in the same order. The batch decides only
// whether one block computes them serially, or many in parallel (../partial.cuh).
//
// A unit is one tile of rows for one KV head. A partial is the result of some of its rows for one
// split. Combining costs time for each, so the more rows a unit has, the longer are its splits.
#pragma once

#include <cstdint>

#include "ropewalk/core/attention_params.h"

namespace ropewalk::cuda {

// Beyond this a head is wide: the output of a tile of rows no longer fits one warp's registers.
inline constexpr int kMaxNarrowDim = 256;

// In decode one worker finishes a whole unit. It takes enough splits for one sequence to fill the
// GPU, or fewer where the partials are large.
ROPEWALK_INLINE int DecodeSplitsLog2(const AttentionParams& p, int rows, int64_t tiles) {
  const bool wide = p.qk_dim > kMaxNarrowDim;
  if (rows > 16 || (wide && tiles <= 48)) return 3;
  return rows <= 8 && tiles > 128 && p.num_kv_heads < 8 ? 5 : 4;
}

// It combines them within groups, and then the groups. Another worker thus publishes one partial
// for a group that it begins, and single splits only before that.
inline constexpr int kGroupSplits = 4;

// Which of its partials a worker that begins at split `first` publishes for `split`, or -1.
ROPEWALK_INLINE int PartialOfSplit(uint32_t first, uint32_t split) {
  const uint32_t singles = -first % kGroupSplits, own = split - first;
  if (own < singles) return own;
  if (split % kGroupSplits != 0) return -1;
  return singles + (own - singles) / kGroupSplits;
}

inline int MostPublished(int splits) {
  return Min(splits - 1, kGroupSplits - 1 + (splits - 1) / kGroupSplits);
}

// In the prefill all blocks share the combine.
inline constexpr int kPartialRows = 16;
// About the blocks of a GPU. It is a constant, so that the bits do not depend on the GPU's size.
inline constexpr int kMaxSequenceSplits = 128;  // over all its units
inline constexpr int kMaxUnitSplits = 64;
// Combining slows a full batch down, which only a sequence with this many splits can justify.
inline constexpr int kLeastUnitSplits = 3;
inline constexpr int kShortSplitKeys = 128;
inline constexpr int kLongSplitKeys = 2048;  // repays any combine

// Combining a split costs time for each of its partials, and the split must be long enough to repay
// it.
struct SplitRule {
  int least_keys = 0;  // of a split; 0 where no sequence is split
  int least_keys_per_partial = 0;
  // Without batch invariance: a sequence's share of the GPU, which shorter splits may fill.
  int short_splits = 0;

  ROPEWALK_INLINE int LeastSplitKeys() const {
    return kLeastUnitSplits * (short_splits > 0 ? kShortSplitKeys : least_keys);
  }

  // Every row gets every split, so most keys must be ones that all rows see.
  ROPEWALK_INLINE bool MaySplit(int keys, int tokens) const {
    return least_keys > 0 && keys >= LeastSplitKeys() && keys / 4 >= tokens;
  }

  // For each unit of a sequence that may be split.
  ROPEWALK_INLINE uint32_t MostSplits(uint32_t keys, uint32_t units, uint32_t rows) const {
    const uint32_t least = Clamp<uint32_t>(
        CeilDiv<uint32_t>(rows, kPartialRows) * least_keys_per_partial, least_keys, kLongSplitKeys);
    const uint32_t fitting = keys < kLeastUnitSplits * least ? 1 : keys / least;
    uint32_t splits = Min(kMaxSequenceSplits / units, fitting);
    if (short_splits > 0) splits = Max(splits, Min(short_splits / units, keys / kShortSplitKeys));
    return Clamp<uint32_t>(splits, 1, kMaxUnitSplits);
  }
};

}  // namespace ropewalk::cuda
