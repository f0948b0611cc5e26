// The pools, and the operations on single sequences.
#include "ropewalk/cache/page_table.h"

#include <string>
#include <utility>

#include "ropewalk/core/limits.h"
#include "ropewalk/ops/refuse.h"

namespace ropewalk::cache {
namespace {

using ops::Refuse;

// The most pages that one step adds.
int64_t StepPages(const Sizes& sizes) {
  return CeilDiv(sizes.prefill_chunk_size, sizes.page_size) + int64_t{sizes.max_batch_size};
}

}  // namespace

PageTable::PageTable(Config config, Mover mover)
    : config_(std::move(config)), mover_(std::move(mover)), layers_(config_.num_layers) {
  const int64_t size = config_.page_size, batch = config_.max_batch_size;
  // As in TVM. A window's sinks and its first token may each leave a page partly used.
  int64_t full = CeilDiv<int64_t>(config_.max_total_seq_len, size) + 1;
  if (config_.support_sliding_window) full += 2 * batch;
  if (config_.support_sliding_window && !config_.free_sliding_pages) {
    full += spare_pages_ = static_cast<int32_t>(StepPages(config_));
  }
  if (full * size > INT32_MAX) {
    Refuse("the pool has ", full * size, " slots, expected fewer than 2^31");
  }
  full_size_ = static_cast<int32_t>(full);
  for (int pool = 0; pool <= config_.PoolOf(std::ssize(config_.reaches) - 1); ++pool) {
    const int64_t keys = ReachOf(pool).Keys();
    const int64_t sliding = batch * (CeilDiv(keys, size) + 2) + StepPages(config_);
    pools_.emplace_back(static_cast<int32_t>(keys ? Min(sliding, full) : full));
  }
}

Reach PageTable::ReachOf(int pool) const {
  return config_.free_sliding_pages ? config_.reaches[pool] : Reach{};
}

const Sequence* PageTable::Find(int64_t id) const {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

const Sequence& PageTable::Get(int64_t id) const {
  const Sequence* sequence = Find(id);
  if (!sequence) Refuse("there is no sequence ", id);
  return *sequence;
}

int32_t PageTable::Length(int64_t id) const {
  const Sequence& s = Get(id);
  s.unconfirmed = 0;
  if (s.new_tokens == 0) return s.length;
  if (!layers_.StepIsWhole()) return s.length - s.new_tokens;
  return s.tree.empty() ? s.length - EvictionAt(s, s.length).tokens : s.length;
}

int64_t PageTable::TotalLength() const {
  int64_t total = 0;
  for (const auto& [id, s] : sequences_)
    total += s.new_tokens || s.unconfirmed ? Length(id) : s.length;
  return total;
}

int32_t PageTable::FreePages() const {
  int32_t free = Available(0) + (step_.empty() || layers_.StepIsWhole() ? 0 : step_pages_);
  // A sliding pool is small by design, and limits nothing while it has room for any step.
  free += full_size_ - PoolSize(0);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (PoolSize(pool) == full_size_ && pool == 0) continue;
    if (Available(pool) < StepPages(config_)) free = Min(free, Available(pool));
  }
  return Max(free, 0);
}

int32_t PageTable::Locate(const Sequence& s, int pool, int32_t token) const {
  const int32_t slot = s.SlotOf(token), size = config_.page_size;
  const PageList& list = s.pages[pool];
  if (slot / size < list.freed) {
    Refuse("token ", token, " of sequence ", s.id, " lies in a page that free_sliding_pages freed");
  }
  return list.ids[slot / size - list.freed] * size + slot % size;
}

void PageTable::RequirePages(int pool, int64_t needed, int64_t free, const char* what) const {
  if (needed <= Max<int64_t>(free, 0)) return;
  using std::to_string;
  throw CacheFull(
      what + (" needs " + to_string(needed)) + " more page(s) of " + to_string(config_.page_size) +
      " tokens, but " + to_string(free) + " are free" +
      (ReachOf(pool).Keys()
           ? " for the sliding layers, whose pool is sized for "
             "max_batch_size sequences and one step. Commit a tree, or remove a sequence"
           : ". Remove a sequence, or create the cache with a larger "
             "max_total_seq_len"));
}

void PageTable::RequireUnused(int64_t id) const {
  if (Find(id)) Refuse("sequence ", id, " already exists");
}

// Refuses to go on from `length` tokens if the next one would see a freed page.
void PageTable::RequireKept(const Sequence& s, int32_t length) const {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    const int32_t first = ReachOf(pool).FirstVisible(length), size = config_.page_size;
    const int32_t kept = s.pages[pool].freed * size;
    if (first >= kept || (first == length && length % size == 0)) continue;
    Refuse("position ", length, " of sequence ", s.id, " sees back to token ", first,
           ", but free_sliding_pages has freed the first ", kept);
  }
}

Sequence& PageTable::Settled(int64_t id) {
  auto& s = const_cast<Sequence&>(Get(id));
  if (s.new_tokens > 0) SettleStep();
  return s;
}

Sequence& PageTable::Committed(int64_t id) {
  Sequence& s = Settled(id);
  if (!s.tree.empty()) Refuse("the tree of sequence ", id, " is waiting. Commit it first");
  return s;
}

void PageTable::Clear() {
  UndoStep();
  for (auto& [id, s] : sequences_) Truncate(s, 0);
  sequences_.clear();
  layers_ = LayerLog(config_.num_layers);
}

void PageTable::Add(int64_t id) {
  RequireUnused(id);
  sequences_.emplace(id, Sequence{.id = id, .pages = std::vector<PageList>(pools_.size())});
}

void PageTable::Remove(int64_t id) {
  Truncate(Settled(id), 0);
  sequences_.erase(id);
}

void PageTable::Fork(int64_t parent_id, int64_t child_id, int64_t position) {
  RequireUnused(child_id);
  const Sequence& parent = Committed(parent_id);
  if (position < -1 || position > parent.length) {
    Refuse("position is ", position, ", expected a value from 0 to ", parent.length);
  }
  const int32_t length = position == -1 ? parent.length : static_cast<int32_t>(position);
  RequireKept(parent, length);
  Sequence& child = sequences_.emplace(child_id, parent).first->second;
  child.id = child_id;
  child.window = child.last_tokens = child.unconfirmed = parent.unconfirmed = 0;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) pools_[pool].Share(child.pages[pool].ids);
  Truncate(child, length);
  for (PageList& list : child.pages) list.ids.shrink_to_fit();
  CopyLastPagesIfFree(child);
}

void PageTable::Pop(int64_t id, int64_t count) {
  Sequence& s = Committed(id);
  if (count >= s.unconfirmed) count -= s.unconfirmed;
  if (count < 0 || count > s.length) {
    Refuse("count is ", count, ", expected a value from 0 to ", s.length);
  }
  RequireKept(s, s.length - count);
  s.unconfirmed = 0;
  if (count == 0) return;
  Truncate(s, s.length - count);
  s.last_tokens = 0;
  CopyLastPagesIfFree(s);
}

void PageTable::SetWindow(int64_t id, int64_t size, int64_t sinks) {
  if (!config_.support_sliding_window || config_.free_sliding_pages) {
    Refuse("a window on a sequence needs support_sliding_window=True and no free_sliding_pages. ",
           "Beside \"mha_sliding\" layers, it also needs a rope_mode other than \"normal\"");
  }
  if (size < 1 || size > INT32_MAX) Refuse("size is ", size, ", expected a value from 1 to 2^31-1");
  if (sinks < 0 || sinks >= size) {
    Refuse("sinks is ", sinks, ", expected a value from 0 to ", size - 1);
  }
  Sequence& s = Committed(id);
  if (s.window) Refuse("sequence ", id, " already has a window, which cannot be changed");
  if (s.gap > 0 && s.sinks != sinks) CloseGap(s);
  s.window = static_cast<int32_t>(size);
  s.sinks = static_cast<int32_t>(sinks);
}

void PageTable::Restore(int64_t id, int64_t length) {
  RequirePages(0, CeilDiv<int64_t>(length, config_.page_size), Capacity(), "the checkpoint");
  Clear();
  Add(id);
  Sequence& s = Settled(id);
  s.length = static_cast<int32_t>(length);
  while (std::ssize(s.pages[0].ids) < PagesFor(s.length))
    s.pages[0].ids.push_back(pools_[0].Take());
  s.num_layers = config_.num_layers;
}

void PageTable::Truncate(Sequence& s, int32_t length) {
  s.length = length;
  if (length <= s.sinks) s.gap = 0;
  while (!s.shifts.empty() && s.shifts.back().length > length) s.shifts.pop_back();
  const int32_t pages = PagesFor(s.SlotsOf(length));
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    PageList& list = s.pages[pool];
    list.freed = Min(list.freed, pages);
    const size_t kept = pages - list.freed;
    pools_[pool].Release(list.ids, kept, list.ids.size() - kept);
  }
}

bool PageTable::EndsInSharedPage(const Sequence& s, int pool) const {
  return s.SlotsOf(s.length) % config_.page_size != 0 &&
         pools_[pool].IsShared(s.pages[pool].ids.back());
}

void PageTable::CopyLastPage(Sequence& s, int pool) {
  std::vector<int32_t>& ids = s.pages[pool].ids;
  const int32_t size = config_.page_size;
  std::vector<Move> moves(s.SlotsOf(s.length) % size);
  const int32_t source = ids.back(), target = pools_[pool].Take();
  for (int32_t i = 0; i < std::ssize(moves); ++i) moves[i] = {source * size + i, target * size + i};
  pools_[pool].Release(ids, ids.size() - 1, 1);
  ids.push_back(target);
  mover_(pool, moves);
}

// Engines count on a step needing pages for its own tokens only, so the copy is made at once.
// Without a free page it is left to the next step, as copy-on-write.
void PageTable::CopyLastPagesIfFree(Sequence& s) {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (EndsInSharedPage(s, pool) && Available(pool) > 0) CopyLastPage(s, pool);
  }
}

// The kernels skip one gap, so a fork of a window that has slid is packed before it gets another.
void PageTable::CloseGap(Sequence& s) {
  const int32_t size = config_.page_size, kept = s.sinks / size;
  RequirePages(0, PagesFor(s.length) - kept, Available(0), "a window with other sinks");
  std::vector<int32_t> fresh;
  std::vector<Move> moves;
  for (int32_t token = kept * size; token < s.length; ++token) {
    if (token % size == 0) fresh.push_back(pools_[0].Take());
    moves.push_back({Locate(s, 0, token), fresh.back() * size + token % size});
  }
  std::vector<int32_t>& ids = s.pages[0].ids;
  pools_[0].Release(ids, kept, ids.size() - kept);
  ids.insert(ids.end(), fresh.begin(), fresh.end());
  s.gap = 0;
  mover_(0, moves);
}

PageTable::Eviction PageTable::EvictionAt(const Sequence& s, int32_t length) const {
  if (s.window == 0 || length <= s.window) return {};
  const int32_t tokens = length - s.window, first_page = PagesFor(s.sinks);
  return {tokens, first_page, Max((s.sinks + s.gap + tokens) / config_.page_size - first_page, 0)};
}

void PageTable::Slide(Sequence& s) {
  const int32_t size = config_.page_size;
  if (const Eviction eviction = EvictionAt(s, s.length); eviction.tokens > 0) {
    pools_[0].Release(s.pages[0].ids, eviction.first_page, eviction.pages);
    s.gap += eviction.tokens - eviction.pages * size;
    s.length -= eviction.tokens;
  }
  if (!config_.free_sliding_pages) return;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    // One page more stays, so that a rejected draft can be popped.
    PageList& list = s.pages[pool];
    const int32_t freed =
        Max(ReachOf(pool).FirstVisible(Max(s.length - size, 0)) / size, list.freed);
    pools_[pool].Release(list.ids, 0, freed - list.freed);
    list.freed = freed;
  }
}

}  // namespace ropewalk::cache
