// From an entry's packed rows and keys to addresses.
#pragma once

#include "ropewalk/cuda/common/attention_job.h"
#include "ropewalk/cuda/common/elements.cuh"

namespace ropewalk::cuda {

struct PackedRow {
  int token;  // in the whole batch
  int head;
};

__device__ __forceinline__ PackedRow Unpack(const AttentionJob& job, const Entry& entry,
                                            int kv_head, int row) {
  return {entry.queries.begin + job.group.Quotient(row),
          kv_head * job.group.value + job.group.Remainder(row)};
}

__device__ __forceinline__ int PackedRows(const AttentionJob& job, const Entry& entry) {
  return entry.queries.size * job.group.value;
}

// For 16-bit elements.
__device__ __forceinline__ const char* RowSource(const Rows<const void>& rows, int token,
                                                 int head) {
  return static_cast<const char*>(rows.data) + 2 * rows.Offset(token, head);
}

// Null past the entry's rows.
__device__ __forceinline__ const char* QuerySource(const AttentionJob& job, const Entry& entry,
                                                   int kv_head, int row) {
  if (row >= PackedRows(job, entry)) return nullptr;
  const PackedRow at = Unpack(job, entry, kv_head, row);
  return RowSource(job.params.q, at.token, at.head);
}

__device__ __forceinline__ const char* SlotSource(const Pages<const void>& pages, Slot slot,
                                                  int kv_head, int element_bytes) {
  return static_cast<const char*>(pages.data) +
         element_bytes * pages.Offset(slot.page, kv_head, slot.index);
}

__device__ __forceinline__ Entry FromLane(const Entry& entry, int lane) {
  const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
  return {get(entry.index),
          {get(entry.queries.begin), get(entry.queries.size)},
          {get(entry.keys.begin), get(entry.keys.size), get(entry.keys.sink_tokens),
           get(entry.keys.gap)}};
}

// The keys that need no mask for any lane's row.
__device__ __forceinline__ KeyRange SeenByAllLanes(const AttentionParams& p, const Entry& entry,
                                                   KeyRange own) {
  const int before_tree = entry.keys.size - TreeOf(p, entry).size;
  return {__reduce_max_sync(kAllLanes, own.begin),
          __reduce_min_sync(kAllLanes, min(own.end, before_tree))};
}

}  // namespace ropewalk::cuda
