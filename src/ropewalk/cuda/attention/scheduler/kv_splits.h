// Split-KV for the prefill kernels, after Flash-Decoding. A sequence with few rows and many keys
// would leave most of the GPU idle, so its keys are partitioned into splits. By default the
// partition depends on the sequence alone, and the splits are always combined from first to last.
// The batch decides only whether one block computes them serially, or many blocks in parallel.
//
// A unit is one tile of rows for one KV head. A partial is the result of 16 of its rows for one
// split.
#pragma once

#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk::cuda {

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

  // Every row gets every split, so most keys must be ones that all rows see.
  ROPEWALK_INLINE bool MaySplit(int keys, int tokens) const {
    const int shortest = short_splits > 0 ? kShortSplitKeys : least_keys;
    return least_keys > 0 && keys >= kLeastUnitSplits * shortest && keys / 4 >= tokens;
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
