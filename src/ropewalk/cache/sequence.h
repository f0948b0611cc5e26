// What the page table keeps for one sequence.
#pragma once

#include <cstdint>
#include <vector>

namespace ropewalk::cache {

// A sequence's pages in one pool. Full pages may be shared with forks, and are never written.
struct PageList {
  std::vector<int32_t> ids;
  int32_t freed = 0;  // leading pages that a sliding layer gave back
};

// An image takes fewer RoPE positions than tokens, so those after it lag behind their indices.
struct Shift {
  int32_t length = 0;  // of the sequence, from which on it holds
  int32_t offset = 0;  // a token's position less its index
};

struct Sequence {
  int64_t id = 0;
  int32_t length = 0;       // with the open step's tokens, and those of `tree`
  int32_t new_tokens = 0;   // of the open step
  int32_t last_tokens = 0;  // of its latest step, until something else changes it
  // Of a step that was not kept, for as long as the caller may still count them.
  mutable int32_t unconfirmed = 0;
  int32_t window = 0;  // the tokens to keep; 0 for all
  // Evicted tokens leave `gap` slots after the first `sinks`, in pages that are still in use.
  int32_t sinks = 0;
  int32_t gap = 0;
  int32_t num_layers = 0;       // that hold its K/V, in the order of LayerLog
  std::vector<int32_t> tree;    // the parents of its last tokens, until a commit
  std::vector<PageList> pages;  // for each pool
  std::vector<Shift> shifts;

  int32_t RopeOffset() const { return shifts.empty() ? 0 : shifts.back().offset; }
  // Where a token lies in the page list, counted in slots.
  int32_t SlotOf(int32_t token) const { return token < sinks ? token : token + gap; }
  int32_t SlotsOf(int32_t tokens) const { return tokens <= sinks ? tokens : tokens + gap; }
  // The position of the first token that is new or in the tree.
  int32_t Base() const {
    return length - (tree.empty() ? new_tokens : static_cast<int32_t>(tree.size()));
  }
};

}  // namespace ropewalk::cache
