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

ROPEWALK_INLINE Span QueriesOf(const AttentionParams& p, int sequence) {
  const int32_t begin = p.q_indptr ? p.q_indptr.Low(sequence) : sequence;
  const int32_t end = p.q_indptr ? p.q_indptr.Low(sequence + 1) : sequence + 1;
  const int32_t rows = p.q_lens ? p.q_lens.Low(sequence) : kMaxCount;
  const Span tokens = SpanBetween(begin, end, p.num_tokens);
  return {tokens.begin, Clamp(rows, 0, tokens.size)};
}

ROPEWALK_INLINE Sequence SequenceOf(const AttentionParams& p, int sequence) {
  return {sequence, QueriesOf(p, sequence), KeysOf(p.table, sequence)};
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

// The rows are the last keys. Where they are more than the keys, the first get a number below 0.
ROPEWALK_INLINE int32_t OwnKey(const Sequence& sequence, int row) {
  return sequence.keys.size - sequence.queries.size + row;
}

// What causality and a window leave to the row whose own key is `own`.
ROPEWALK_INLINE KeyRange RangeAround(const Mask& mask, const Sequence& sequence, int32_t own,
                                     int32_t window) {
  const int32_t size = sequence.keys.size;
  const int32_t end = mask.causal ? Clamp(own + 1 + mask.lookahead, 0, size) : size;
  return {window > 0 && own >= window ? Min(own + 1 - window, end) : 0, end};
}

// The rare masks share one branch, and the GPU's usual kernels leave them out.
ROPEWALK_INLINE bool IsPlain(const Mask& mask) {
  return !(mask.by_position | !!mask.row_windows | mask.chunk | mask.num_spans);
}

ROPEWALK_INLINE KeyRange PlainRowRange(const Mask& mask, const Sequence& sequence, int row) {
  return RangeAround(mask, sequence, OwnKey(sequence, row), mask.window);
}

// Whatever the spans hold, a later row's range neither begins nor ends before an earlier one's.
ROPEWALK_INLINE KeyRange AnyRowRange(const AttentionParams& p, const Sequence& sequence, int row) {
  const Mask& mask = p.mask;
  int32_t own = OwnKey(sequence, row);
  if (mask.by_position) {
    const int64_t distance = QueryPosition(p, sequence, row) - FirstKeyPosition(p, sequence);
    own = static_cast<int32_t>(Clamp<int64_t>(distance, -1, kMaxCount));
  }
  KeyRange range = RangeAround(mask, sequence, own, WindowOf(p, sequence, row));
  const int32_t gap = sequence.keys.gap, first = sequence.index * mask.spans_stride;
  ROPEWALK_NO_UNROLL
  for (int i = first; i < first + 2 * mask.num_spans; i += 2) {
    const int32_t begin = mask.spans.Low(i), end = mask.spans.Low(i + 1);
    if (begin <= own + gap && own + gap < end)
      range.end = Clamp(end - gap, range.end, sequence.keys.size);
  }
  if (mask.chunk == 0) return range;
  if (own < 0) return {};
  const int32_t begin = own - static_cast<uint32_t>(own) % mask.chunk;
  return {Max(range.begin, begin), Min(range.end, begin + mask.chunk)};
}

// The keys that the mask leaves to a row, but for a tree and a bias. kPlain promises IsPlain.
template <bool kPlain = false>
ROPEWALK_INLINE KeyRange RowRange(const AttentionParams& p, const Sequence& sequence, int row) {
  return kPlain || IsPlain(p.mask) ? PlainRowRange(p.mask, sequence, row)
                                   : AnyRowRange(p, sequence, row);
}

// A range that holds every key which any of rows `first` to `last` sees.
template <bool kPlain = false>
ROPEWALK_INLINE KeyRange RowsRange(const AttentionParams& p, const Sequence& sequence, int first,
                                   int last) {
  const Mask& mask = p.mask;
  // Positions need not rise, as in a tree.
  if ((!kPlain && mask.by_position) || mask.tree_indptr) return {0, sequence.keys.size};
  if (kPlain || IsPlain(mask))
    return {PlainRowRange(mask, sequence, first).begin, PlainRowRange(mask, sequence, last).end};
  return {AnyRowRange(p, sequence, first).begin, AnyRowRange(p, sequence, last).end};
}

// The nodes of a sequence's tree, as a span of `tree_enter`; empty without a tree.
ROPEWALK_INLINE Span TreeOf(const AttentionParams& p, const Sequence& sequence) {
  if (!p.mask.tree_indptr) return {};
  const Span nodes = SpanOf(p.mask.tree_indptr, sequence.index, p.mask.tree_enter.size);
  return nodes.size < sequence.queries.size || nodes.size > sequence.keys.size ? Span{} : nodes;
}

struct TreeNode {
  int32_t enter, leave;
  int32_t depth;  // 0 where it does not count
};

ROPEWALK_INLINE TreeNode NodeAt(const Mask& mask, int index) {
  return {mask.tree_enter.Low(index), mask.tree_leave.Low(index),
          mask.window != 0 && mask.tree_depth ? mask.tree_depth.Low(index) : 0};
}

// A row sees its own node and that node's ancestors, as far as its window reaches.
struct TreeRow {
  TreeNode own;
  int32_t window;

  ROPEWALK_INLINE bool Sees(const TreeNode& key) const {
    return (key.enter <= own.enter) & (own.enter < key.leave) & (own.depth - key.depth < window);
  }
};

ROPEWALK_INLINE TreeRow TreeRowOf(const AttentionParams& p, const Sequence& sequence, Span tree,
                                  int row) {
  return {NodeAt(p.mask, tree.begin + tree.size - sequence.queries.size + row),
          p.mask.window != 0 && p.mask.tree_depth ? WindowOf(p, sequence, row) : 1};
}

// The whole mask. For keys before the tree, which is all keys without one, `range` alone decides.
ROPEWALK_INLINE bool Sees(const AttentionParams& p, const Sequence& sequence, Span tree, int row,
                          KeyRange range, int key) {
  const int node = key - (sequence.keys.size - tree.size);
  if (node < 0) return range.Holds(key);
  return node < tree.size &&
         TreeRowOf(p, sequence, tree, row).Sees(NodeAt(p.mask, tree.begin + node));
}

}  // namespace ropewalk
