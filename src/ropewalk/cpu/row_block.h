// The unit of attention work.
//
// The rows of a sequence are its (token, query head) pairs that read one KV head, token by token.
// Whatever decides their bits is chosen here from the sequence's own lengths. How the rows are cut
// into blocks does not change the bits, so that may follow the batch and the thread count.
#pragma once

#include <cstdint>

#include "ropewalk/core/mask.h"

namespace ropewalk::cpu {

// Up to this many rows, the decode kernel runs. A block then has all the sequence's
// rows, for as many KV heads as stay within kMaxDecodeBlockRows rows.
inline constexpr int kMaxDecodeRows = 16;
inline constexpr int kMaxDecodeBlockRows = 64;
// Blocks start at multiples of this, which fills the registers of every instruction set.
inline constexpr int kRowStep = 48;
inline constexpr int kMaxBlockRows = 8 * kRowStep;
// KV splits start at multiples of this.
inline constexpr int kKeyStep = 64;

// Split-KV: ranges of keys that are attended to apart, then combined from first to last.
struct KvSplits {
  int32_t first_key = 0;
  int32_t length = 0;
  int32_t count = 1;

  ROPEWALK_INLINE KeyRange operator[](int split) const {
    return {first_key + split * length, first_key + (split + 1) * length};
  }
};

// The same run of rows for each of a run of KV heads, which share their scales.
struct RowBlock {
  Sequence sequence;
  KvSplits splits;
  int32_t first_head = 0;
  int32_t num_heads = 1;
  int32_t first_row = 0;
  int32_t rows_per_head = 0;

  ROPEWALK_INLINE int32_t Size() const { return num_heads * rows_per_head; }
};

// Walks through the rows of a block, KV head by KV head.
class RowCursor {
 public:
  ROPEWALK_INLINE RowCursor(const AttentionParams& p, const RowBlock& block)
      : block_(block), group_(p.GroupSize()), kv_head_(block.first_head) {
    StartHead();
  }

  ROPEWALK_INLINE int token() const { return token_; }  // within the sequence
  ROPEWALK_INLINE int qo_head() const { return kv_head_ * group_ + member_; }

  ROPEWALK_INLINE void Next() {
    if (--rows_left_ == 0) {
      ++kv_head_;
      StartHead();
    } else if (++member_ == group_) {
      member_ = 0;
      ++token_;
    }
  }

 private:
  ROPEWALK_INLINE void StartHead() {
    rows_left_ = block_.rows_per_head;
    token_ = block_.first_row / group_;
    member_ = block_.first_row % group_;
  }

  const RowBlock& block_;
  const int group_;
  int kv_head_, rows_left_, token_, member_;
};

ROPEWALK_INLINE int RowsOf(const AttentionParams& p, const Sequence& sequence) {
  return sequence.queries.size * p.GroupSize();
}

// Needs a sequence with rows. One with many of them has work for all threads without split-KV.
ROPEWALK_INLINE KvSplits KvSplitsOf(const AttentionParams& p, const Sequence& sequence) {
  constexpr int kMaxSplits = 32, kMaxSplitRows = 256;
  const int rows = RowsOf(p, sequence);
  const int shortest = rows <= kMaxDecodeRows ? 256 : 512;
  const KeyRange range = RowsRange(p, sequence, 0, sequence.queries.size - 1);
  const int first_key = range.begin / kKeyStep * kKeyStep;
  const int keys = Max(range.end - first_key, 1);
  const int wanted = rows > kMaxSplitRows ? 1 : Clamp(keys / shortest, 1, kMaxSplits);
  const int length = CeilDiv(keys, wanted * kKeyStep) * kKeyStep;
  return {first_key, length, CeilDiv(keys, length)};
}

// Rounds up to whole vectors of the widest instruction set.
ROPEWALK_INLINE int Padded(int count) { return CeilDiv(count, 16) * 16; }

// The floats in the partial state of `rows` rows.
ROPEWALK_INLINE int64_t StateSize(const AttentionParams& p, int rows) {
  return 2 * Padded(rows) + int64_t{rows} * Padded(p.v_dim);
}

}  // namespace ropewalk::cpu
