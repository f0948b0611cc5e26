// From a sequence's packed rows and keys to addresses.
#pragma once

#include "ropewalk/cuda/attention/scheduler/key_tiles.cuh"
#include "ropewalk/cuda/primitives/elements.cuh"

namespace ropewalk::cuda {

struct PackedRow {
  int token;  // in the whole batch
  int head;
};

__device__ __forceinline__ PackedRow Unpack(const AttentionJob& job, const Sequence& sequence,
                                            int kv_head, int row) {
  return {sequence.queries.begin + job.group.Quotient(row),
          kv_head * job.group.value + job.group.Remainder(row)};
}

// Where a row lies for TMA, at `feature`: see DescribeRows.
__device__ __forceinline__ int4 BoxAt(const AttentionParams& p, const Sequence& sequence,
                                      PackedRow row, int feature) {
  const int outer = p.padding.tokens > 0 ? sequence.index : 0;
  return {feature, row.head, row.token - outer * p.padding.tokens, outer};
}

// For 16-bit elements. Null past the sequence's rows.
__device__ __forceinline__ const char* QuerySource(const AttentionJob& job,
                                                   const Sequence& sequence, int kv_head, int row) {
  if (row >= PackedRows(job, sequence)) return nullptr;
  const PackedRow at = Unpack(job, sequence, kv_head, row);
  const AttentionParams& p = job.params;
  return static_cast<const char*>(p.q.data) + 2 * p.QueryOffset(sequence.index, at.token, at.head);
}

__device__ __forceinline__ const char* SlotSource(const Pages<const void>& pages, Slot slot,
                                                  int kv_head, int element_bytes) {
  return static_cast<const char*>(pages.data) +
         element_bytes * pages.Offset(slot.page, kv_head, slot.index);
}

// The keys that need no mask for any lane's row.
__device__ __forceinline__ KeyRange SeenByAllLanes(const Sequence& sequence, Span tree,
                                                   KeyRange own) {
  const int before_tree = sequence.keys.size - tree.size;
  return {__reduce_max_sync(kAllLanes, own.begin),
          __reduce_min_sync(kAllLanes, min(own.end, before_tree))};
}

}  // namespace ropewalk::cuda
