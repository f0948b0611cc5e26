// The index arrays of a step, packed for one upload.
//
// First come the arrays with an element for each token or sequence, at offsets that depend only on
// those two counts. The page lists and trees follow, and are found through those arrays. So a CUDA
// graph that captured one step also serves every later one of the same counts.
#pragma once

#include <set>

#include "ropewalk/cache/page_table.h"
#include "ropewalk/core/attention_params.h"

namespace ropewalk::cache {

class StepIndices {
 public:
  // The keys that an attention pass reads.
  enum class Keys {
    kAll,     // a sequence's pages, the step's tokens included, after any shared prefix
    kPast,    // the same without the step's tokens
    kShared,  // the prefix that neighbours in the batch share, read once for all of them
    kNew,     // only the step's tokens, which the caller holds
  };

  explicit StepIndices(const PageTable& table);

  // The most elements that a step has.
  int64_t capacity() const { return capacity_; }

  // Describes the table's open step. Its RoPE positions are [axes, tokens]; without them, each
  // sequence goes on after the highest that it has had.
  void Build(bool decode_lacks_past, PageTable::Numbers rope_positions = {});
  std::span<const int32_t> data() const { return data_; }
  // Where the kernels find a copy of `data`. It begins with the tokens' positions.
  void SetAddress(const int32_t* address) { address_ = address; }

  int32_t num_tokens() const { return tokens_; }
  bool grows_trees() const { return grows_trees_; }  // some tree has nodes from an earlier step
  // Whether cross-attention covers the past alone. Keys::kPast exists unless the step grows trees.
  bool has_past() const { return has_past_; }
  Indices Positions() const { return At(0, tokens_); }
  Indices RopePositions(int axis) const { return At(rope_ + axis * tokens_, tokens_); }
  Indices Slots(int pool) const { return At(slots_ + pool * tokens_, tokens_); }

  // Whether a group of layers must also make the pass Keys::kShared, and merge the two.
  bool Shares(int group) const { return shares_ && group == full_group_; }
  // Sets the batch, the page table, the positions and the mask. While `capturing`, sizes are their
  // bounds, which hold for later steps too.
  void Describe(int group, Keys keys, bool capturing, AttentionParams& p) const;
  // Makes later steps fit a graph that has captured this one.
  void Freeze() {
    if (!shares_) never_sharing_.emplace(sequences_, tokens_);
  }

 private:
  // Offsets of the arrays that locate one pass's keys.
  struct Lists {
    int32_t indptr, last_page_len, first_position, window_start, sink_tokens;
    int32_t end;  // of its page ids
  };
  struct Group {
    int32_t row_windows;
    Lists all, past;
  };

  Indices At(int32_t offset, int32_t size, int stride = 1) const {
    return {address_ + offset, stride, size};
  }
  int32_t Reserve(int32_t count);
  Lists ReserveLists();
  int32_t Listed() const { return static_cast<int32_t>(data_.size()) - lists_; }
  void RequireRoom(int64_t count) const;

  void FindSharedPrefixes();
  void ListSharedPrefixes();
  void List(Lists& lists, int index, const Sequence& sequence, int pool, int32_t first,
            int32_t end);
  void ListPastOfDecode(Group& group);
  void AddTree(int index, const Sequence& sequence, int32_t row);
  void AddRopePositions(Sequence& sequence, int32_t row, PageTable::Numbers given);

  const PageTable& table_;
  const Config& config_;
  int full_group_ = -1;  // whose layers see all keys
  int64_t capacity_ = 0;
  const int32_t* address_ = nullptr;
  std::set<std::pair<int32_t, int32_t>> never_sharing_;  // counts whose graph has a single pass

  std::vector<int32_t> data_;
  int32_t sequences_ = 0, tokens_ = 0;
  int32_t least_tokens_ = 0, most_tokens_ = 0;  // of one sequence
  bool has_trees_ = false, grows_trees_ = false, has_past_ = false, shares_ = false;
  int32_t q_indptr_ = 0, tree_indptr_ = 0, slots_ = 0, rope_ = 0, lists_ = 0;
  std::vector<Group> groups_;
  // For each sequence: the leading pages that it shares, and whether a run of such begins with it.
  std::vector<std::pair<int32_t, bool>> prefixes_;
  Lists shared_{};
  int32_t shared_q_indptr_ = 0, shared_runs_ = 0;
};

}  // namespace ropewalk::cache
