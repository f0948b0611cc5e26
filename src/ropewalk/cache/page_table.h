// Which pages hold which sequence. It knows page ids only: no tensor, device or framework.
//
// Every operation checks first and changes afterwards, so a refusal (std::invalid_argument) changes
// nothing. A step only adds pages, and windows free theirs when it ends, so it can be undone.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <unordered_map>

#include "ropewalk/cache/config.h"
#include "ropewalk/cache/layer_log.h"
#include "ropewalk/cache/page_pool.h"
#include "ropewalk/cache/sequence.h"

namespace ropewalk::cache {

struct CacheFull : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// A copy between two slots of a pool, each numbered page * page_size + index.
struct Move {
  int32_t source = 0;
  int32_t target = 0;
  bool after_previous = false;  // its target may be an earlier source
};

class PageTable {
 public:
  using Mover = std::function<void(int pool, std::span<const Move> moves)>;
  using Numbers = std::span<const int64_t>;

  PageTable(Config config, Mover mover);

  const Config& config() const { return config_; }
  int32_t PoolSize(int pool) const { return pools_[pool].size(); }
  // The pages that sequences can hold between steps.
  int32_t Capacity() const { return PoolSize(0) - spare_pages_; }

  // These three count an open step only once it is whole, as the next operation will.
  int32_t Length(int64_t id) const;
  int64_t TotalLength() const;
  int32_t FreePages() const;

  bool Empty() const { return sequences_.empty(); }
  const Sequence* Find(int64_t id) const;
  const Sequence& Get(int64_t id) const;
  // The slot of its pool that holds a token.
  int32_t Locate(const Sequence& sequence, int pool, int32_t token) const;

  // An operation on a sequence of an open step first closes that step: it is kept if it is
  // whole, and otherwise undone. That is how an interrupted caller goes on.
  Sequence& Committed(int64_t id);  // refuses one whose tree is waiting
  void Clear();
  void Add(int64_t id);
  void Remove(int64_t id);
  void Fork(int64_t parent, int64_t child, int64_t position /* -1 for the end */);
  // TVM's callers roll a failed step back by popping it. So a pop that comes next, before any
  // question about the length, counts that step's tokens.
  void Pop(int64_t id, int64_t count);
  void SetWindow(int64_t id, int64_t size, int64_t sinks);
  // Keeps the path to each leaf. With `plain_steps`, -1 also drops a step that had no tree.
  void Commit(Numbers ids, Numbers leaves, bool plain_steps);
  // Replaces all sequences by one, whose pages the caller then fills.
  void Restore(int64_t id, int64_t length);

  // `parents` holds the new nodes of each sequence's tree, end to end.
  void BeginStep(Numbers ids, Numbers lengths, std::optional<Numbers> parents);
  // Undoes the step, and says so, unless the layers in use have stored it. KVCache's steps are
  // `strict`: they need every layer, and their failure drops their trees' earlier rounds too.
  void EndStep(bool strict);
  void UndoStep(bool strict = false);

  // The sequences of the open step; none if there is no such step.
  std::span<Sequence* const> step() const { return step_; }
  LayerLog& layers() { return layers_; }
  // Refuses a layer that lacks the K/V of the step's earlier tokens.
  void RequirePast(int layer) const;
  // From now on, a step in which no layer is called counts as the replay of a CUDA graph.
  void AllowReplays() { replays_ = true; }

 private:
  // What a sequence's window takes once it has some length.
  struct Eviction {
    int32_t tokens = 0;
    int32_t first_page = 0;
    int32_t pages = 0;
  };

  int32_t PagesFor(int32_t slots) const { return CeilDiv(slots, config_.page_size); }
  Reach ReachOf(int pool) const;
  int32_t Available(int pool) const { return pools_[pool].free() - spare_pages_; }
  void RequirePages(int pool, int64_t needed, int64_t free, const char* what) const;
  void RequireUnused(int64_t id) const;
  void RequireKept(const Sequence& sequence, int32_t length) const;
  Sequence& Settled(int64_t id);

  void Truncate(Sequence& sequence, int32_t length);
  bool EndsInSharedPage(const Sequence& sequence, int pool) const;
  void CopyLastPage(Sequence& sequence, int pool);
  void CopyLastPagesIfFree(Sequence& sequence);
  void CloseGap(Sequence& sequence);
  Eviction EvictionAt(const Sequence& sequence, int32_t length) const;
  void Slide(Sequence& sequence);

  std::vector<Sequence*> CheckBatch(Numbers ids, Numbers lengths, std::optional<Numbers> parents);
  void CheckRoom(std::span<Sequence* const> batch, Numbers lengths, bool has_trees) const;
  void KeepStep();
  void SettleStep();

  Config config_;
  Mover mover_;
  std::vector<PagePool> pools_;
  int32_t full_size_ = 0;    // of a pool whose layers free nothing
  int32_t spare_pages_ = 0;  // hold a step's tokens until its windows have slid
  std::unordered_map<int64_t, Sequence> sequences_;
  std::vector<int64_t> undone_;  // the last step's sequences, if it was not kept
  std::vector<Sequence*> step_;
  int32_t step_pages_ = 0;                   // that it took from the first pool
  const Sequence* fewest_layers_ = nullptr;  // of its sequences that have a past
  LayerLog layers_;
  bool replays_ = false;
};

}  // namespace ropewalk::cache
