// Page addressing: where the keys of each sequence lie. Every index read here is clamped, so
// bad contents give wrong numbers but never an address outside the tensors.
#pragma once

#include <cstdint>

#include "ropewalk/core/limits.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

struct Span {
  int32_t begin = 0;
  int32_t size = 0;
};

ROPEWALK_INLINE Span SpanBetween(int32_t begin, int32_t end, int32_t total) {
  begin = Clamp(begin, 0, total);
  return {begin, Clamp(end, begin, total) - begin};
}

// The span of `sequence` in an indptr array over `total` items.
ROPEWALK_INLINE Span SpanOf(const Indices& indptr, int sequence, int32_t total) {
  return SpanBetween(indptr.Low(sequence), indptr.Low(sequence + 1), total);
}

struct PageTable {
  // False for ragged keys: one page of `page_size` tokens, which `indptr` cuts into sequences.
  bool paged = false;
  int32_t num_pages = 0;
  int32_t page_size = 0;
  Indices indptr;  // [sequences + 1], into `page_ids`
  Indices page_ids;
  // [sequences]. With a block table it counts the used slots of all pages, and absent means all.
  Indices last_page_len;
  // Optional, [sequences] each: a sequence keeps its first `sink_tokens` slots, then goes on from
  // slot `window_start` of its page list.
  Indices window_start;
  Indices sink_tokens;
  // Without `indptr`, `page_ids` is a block table: one row of this many for each sequence.
  int32_t row_pages = 0;
  int32_t row_stride = 0;

  // Whether each sequence's keys lie in a single page, as in a ragged or a padded batch.
  ROPEWALK_INLINE bool IsOnePageEach() const { return !paged || row_pages == 1; }
  bool operator==(const PageTable&) const = default;
};

// The keys of one sequence.
struct KeyList {
  int32_t begin = 0;  // first element of `page_ids`, or first ragged token
  int32_t size = 0;
  int32_t sink_tokens = 0;
  int32_t gap = 0;  // slots skipped after the sink tokens

  // Where key `key` lies in the sequence's page list, counted in slots.
  ROPEWALK_INLINE int32_t ListSlot(int32_t key) const {
    return key < sink_tokens ? key : key + gap;
  }
};

ROPEWALK_INLINE KeyList KeysOf(const PageTable& table, int sequence) {
  // The loads come before any use, so that on a GPU they travel together.
  const int32_t begin = table.indptr ? table.indptr.Low(sequence) : sequence * table.row_stride;
  const int32_t end = table.indptr ? table.indptr.Low(sequence + 1) : begin + table.row_pages;
  const int32_t last = table.last_page_len ? table.last_page_len.Low(sequence) : kMaxCount;
  const int32_t window_start = table.window_start ? table.window_start.Low(sequence) : 0;
  const int32_t sink_tokens = table.sink_tokens ? table.sink_tokens.Low(sequence) : 0;
  const Span listed = SpanBetween(begin, end, table.paged ? table.page_ids.size : table.page_size);
  int64_t used = listed.size;
  if (table.paged) {
    used = table.num_pages == 0 ? 0 : used * table.page_size;
    used = table.indptr ? used - table.page_size + Clamp(last, 0, table.page_size)
                        : Min<int64_t>(used, last);
  }
  const auto slots = static_cast<int32_t>(Clamp<int64_t>(used, 0, kMaxSequenceLength));
  const int32_t start = Clamp(window_start, 0, slots);
  const int32_t sinks = Clamp(sink_tokens, 0, start);
  return {listed.begin, slots - start + sinks, sinks, start - sinks};
}

struct Slot {
  int32_t page = 0;
  int32_t index = 0;
};

// Like Locate, but `page` is still an index into `page_ids`. `page_size` is the table's, in any
// form that divides.
template <class Size>
ROPEWALK_INLINE Slot ListedSlot(const PageTable& table, const KeyList& keys, int32_t key,
                                Size page_size) {
  if (!table.paged) return {0, keys.begin + key};
  const auto slot = static_cast<uint32_t>(keys.ListSlot(key));
  const auto page = static_cast<int32_t>(slot / page_size);
  return {keys.begin + page,
          static_cast<int32_t>(slot - static_cast<uint32_t>(page) * table.page_size)};
}

ROPEWALK_INLINE Slot ListedSlot(const PageTable& table, const KeyList& keys, int32_t key) {
  return ListedSlot(table, keys, key, static_cast<uint32_t>(table.page_size));
}

ROPEWALK_INLINE int32_t PageOfId(const PageTable& table, int32_t id) {
  return Clamp(id, 0, table.num_pages - 1);
}

ROPEWALK_INLINE int32_t PageAt(const PageTable& table, int32_t listed) {
  return PageOfId(table, table.page_ids.Low(listed));
}

// Needs 0 <= key < keys.size.
ROPEWALK_INLINE Slot Locate(const PageTable& table, const KeyList& keys, int32_t key) {
  Slot slot = ListedSlot(table, keys, key);
  if (table.paged) slot.page = PageAt(table, slot.page);
  return slot;
}

}  // namespace ropewalk
