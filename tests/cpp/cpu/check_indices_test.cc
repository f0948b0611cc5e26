// What CheckIndices refuses, and what it lets through.
#include <utility>

#include "cpu/attention_problem.h"

using namespace ropewalk;
using namespace ropewalk::cpu::testing;

namespace {

// Checks the message for one bad element, then puts the good value back.
template <class Params, class T>
void CheckRefused(const Params& p, T& element, int64_t value, const char* message) {
  CheckIndices(p);
  const T good = std::exchange(element, value);
  CHECK_THROWS(CheckIndices(p), message);
  element = good;
}

}  // namespace

TEST(PageTables) {
  Problem t({}, {{2, 20}, {1, 0}, {3, 16, 0, 2, 5}});
  CheckRefused(t.p, t.q_indptr[0], -1, "q_indptr[0] is -1, expected a value from 0 to 6");
  CheckRefused(t.p, t.q_indptr[2], 1, "q_indptr[2] is 1, expected at least q_indptr[1] = 2");
  CheckRefused(t.p, t.q_indptr[3], 7, "q_indptr[3] is 7");
  CheckRefused(t.p, t.kv_indptr[3], (int64_t{1} << 32) + 4, "page_indptr[3] is 4294967300");
  CheckRefused(t.p, t.page_ids[3], 4, "page_indices[3] is 4, expected a value from 0 to 3");
  CheckRefused(t.p, t.page_ids[0], -1, "page_indices[0] is -1");
  CheckRefused(t.p, t.last[0], 17, "last_page_len[0] is 17, expected a value from 1 to 16");
  CheckRefused(t.p, t.last[0], 0, "last_page_len[0] is 0");
  CheckRefused(t.p, t.starts[2], 22, "window_start[2] is 22");
  CheckRefused(t.p, t.sinks[2], 8, "sink_tokens[2] is 8");
  t.p.num_sequences = 2;
  t.page_ids[3] = -7;
  CheckIndices(t.p);
}

TEST(SequencesAboveTheLimit) {
  Problem ragged({.page_size = 0}, {{1, 4}});
  CheckRefused(ragged.p, ragged.kv_indptr[1], 5, "kv_indptr[1] is 5");
  ragged.p.table.page_size = kMaxCount;
  CheckRefused(ragged.p, ragged.kv_indptr[1], kMaxSequenceLength + 1, "limit of 67108864 tokens");
  Problem paged({.page_size = 1}, {{1, 5}});
  paged.p.table.page_size = kMaxPageSize;
  CHECK_THROWS(CheckIndices(paged.p), "not one of 67108865");
}

TEST(Trees) {
  Problem t({}, {{.queries = 2, .keys = 3, .parents = {-1, 0, 0}},
                 {.queries = 1, .keys = 9, .parents = {-1, 0}}});
  CheckRefused(t.p, t.tree_indptr[2], 6, "tree_indptr[2] is 6");
  CheckRefused(t.p, t.tree_indptr[1], 1, "not one of 1 nodes");
  CheckRefused(t.p, t.tree_indptr[1], 4, "not one of 4 nodes");
  CheckRefused(t.p, t.leave[1], 1, "tree_leave[1] is 1");
  int arrays = 0;
  ForEachIndices(t.p, [&](Indices&) { ++arrays; });
  CHECK_EQ(arrays, 12);
}

TEST(PositionsAndSlots) {
  float memory = 0;
  std::vector<int64_t> positions = {0, 9}, slots = {-1, 7};
  RopeParams p{.num_tokens = 2, .positions = View(positions), .rotation = {2}};
  p.angles = {&memory, DType::kFloat32, 10};
  p.cache = {.k = {&memory}, .table = {true, 2, 4}, .slots = View(slots)};
  CheckRefused(p, positions[1], 10, "positions[1] is 10, expected a value from 0 to 9");
  CheckRefused(p, positions[0], -1, "positions[0] is -1");
  CheckRefused(p, slots[0], -2, "cache_loc[0] is -2, expected a value from -1 to 7");
  CheckRefused(p, slots[1], 8, "cache_loc[1] is 8");

  std::vector<int32_t> indptr = {0, 2}, page_indptr = {0, 1}, ids = {1}, last = {2};
  p.request_indptr = View(indptr);
  p.cache.slots = {};
  p.cache.table = {true, 2, 4, View(page_indptr), View(ids), View(last)};
  CheckRefused(p, positions[0], 9, "offsets[0] is 9, expected a value from 0 to 8");
  CheckRefused(p, indptr[1], 3, "indptr[1] is 3");
  CheckRefused(p, ids[0], 2, "page_indices[0] is 2");
  CheckRefused(p, last[0], 1, "a length of 1, expected at least its 2 new tokens");
}

TEST(SlotCopies) {
  const SlotPool pool{DType::kFloat32, 2, 1, 4, 8};
  CopyPageParams copy{pool, 0, 1, 4};
  CheckRefused(copy, copy.source_page, -1, "source_page is -1");
  CheckRefused(copy, copy.target_page, 2, "target_page is 2");
  CheckRefused(copy, copy.count, 5, "count is 5");
  std::vector<int32_t> indptr = {0, 1}, sources = {7}, targets = {0};
  const MoveSlotsParams move{pool, View(indptr), View(sources), View(targets)};
  CheckRefused(move, indptr[1], 2, "indptr[1] is 2");
  CheckRefused(move, sources[0], 8, "sources[0] is 8");
  CheckRefused(move, targets[0], -1, "targets[0] is -1");
  CheckRefused(GatherSlotsParams{pool, View(sources)}, sources[0], 8, "slots[0] is 8");
}
