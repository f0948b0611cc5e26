// The unit of attention work.
//
// The rows of an entry are its (token, query head) pairs that read one KV head, token by token.
// Whatever decides their bits is chosen here from the entry's own lengths. How the rows are cut
// into blocks does not change the bits, so that may follow the batch and the thread count.
#pragma once

#include <cstdint>

#include "ropewalk/core/mask.h"

namespace ropewalk::cpu {

// Up to this many rows, an entry is a single block and vectors run along features, not rows.
inline constexpr int kFewRows = 8;
// Blocks start at multiples of this, which fills the registers of every instruction set.
inline constexpr int kRowStep = 48;
inline constexpr int kMaxBlockRows = 8 * kRowStep;
// Pieces start at multiples of this.
inline constexpr int kKeyStep = 64;

// Runs of keys that are attended to apart, then joined from first to last.
struct Pieces {
  int32_t first_key = 0;
  int32_t length = 0;
  int32_t count = 1;

  ROPEWALK_INLINE KeyRange operator[](int piece) const {
    return {first_key + piece * length, first_key + (piece + 1) * length};
  }
};

struct RowBlock {
  Entry entry;
  Pieces pieces;
  int32_t kv_head = 0;
  int32_t first_row = 0;
  int32_t num_rows = 0;
};

ROPEWALK_INLINE int RowsOf(const AttentionParams& p, const Entry& entry) {
  return entry.queries.size * p.GroupSize();
}

// Needs an entry with rows. One with many of them has work for all threads without being cut.
ROPEWALK_INLINE Pieces PiecesOf(const AttentionParams& p, const Entry& entry) {
  constexpr int kShortestPiece = 512, kMostPieces = 32, kMostRows = 256;
  const KeyRange range = RowsRange(p, entry, 0, entry.queries.size - 1);
  const int first_key = range.begin / kKeyStep * kKeyStep;
  const int keys = Max(range.end - first_key, 1);
  const int wanted =
      RowsOf(p, entry) > kMostRows ? 1 : Clamp(keys / kShortestPiece, 1, kMostPieces);
  const int length = CeilDiv(keys, wanted * kKeyStep) * kKeyStep;
  return {first_key, length, CeilDiv(keys, length)};
}

// Rounds up to whole vectors of the widest instruction set.
ROPEWALK_INLINE int Padded(int count) { return CeilDiv(count, 16) * 16; }

// The floats in the unfinished result of `rows` rows.
ROPEWALK_INLINE int64_t StateSize(const AttentionParams& p, int rows) {
  return 2 * Padded(rows) + int64_t{rows} * Padded(p.v_dim);
}

}  // namespace ropewalk::cpu
