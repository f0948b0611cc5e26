// The mask: which keys each query row of a sequence sees.
#pragma once

#include <cstdint>

#include "ropewalk/core/attention_params.h"

namespace ropewalk {

// One sequence. `row` below counts its query tokens from 0.
struct Sequence {
  int32_t index = 0;
  Span queries;
  KeyList keys;
};

ROPEWALK_INLINE Sequence SequenceOf(const AttentionParams& p, int sequence) {
  // As in KeysOf, the loads come first.
  const int32_t begin = p.q_indptr ? p.q_indptr.Low(sequence) : sequence;
  const int32_t end = p.q_indptr ? p.q_indptr.Low(sequence + 1) : sequence + 1;
  const KeyList keys = KeysOf(p.table, sequence);
  return {sequence, SpanBetween(begin, end, p.num_tokens), keys};
}

// Keeps sums of positions and lengths inside 64 bits whatever the arrays hold.
ROPEWALK_INLINE int64_t ClampPosition(int64_t position) {
  return Clamp<int64_t>(position, -(int64_t{1} << 60), int64_t{1} << 60);
}

ROPEWALK_INLINE int64_t QueryPosition(const AttentionParams& p, const Sequence& sequence, int row) {
  return ClampPosition(p.positions.queries[sequence.queries.begin + row]);
}

// Needs a sequence with at least one row.
ROPEWALK_INLINE int64_t FirstKeyPosition(const AttentionParams& p, const Sequence& sequence) {
  if (p.positions.first_keys) return ClampPosition(p.positions.first_keys[sequence.index]);
  const int32_t own_keys = p.positions.keys_include_queries ? sequence.queries.size : 0;
  return QueryPosition(p, sequence, 0) + own_keys - sequence.keys.size;
}

struct KeyRange {
  int32_t begin = 0;
  int32_t end = 0;  // never below `begin`

  ROPEWALK_INLINE bool Holds(int32_t key) const { return begin <= key && key < end; }
};

// 0 for none.
ROPEWALK_INLINE int32_t WindowOf(const AttentionParams& p, const Sequence& sequence, int row) {
  return p.mask.row_windows ? p.mask.row_windows.Low(sequence.queries.begin + row) : p.mask.window;
}

// The keys that causality and the window leave to a row.
ROPEWALK_INLINE KeyRange RowRange(const AttentionParams& p, const Sequence& sequence, int row) {
  const int32_t size = sequence.keys.size;
  int32_t own = size - sequence.queries.size + row;
  if (p.mask.by_position) {
    const int64_t distance = QueryPosition(p, sequence, row) - FirstKeyPosition(p, sequence);
    own = static_cast<int32_t>(Clamp<int64_t>(distance, -1, kMaxCount));
  }
  const int32_t end = p.mask.causal ? Clamp(own + 1, 0, size) : size;
  const int32_t window = WindowOf(p, sequence, row);
  return {window > 0 && own >= window ? Min(own + 1 - window, end) : 0, end};
}

// A range that holds every key which any of rows `first` to `last` sees.
ROPEWALK_INLINE KeyRange RowsRange(const AttentionParams& p, const Sequence& sequence, int first,
                                   int last) {
  // Positions need not rise, as in a tree.
  if (p.mask.by_position || p.mask.tree_indptr) return {0, sequence.keys.size};
  return {RowRange(p, sequence, first).begin, RowRange(p, sequence, last).end};
}

// The nodes of a sequence's tree, as a span of `tree_enter`; empty without a tree.
ROPEWALK_INLINE Span TreeOf(const AttentionParams& p, const Sequence& sequence) {
  if (!p.mask.tree_indptr) return {};
  const Span nodes = SpanOf(p.mask.tree_indptr, sequence.index, p.mask.tree_enter.size);
  return nodes.size < sequence.queries.size || nodes.size > sequence.keys.size ? Span{} : nodes;
}

// The whole mask. For keys before the tree, which is all keys without one, `range` alone decides.
ROPEWALK_INLINE bool Sees(const AttentionParams& p, const Sequence& sequence, Span tree, int row,
                          KeyRange range, int key) {
  const int node = key - (sequence.keys.size - tree.size);
  if (node < 0) return range.Holds(key);
  if (node >= tree.size) return false;
  const int row_node = tree.begin + tree.size - sequence.queries.size + row;
  const int32_t enter = p.mask.tree_enter.Low(row_node);
  const int32_t node_enter = p.mask.tree_enter.Low(tree.begin + node);
  const int32_t node_leave = p.mask.tree_leave.Low(tree.begin + node);
  if (enter < node_enter || enter >= node_leave) return false;
  if (p.mask.window == 0 || !p.mask.tree_depth) return true;
  return p.mask.tree_depth.Low(row_node) - p.mask.tree_depth.Low(tree.begin + node) <
         WindowOf(p, sequence, row);
}

}  // namespace ropewalk
