#include "ropewalk/cache/step_indices.h"

#include <algorithm>
#include <bit>

#include "ropewalk/ops/refuse.h"

namespace ropewalk::cache {
namespace {

// Forks list their shared pages again, so the bound is a product, which is cut here.
constexpr int64_t kMostListedPages = 1 << 25;
constexpr int kNodeFields = 3;  // enter, leave and depth

// Cascade attention costs two more launches, which only this much sharing repays.
constexpr int kLeastSharers = 4;
constexpr int64_t kLeastSavedKeys = 16384;
// With more rows, a sequence is no longer bound by reading its keys.
constexpr int kMostSharerTokens = 32;

// Step after step then launches the same kernels, which can replay from a CUDA graph.
int32_t RoundUpPages(int32_t pages) {
  const int32_t step = Max(std::bit_ceil<uint32_t>(pages) / 8, 16u);
  return CeilDiv(pages, step) * step;
}

}  // namespace

StepIndices::StepIndices(const PageTable& table)
    : table_(table), config_(table.config()), groups_(config_.reaches.size()) {
  const int64_t tokens = config_.prefill_chunk_size, size = config_.page_size;
  const int64_t batch = Min<int64_t>(config_.max_batch_size, tokens);
  const int64_t groups = std::ssize(groups_), pool = table.PoolSize(0);
  int64_t pages = 0;
  for (int group = 0; group < groups; ++group) {
    const int64_t keys = config_.reaches[group].Keys();
    const int64_t seen = batch * ((keys + kMaxTreeNodes) / size + 3) + tokens / size;
    pages += 2 * (keys ? Min(seen, batch * pool) : batch * pool);
    if (keys == 0) full_group_ = group;
  }
  const int64_t per_token = 1 + 2 * groups + config_.rope_axes,
                per_sequence = 3 + 5 * (2 * groups + 1);
  capacity_ = per_token * tokens + per_sequence * (tokens + 1) +
              Min(pages, Max(kMostListedPages, 2 * groups * (pool + batch))) +
              kNodeFields * (Min(batch * kMaxTreeNodes, pool * size) + 1);
  capacity_ = Min<int64_t>(capacity_, kMaxCount);
}

void StepIndices::RequireRoom(int64_t count) const {
  if (std::ssize(data_) + count <= capacity_) return;
  ops::Refuse("the step lists more than ", capacity_, " pages. Split it, or use larger pages");
}

int32_t StepIndices::Reserve(int32_t count) {
  RequireRoom(count);
  data_.resize(data_.size() + count);
  return static_cast<int32_t>(data_.size()) - count;
}

StepIndices::Lists StepIndices::ReserveLists() {
  const int32_t count = sequences_, of_windows = config_.support_sliding_window ? count : 0;
  return {Reserve(count + 1), Reserve(count), Reserve(count), Reserve(of_windows),
          Reserve(of_windows)};
}

void StepIndices::Build(bool decode_lacks_past, PageTable::Numbers rope_positions) {
  const auto batch = table_.step();
  sequences_ = static_cast<int32_t>(batch.size());
  tokens_ = most_tokens_ = 0;
  least_tokens_ = kMaxCount;
  has_trees_ = !batch[0]->tree.empty();
  grows_trees_ = false;
  for (const Sequence* s : batch) {
    tokens_ += s->new_tokens;
    least_tokens_ = Min(least_tokens_, s->new_tokens);
    most_tokens_ = Max(most_tokens_, s->new_tokens);
    grows_trees_ |= std::ssize(s->tree) > s->new_tokens;
  }
  has_past_ = !grows_trees_ && !(decode_lacks_past && tokens_ == sequences_);
  const int pools = std::ssize(batch[0]->pages);
  data_.clear();
  Reserve(tokens_);
  slots_ = Reserve(pools * tokens_);
  rope_ = config_.rope_axes ? Reserve(config_.rope_axes * tokens_)
                            : 0;  // without axes, these are the positions above
  q_indptr_ = Reserve(sequences_ + 1);
  tree_indptr_ = Reserve(sequences_ + 1);
  shared_q_indptr_ = Reserve(sequences_ + 1);
  shared_ = ReserveLists();
  for (size_t group = 0; group < groups_.size(); ++group) {
    groups_[group] = {Reserve(config_.reaches[group].chunk ? tokens_ : 0), ReserveLists(),
                      ReserveLists()};
  }
  lists_ = static_cast<int32_t>(data_.size());

  FindSharedPrefixes();
  for (const bool past : {false, true}) {
    for (int group = 0; group < std::ssize(groups_) && (has_past_ || !past); ++group) {
      for (int i = 0; i < sequences_; ++i) {
        const Sequence& s = *batch[i];
        const int32_t first = group == full_group_ ? prefixes_[i].first * config_.page_size
                                                   : config_.reaches[group].FirstVisible(s.Base());
        List(past ? groups_[group].past : groups_[group].all, i, s, config_.PoolOf(group), first,
             past ? s.length - s.new_tokens : s.length);
      }
    }
  }
  for (size_t group = 0; group < groups_.size() && !has_past_ && !grows_trees_; ++group) {
    ListPastOfDecode(groups_[group]);
  }
  if (full_group_ >= 0) ListSharedPrefixes();  // a graph may make the pass even if none is shared

  if (has_trees_) Reserve(kNodeFields - 1 - (Listed() + kNodeFields - 1) % kNodeFields);
  for (int32_t i = 0, row = 0; i < sequences_; data_[q_indptr_ + ++i] = row) {
    const Sequence& s = *batch[i];
    const int32_t first_row = row;
    for (int32_t token = s.length - s.new_tokens; token < s.length; ++token, ++row) {
      data_[row] = token;
      for (int pool = 0; pool < pools; ++pool) {
        data_[slots_ + pool * tokens_ + row] = table_.Locate(s, pool, token);
      }
    }
    if (has_trees_) AddTree(i, s, first_row);
    if (config_.rope_axes) AddRopePositions(*batch[i], first_row, rope_positions);
  }
  for (size_t group = 0; group < groups_.size(); ++group) {
    const Reach reach = config_.reaches[group];
    for (int32_t row = 0; reach.chunk && row < tokens_; ++row) {
      data_[groups_[group].row_windows + row] = data_[row] + 1 - reach.FirstVisible(data_[row]);
    }
  }
}

// Lists the pages of tokens `first` to `end`. Where the list begins depends on the sequence alone,
// and so do its bits.
void StepIndices::List(Lists& lists, int index, const Sequence& s, int pool, int32_t first,
                       int32_t end) {
  data_[lists.indptr + index] = Listed();
  if (first < end) {
    const int32_t size = config_.page_size, page = s.SlotOf(first) / size, slots = s.SlotsOf(end);
    const auto ids = std::span(s.pages[pool].ids)
                         .subspan(page - s.pages[pool].freed, CeilDiv(slots, size) - page);
    RequireRoom(std::ssize(ids));
    data_.insert(data_.end(), ids.begin(), ids.end());
    data_[lists.last_page_len + index] = (slots - 1) % size + 1;
    data_[lists.first_position + index] = page * size;
    if (s.gap > 0 && first >= s.sinks) {
      data_[lists.first_position + index] = first;
      data_[lists.window_start + index] = s.SlotOf(first) % size;
    } else if (s.gap > 0 && end > s.sinks) {
      data_[lists.sink_tokens + index] = s.sinks - page * size;
      data_[lists.window_start + index] = s.sinks - page * size + s.gap;
    }
  }
  data_[lists.indptr + index + 1] = lists.end = Listed();
}

// The same pages less one token, which costs no second list. The last page may then be empty.
void StepIndices::ListPastOfDecode(Group& group) {
  const int32_t lengths = group.past.last_page_len;
  group.past = group.all;
  group.past.last_page_len = lengths;
  for (int i = 0; i < sequences_; ++i) data_[lengths + i] = data_[group.all.last_page_len + i] - 1;
}

// Numbers the nodes depth first, and gives the new ones their positions.
void StepIndices::AddTree(int index, const Sequence& s, int32_t row) {
  const auto nodes = static_cast<int32_t>(s.tree.size());
  data_[tree_indptr_ + index] = Listed() / kNodeFields;
  const int32_t offset = Reserve(nodes * kNodeFields);
  data_[tree_indptr_ + index + 1] = Listed() / kNodeFields;
  // Both are indexed by node + 1, since roots have the parent -1.
  int32_t descendants[kMaxTreeNodes + 1] = {}, next[kMaxTreeNodes + 1] = {};
  for (int node = nodes - 1; node >= 0; --node) {
    descendants[s.tree[node] + 1] += descendants[node + 1] + 1;
  }
  for (int node = 0; node < nodes; ++node) {
    const int32_t parent = s.tree[node];
    int32_t* fields = &data_[offset + node * kNodeFields];
    fields[0] = next[parent + 1];
    fields[1] = next[parent + 1] += descendants[node + 1] + 1;
    fields[2] = parent < 0 ? 0 : data_[offset + parent * kNodeFields + 2] + 1;
    next[node + 1] = fields[0] + 1;
    if (node >= nodes - s.new_tokens) data_[row++] = s.Base() + fields[2];
  }
}

void StepIndices::AddRopePositions(Sequence& s, int32_t row, PageTable::Numbers given) {
  for (const int32_t end = row + s.new_tokens; row < end; ++row) {
    const int32_t index = data_[row], implied = index + s.RopeOffset();
    int32_t next = implied;
    for (int32_t axis = 0, at = row; axis < config_.rope_axes; ++axis, at += tokens_) {
      data_[rope_ + at] = given.empty() ? implied : static_cast<int32_t>(given[at]);
      next = Max(next, data_[rope_ + at] + 1);
    }
    if (next != implied + 1) s.shifts.push_back({index + 1, next - (index + 1)});
  }
}

// Cuts the batch into runs of neighbours with a common prefix, greedily by the keys saved.
void StepIndices::FindSharedPrefixes() {
  const auto batch = table_.step();
  prefixes_.assign(sequences_, {0, false});
  shares_ = false;
  if (full_group_ < 0 || sequences_ < kLeastSharers) return;
  if (never_sharing_.contains({sequences_, tokens_})) return;
  const auto settled_pages = [&](const Sequence& s) {
    const int32_t tokens = s.new_tokens > kMostSharerTokens ? 0 : s.Base();
    return std::span(s.pages[config_.PoolOf(full_group_)].ids)
        .first((s.gap > 0 ? Min(tokens, s.sinks) : tokens) / config_.page_size);
  };
  std::vector<int64_t> with_previous(sequences_ + 1);
  for (int i = 1; i < sequences_; ++i) {
    const auto a = settled_pages(*batch[i - 1]), b = settled_pages(*batch[i]);
    with_previous[i] = std::ranges::mismatch(a, b).in1 - a.begin();
  }
  for (int begin = 0, end; begin < sequences_; begin = end) {
    int64_t pages = 0;
    for (end = begin + 1; end < sequences_; ++end) {
      const int64_t count = end - begin;
      const int64_t common = count == 1 ? with_previous[end] : Min(pages, with_previous[end]);
      const bool fits_next_better = with_previous[end + 1] > 2 * common;
      if (fits_next_better || common * count <= pages * (count - 1)) break;
      pages = common;
    }
    const int count = end - begin;
    if (count < kLeastSharers || (count - 1) * pages * config_.page_size < kLeastSavedKeys)
      continue;
    for (int i = begin; i < end; ++i) prefixes_[i] = {static_cast<int32_t>(pages), i == begin};
    shares_ = true;
  }
}

// One list for each run, and an empty one for the rows between, which the merge leaves alone.
void StepIndices::ListSharedPrefixes() {
  const auto batch = table_.step();
  shared_runs_ = 0;
  for (int32_t i = 0, row = 0; i < sequences_; ++i) {
    const auto [pages, begins_run] = prefixes_[i];
    if (i == 0 || begins_run || pages != prefixes_[i - 1].first) {
      List(shared_, shared_runs_++, *batch[i], config_.PoolOf(full_group_), 0,
           pages * config_.page_size);
    }
    data_[shared_q_indptr_ + shared_runs_] = row += batch[i]->new_tokens;
  }
  for (int i = shared_runs_ + 1; i <= sequences_; ++i) {
    data_[shared_q_indptr_ + i] = tokens_;
    data_[shared_.indptr + i] = shared_.end;
  }
}

void StepIndices::Describe(int group, Keys keys, bool capturing, AttentionParams& p) const {
  const int32_t count = keys != Keys::kShared ? sequences_
                        : capturing           ? 2 * (sequences_ / kLeastSharers) + 1
                                              : shared_runs_;
  const int32_t room = static_cast<int32_t>(capacity_) - lists_;
  p.num_sequences = count;
  p.num_tokens = tokens_;
  // A graph also serves other steps of the same counts, and a shared prefix has several sequences'
  // rows.
  const bool exact = !capturing || sequences_ == 1, shared = keys == Keys::kShared;
  p.least_tokens = exact && !shared ? least_tokens_ : 0;
  p.most_tokens = shared ? kMaxCount : exact ? most_tokens_ : tokens_ - sequences_ + 1;
  p.q_indptr = keys == Keys::kShared  ? At(shared_q_indptr_, count + 1)
               : tokens_ > sequences_ ? At(q_indptr_, count + 1)
                                      : Indices{};
  p.positions = {Positions()};
  if (keys == Keys::kNew) {
    p.table = {.num_pages = 1, .page_size = tokens_, .indptr = At(q_indptr_, count + 1)};
  } else {
    const Lists& lists = keys == Keys::kAll    ? groups_[group].all
                         : keys == Keys::kPast ? groups_[group].past
                                               : shared_;
    p.table = {.paged = true,
               .num_pages = table_.PoolSize(config_.PoolOf(group)),
               .page_size = config_.page_size,
               .indptr = At(lists.indptr, count + 1),
               .page_ids = At(lists_, capturing ? room : Min(RoundUpPages(lists.end), room)),
               .last_page_len = At(lists.last_page_len, count)};
    if (config_.support_sliding_window) {
      p.table.window_start = At(lists.window_start, count);
      p.table.sink_tokens = At(lists.sink_tokens, count);
    }
    p.positions.first_keys = At(lists.first_position, count);
  }

  const Reach reach = config_.reaches[group];
  const bool has_new = keys == Keys::kAll || keys == Keys::kNew, masks_tree = has_new && has_trees_;
  p.mask = {.causal = has_new && !has_trees_, .window = reach.Keys()};
  p.mask.by_position = reach.Keys() > 0 && !p.mask.causal;
  if (reach.chunk) p.mask.row_windows = At(groups_[group].row_windows, tokens_);
  if (!masks_tree) return;
  p.mask.tree_indptr = At(tree_indptr_, count + 1);
  p.mask.tree_enter = At(lists_, room / kNodeFields, kNodeFields);
  p.mask.tree_leave = At(lists_ + 1, room / kNodeFields, kNodeFields);
  p.mask.tree_depth = At(lists_ + 2, room / kNodeFields, kNodeFields);
}

}  // namespace ropewalk::cache
