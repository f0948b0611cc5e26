// What a page table is made for.
#pragma once

#include <cstdint>
#include <vector>

#include "ropewalk/core/config.h"

namespace ropewalk::cache {

inline constexpr int32_t kMaxTreeNodes = 256;

// How far back the tokens of a layer see. 0 sets no limit.
struct Reach {
  int32_t window = 0;  // counts the token itself
  int32_t chunk = 0;   // a token sees only its own block of this many positions

  bool operator==(const Reach&) const = default;
  // The most keys that a token sees, or 0 for all.
  int32_t Keys() const { return window && chunk ? Min(window, chunk) : window + chunk; }
  int32_t FirstVisible(int32_t position) const {
    return Max(window ? position + 1 - window : 0, chunk ? position - position % chunk : 0);
  }
};

struct Sizes {
  int32_t max_batch_size = 0;
  int32_t max_total_seq_len = 0;
  int32_t prefill_chunk_size = 0;
  int32_t page_size = 0;
  bool support_sliding_window = false;
};

struct Config : Sizes {
  int32_t num_layers = 0;
  std::vector<Reach> reaches;  // each one once; the layers that have it are a group
  bool free_sliding_pages = false;
  int32_t rope_axes = 0;  // of multimodal RoPE, whose positions are not the tokens' indices

  // Groups share one pool, unless each frees its pages by its own reach.
  int PoolOf(int group) const { return free_sliding_pages ? group : 0; }
};

}  // namespace ropewalk::cache
