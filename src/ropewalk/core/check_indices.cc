#include "ropewalk/core/check_indices.h"

#include <stdexcept>
#include <string>

#include "ropewalk/core/limits.h"
#include "ropewalk/core/mask.h"

namespace ropewalk {
namespace {

using std::to_string;

// An index array under the name that users know it by.
struct Array {
  const char* name;
  const Indices& values;
  int row = -1;  // of a matrix

  std::string Element(int64_t i) const {
    return name + ("[" + (row < 0 ? "" : to_string(row) + ", ") + to_string(i) + "]");
  }

  [[noreturn]] void Refuse(int64_t i, const std::string& expected) const {
    throw std::invalid_argument(Element(i) + " is " + to_string(values[i]) + ", expected " +
                                expected);
  }
};

std::string Range(int64_t low, int64_t high, const char* meaning) {
  const std::string range = high < low
                                ? "a value in a range that is empty"
                                : "a value from " + to_string(low) + " to " + to_string(high);
  return range + " (" + meaning + ")";
}

void CheckElement(const Array& array, int64_t i, int64_t low, int64_t high, const char* meaning) {
  const int64_t value = array.values[i];
  if (value < low || value > high) array.Refuse(i, Range(low, high, meaning));
}

void CheckScalar(const char* name, int64_t value, int64_t high, const char* meaning) {
  if (value >= 0 && value <= high) return;
  throw std::invalid_argument(name + (" is " + to_string(value)) + ", expected " +
                              Range(0, high, meaning));
}

void CheckIndptr(const Array& indptr, int sequences, int64_t total, const char* meaning) {
  if (sequences <= 0) return;
  for (int i = 0; i <= sequences; ++i) {
    if (i > 0 && indptr.values[i] < indptr.values[i - 1]) {
      indptr.Refuse(i, "at least " + indptr.Element(i - 1) + " = " +
                           to_string(indptr.values[i - 1]) + " (an indptr must not fall)");
    }
    CheckElement(indptr, i, 0, total, meaning);
  }
}

void CheckLength(const Array& indptr, int sequence, int64_t length) {
  if (length <= kMaxSequenceLength) return;
  indptr.Refuse(sequence + 1, "a sequence within the limit of " + to_string(kMaxSequenceLength) +
                                  " tokens, not one of " + to_string(length));
}

void CheckRaggedKeys(const PageTable& table, int sequences) {
  const Array indptr{"kv_indptr", table.indptr};
  CheckIndptr(indptr, sequences, table.page_size, "the number of keys");
  for (int sequence = 0; sequence < sequences; ++sequence) {
    CheckLength(indptr, sequence, table.indptr[sequence + 1] - table.indptr[sequence]);
  }
}

// Returns the slots that the sequence uses.
int64_t CheckPageList(const PageTable& table, int sequence) {
  const Span pages = SpanOf(table.indptr, sequence, table.page_ids.size);
  CheckElement({"last_page_len", table.last_page_len}, sequence, pages.size > 0 ? 1 : 0,
               table.page_size,
               "a full page counts the page size; an empty sequence lists no page");
  if (pages.size == 0) return 0;
  const int64_t slots = int64_t{pages.size - 1} * table.page_size + table.last_page_len[sequence];
  CheckLength({"page_indptr", table.indptr}, sequence, slots);
  return slots;
}

int64_t CheckBlockTableRow(const PageTable& table, int sequence) {
  const int64_t room = int64_t{table.row_pages} * table.page_size;
  if (!table.last_page_len) return room;
  CheckElement({"kv_lens", table.last_page_len}, sequence, 0,
               Min<int64_t>(room, kMaxSequenceLength), "the slots that a sequence has room for");
  return table.last_page_len[sequence];
}

// The page ids are left to CheckPages.
void CheckLengths(const PageTable& table, int sequences) {
  if (!table.paged) return CheckRaggedKeys(table, sequences);
  if (table.indptr) {
    CheckIndptr({"page_indptr", table.indptr}, sequences, table.page_ids.size,
                "the length of page_indices");
  }
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int64_t slots =
        table.indptr ? CheckPageList(table, sequence) : CheckBlockTableRow(table, sequence);
    if (slots > 0 && table.num_pages == 0) {
      throw std::invalid_argument("pages is empty, expected room for the " + to_string(slots) +
                                  " keys of sequence " + to_string(sequence));
    }
    if (slots == 0 || !table.window_start) continue;
    CheckElement({table.indptr ? "window_start" : "kv_starts", table.window_start}, sequence, 0,
                 slots, "the slots that the sequence uses");
    if (!table.sink_tokens) continue;
    CheckElement({"sink_tokens", table.sink_tokens}, sequence, 0, table.window_start[sequence],
                 "the slots before the window");
  }
}

// Only the pages of `used` count: an engine may have freed those that a window has left behind.
void CheckPages(const PageTable& table, int sequence, const KeyList& keys, KeyRange used) {
  if (!table.paged || used.begin == used.end) return;
  const int32_t last = ListedSlot(table, keys, used.end - 1).page;
  for (int32_t i = ListedSlot(table, keys, used.begin).page; i <= last; ++i) {
    const int64_t page = table.page_ids[i];
    if (page >= 0 && page < table.num_pages) continue;
    const std::string element =
        table.indptr ? "page_indices[" + to_string(i)
                     : "block_table[" + to_string(sequence) + ", " + to_string(i - keys.begin);
    throw std::invalid_argument(element + "] is " + to_string(page) + ", expected " +
                                Range(0, table.num_pages - 1, "the pages of the cache"));
  }
}

void CheckSpans(const Mask& mask, int sequence) {
  for (int span = 0; span < mask.num_spans; ++span) {
    const int32_t i = sequence * mask.spans_stride + 2 * span;
    const int64_t begin = mask.spans[i], end = mask.spans[i + 1];
    const bool fits = begin == mask.spans.Low(i) && end == mask.spans.Low(i + 1);
    if (begin == end || (fits && begin >= 0 && begin < end)) continue;
    throw std::invalid_argument("spans[" + to_string(sequence) + ", " + to_string(span) + "] is (" +
                                to_string(begin) + ", " + to_string(end) +
                                "), expected 0 <= begin < end < 2^31, or begin = end for padding");
  }
}

void CheckBiasCovers(const Sequence& sequence, int32_t size, int32_t needed, const char* what) {
  if (size == 1 || size >= needed) return;
  throw std::invalid_argument("bias has " + to_string(size) + " " + what +
                              ", expected 1 or at least the " + to_string(needed) +
                              " of sequence " + to_string(sequence.index));
}

void CheckTrees(const AttentionParams& p) {
  const Mask& mask = p.mask;
  const Array indptr{"tree_indptr", mask.tree_indptr};
  CheckIndptr(indptr, p.num_sequences, mask.tree_enter.size, "the number of tree nodes");
  for (int index = 0; index < p.num_sequences; ++index) {
    const Sequence sequence = SequenceOf(p, index);
    const Span nodes = SpanOf(mask.tree_indptr, index, mask.tree_enter.size);
    if (nodes.size == 0 || sequence.queries.size == 0) continue;
    if (TreeOf(p, sequence).size == 0) {
      indptr.Refuse(index + 1,
                    "a tree with a node for each of its " + to_string(sequence.queries.size) +
                        " queries and no more than its " + to_string(sequence.keys.size) +
                        " keys, not one of " + to_string(nodes.size) + " nodes");
    }
    for (int i = nodes.begin; i < nodes.begin + nodes.size; ++i) {
      if (mask.tree_leave[i] > mask.tree_enter[i]) continue;
      Array{"tree_leave", mask.tree_leave}.Refuse(
          i, "more than the node's enter number " + to_string(mask.tree_enter[i]));
    }
  }
}

Span TokensOf(const RopeParams& p, int request) {
  return p.request_indptr ? SpanOf(p.request_indptr, request, p.num_tokens) : Span{request, 1};
}

void CheckTablePositions(const RopeParams& p, int requests) {
  for (int request = 0; request < requests; ++request) {
    const int tokens = TokensOf(p, request).size;
    if (tokens == 0) continue;
    for (int axis = 0; axis < p.sections.axes; ++axis) {
      const char* name = p.request_indptr ? "offsets" : "positions";
      CheckElement({name, p.Axis(axis), p.sections.axes > 1 ? axis : -1}, request, 0,
                   p.angles.num_rows - tokens, "positions that the cos/sin table has rows for");
    }
  }
}

void CheckCacheWrite(const RopeParams& p, int requests) {
  const PageTable& table = p.cache.table;
  if (p.cache.slots) {
    for (int token = 0; token < p.num_tokens; ++token) {
      CheckElement({"cache_loc", p.cache.slots}, token, -1,
                   int64_t{table.num_pages} * table.page_size - 1,
                   "the slots of the cache, or -1 for padding");
    }
    return;
  }
  CheckLengths(table, requests);
  for (int request = 0; request < requests; ++request) {
    const int tokens = TokensOf(p, request).size;
    const KeyList keys = KeysOf(table, request);
    if (tokens > keys.size) {
      const char* source = table.indptr ? "page_indptr and last_page_len give" : "kv_lens gives";
      throw std::invalid_argument(source + (" sequence " + to_string(request)) + " a length of " +
                                  to_string(keys.size) + ", expected at least its " +
                                  to_string(tokens) + " new tokens");
    }
    CheckPages(table, request, keys, {keys.size - tokens, keys.size});
  }
}

void CheckSlot(const Array& slots, int64_t i, const SlotPool& pool) {
  CheckElement(slots, i, 0, int64_t{pool.num_pages} * pool.page_size - 1, "the slots of the cache");
}

}  // namespace

void CheckIndices(const AttentionParams& p) {
  if (p.q_indptr) {
    CheckIndptr({"q_indptr", p.q_indptr}, p.num_sequences, p.num_tokens, "the number of queries");
  }
  CheckLengths(p.table, p.num_sequences);
  if (p.mask.tree_indptr) CheckTrees(p);
  for (int index = 0; index < p.num_sequences; ++index) {
    if (p.q_lens) {
      CheckElement({"q_lens", p.q_lens}, index, 0, SpanOf(p.q_indptr, index, p.num_tokens).size,
                   "the queries that a sequence has room for");
    }
    const Sequence sequence = SequenceOf(p, index);
    if (sequence.queries.size == 0) continue;
    CheckSpans(p.mask, index);
    CheckPages(p.table, index, sequence.keys, RowsRange(p, sequence, 0, sequence.queries.size - 1));
    CheckBiasCovers(sequence, p.bias.num_rows, sequence.queries.size, "rows");
    CheckBiasCovers(sequence, p.bias.num_slots, sequence.keys.gap + sequence.keys.size, "keys");
  }
}

void CheckIndices(const RopeParams& p) {
  const int requests = p.request_indptr ? p.request_indptr.size - 1 : p.num_tokens;
  if (p.request_indptr) {
    CheckIndptr({"indptr", p.request_indptr}, requests, p.num_tokens, "the number of tokens");
  }
  if (p.rotation.dim > 0 && p.angles.data) CheckTablePositions(p, requests);
  if (p.cache.k) CheckCacheWrite(p, requests);
}

void CheckIndices(const CopyPageParams& p) {
  CheckScalar("source_page", p.source_page, p.pool.num_pages - 1, "the pages of the cache");
  CheckScalar("target_page", p.target_page, p.pool.num_pages - 1, "the pages of the cache");
  CheckScalar("count", p.count, p.pool.page_size, "the page size");
}

void CheckIndices(const MoveSlotsParams& p) {
  const int sequences = p.indptr.size - 1;
  if (sequences <= 0) return;
  CheckIndptr({"indptr", p.indptr}, sequences, p.sources.size, "the number of moves");
  for (int64_t i = p.indptr[0]; i < p.indptr[sequences]; ++i) {
    CheckSlot({"sources", p.sources}, i, p.pool);
    CheckSlot({"targets", p.targets}, i, p.pool);
  }
}

void CheckIndices(const GatherSlotsParams& p) {
  for (int i = 0; i < p.slots.size; ++i) CheckSlot({"slots", p.slots}, i, p.pool);
}

}  // namespace ropewalk
