// The page table's steps and commits.
#include <algorithm>
#include <utility>

#include "ropewalk/cache/page_table.h"
#include "ropewalk/core/limits.h"
#include "ropewalk/ops/refuse.h"

namespace ropewalk::cache {
namespace {

using ops::Refuse;

void RequireEachOnce(PageTable::Numbers ids) {
  std::vector<int64_t> sorted(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  if (twice != sorted.end()) Refuse("sequence ", *twice, " is given twice, expected each once");
}

void CheckNodes(const Sequence& s, PageTable::Numbers parents) {
  int64_t node = std::ssize(s.tree);
  if (node + std::ssize(parents) > kMaxTreeNodes) {
    Refuse("the tree of sequence ", s.id, " has ", node + std::ssize(parents),
           " nodes, expected at most ", kMaxTreeNodes);
  }
  for (const int64_t parent : parents) {
    if (parent < -1 || parent >= node) {
      Refuse("node ", node, " of sequence ", s.id, " has the parent ", parent,
             ", expected an earlier node or -1");
    }
    ++node;
  }
}

}  // namespace

std::vector<Sequence*> PageTable::CheckBatch(Numbers ids, Numbers lengths,
                                             std::optional<Numbers> parents) {
  if (lengths.size() != ids.size()) {
    Refuse("lengths has ", lengths.size(), " elements, expected ", ids.size());
  }
  if (ids.empty()) Refuse("the step has 0 sequences, expected at least 1");
  RequireEachOnce(ids);
  int64_t tokens = 0;
  for (const int64_t length : lengths) {
    if (length < 1 || length > kMaxCount) Refuse("a length is ", length, ", expected 1 to 2^30");
    tokens += length;
  }
  if (tokens > config_.prefill_chunk_size) {
    Refuse("the step has ", tokens, " tokens, expected at most prefill_chunk_size, ",
           config_.prefill_chunk_size, ". Split it into several steps");
  }
  if (parents && std::ssize(*parents) != tokens) {
    Refuse("parents has ", parents->size(), " nodes, expected the step's ", tokens, " tokens");
  }
  std::vector<Sequence*> batch(ids.size());
  for (size_t i = 0, row = 0; i < ids.size(); row += lengths[i++]) {
    batch[i] = &(parents ? Settled(ids[i]) : Committed(ids[i]));
    if (parents) CheckNodes(*batch[i], parents->subspan(row, lengths[i]));
    if (batch[i]->length + lengths[i] > kMaxSequenceLength) {
      Refuse("sequence ", ids[i], " would outgrow the limit of ", kMaxSequenceLength, " tokens");
    }
  }
  return batch;
}

void PageTable::CheckRoom(std::span<Sequence* const> batch, Numbers lengths, bool has_trees) const {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    int64_t taken = 0, evicted = 0;
    std::unordered_map<int32_t, int32_t> writers;  // of shared pages, whose last user needs no copy
    for (size_t i = 0; i < batch.size(); ++i) {
      const Sequence& s = *batch[i];
      const std::vector<int32_t>& ids = s.pages[pool].ids;
      const auto length = static_cast<int32_t>(s.length + lengths[i]);
      taken += PagesFor(s.SlotsOf(length)) - s.pages[pool].freed - std::ssize(ids);
      if (EndsInSharedPage(s, pool))
        taken += ++writers[ids.back()] < pools_[pool].Users(ids.back());
      const Eviction eviction = has_trees ? Eviction{} : EvictionAt(s, length);
      for (int page = eviction.first_page; page < eviction.first_page + eviction.pages; ++page) {
        evicted += page >= std::ssize(ids) || !pools_[pool].IsShared(ids[page]);
      }
    }
    RequirePages(pool, taken - Min<int64_t>(evicted, spare_pages_), Available(pool), "the step");
  }
}

void PageTable::BeginStep(Numbers ids, Numbers lengths, std::optional<Numbers> parents) {
  SettleStep();
  std::vector<Sequence*> batch = CheckBatch(ids, lengths, parents);
  CheckRoom(batch, lengths, parents.has_value());
  for (Sequence* s : batch) {
    for (int pool = 0; pool < std::ssize(pools_); ++pool) {
      if (EndsInSharedPage(*s, pool)) CopyLastPage(*s, pool);
    }
  }
  for (const int64_t id : std::exchange(undone_, {}))
    if (const Sequence* s = Find(id)) s->unconfirmed = 0;
  step_ = std::move(batch);
  step_pages_ = pools_[0].free();
  fewest_layers_ = nullptr;
  layers_.BeginStep();
  for (size_t i = 0, row = 0; i < step_.size(); row += lengths[i++]) {
    Sequence& s = *step_[i];
    if (s.length > 0 && (!fewest_layers_ || s.num_layers < fewest_layers_->num_layers)) {
      fewest_layers_ = &s;
    }
    s.length += s.new_tokens = s.unconfirmed = static_cast<int32_t>(lengths[i]);
    s.last_tokens = 0;
    if (parents) s.tree.insert(s.tree.end(), &(*parents)[row], &(*parents)[row] + lengths[i]);
    for (int pool = 0; pool < std::ssize(pools_); ++pool) {
      PageList& list = s.pages[pool];
      while (list.freed + std::ssize(list.ids) < PagesFor(s.SlotsOf(s.length))) {
        list.ids.push_back(pools_[pool].Take());
      }
    }
  }
  step_pages_ -= pools_[0].free();
}

void PageTable::RequirePast(int layer) const {
  if (!fewest_layers_ || layers_.IsAmongFirst(layer, fewest_layers_->num_layers)) return;
  Refuse("layer ", layer, " has no K/V for the earlier tokens of sequence ", fewest_layers_->id,
         ", whose first step ended without it. Remove the sequence and prefill it again");
}

void PageTable::EndStep(bool strict) {
  if (step_.empty()) return;
  const bool failed = layers_.AnyHasFailed() && !layers_.StepIsWhole();
  const std::string missing = replays_ && !layers_.AnyHasRun() ? "" : layers_.Missing(strict);
  if (missing.empty() && !failed) return KeepStep();
  UndoStep(strict);
  // A layer that failed has raised its own error, which one from a `finally` would hide.
  if (failed && !strict) return;
  Refuse("layers [", missing, "] stored no K/V, so the step was undone. Run every layer in every ",
         "step");
}

void PageTable::SettleStep() {
  if (!step_.empty()) layers_.StepIsWhole() ? KeepStep() : UndoStep();
}

void PageTable::KeepStep() {
  // A replayed graph may be older than the log.
  const int32_t layers = layers_.AnyHasRun() || !replays_ ? layers_.in_use() : config_.num_layers;
  for (Sequence* s : step_) {
    s->num_layers = s->length == s->new_tokens ? layers : Min(s->num_layers, layers);
    s->last_tokens = std::exchange(s->new_tokens, 0);
    s->unconfirmed = 0;
    if (s->tree.empty()) Slide(*s);
  }
  layers_.KeepStep();
  step_.clear();
}

void PageTable::UndoStep(bool strict) {
  for (Sequence* s : step_) {
    const int32_t tokens = strict ? s->length - s->Base() : s->new_tokens;
    if (!s->tree.empty()) s->tree.resize(s->tree.size() - tokens);
    s->new_tokens = 0;
    undone_.push_back(s->id);
    Truncate(*s, s->length - tokens);
  }
  step_.clear();
}

void PageTable::Commit(Numbers ids, Numbers leaves, bool plain_steps) {
  if (leaves.size() != ids.size()) {
    Refuse("leaves has ", leaves.size(), " elements, expected ", ids.size());
  }
  RequireEachOnce(ids);
  std::vector<std::vector<Move>> moves(pools_.size());
  std::vector<int32_t> lengths, path;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Sequence& s = Settled(ids[i]);
    if (s.tree.empty() && !(plain_steps && leaves[i] == -1)) {
      Refuse("no tree is waiting on sequence ", s.id, ". Pass parents to its step first");
    }
    if (leaves[i] < -1 || leaves[i] >= std::ssize(s.tree)) {
      Refuse("the leaf of sequence ", s.id, " is ", leaves[i], ", expected a node from 0 to ",
             s.tree.size() - 1, ", or -1 for none");
    }
    path.clear();
    for (int64_t node = leaves[i]; node >= 0; node = s.tree[node]) path.push_back(node);
    std::ranges::reverse(path);
    const int32_t base = s.tree.empty() ? Max(s.length - s.last_tokens, 0) : s.Base();
    RequireKept(s, base);
    lengths.push_back(base + std::ssize(path));
    for (int pool = 0; pool < std::ssize(pools_); ++pool) {
      const size_t first = moves[pool].size();
      for (int32_t depth = 0; depth < std::ssize(path); ++depth) {
        if (path[depth] == depth) continue;
        moves[pool].push_back({Locate(s, pool, base + path[depth]), Locate(s, pool, base + depth),
                               moves[pool].size() > first});
      }
    }
  }
  for (int pool = 0; pool < std::ssize(pools_); ++pool) mover_(pool, moves[pool]);
  for (size_t i = 0; i < ids.size(); ++i) {
    Sequence& s = Settled(ids[i]);
    s.tree.clear();
    s.last_tokens = s.unconfirmed = 0;
    Truncate(s, lengths[i]);
    Slide(s);
  }
}

}  // namespace ropewalk::cache
