// Copies of whole cache slots. A slot is numbered page * page_size + index.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

// One layer's pages. K and V count as heads alike: TVM's [P, 2, H, S, D] is [P, 2H, S, D].
struct SlotPool {
  DType dtype = DType::kFloat32;
  int32_t num_pages = 0;
  int32_t num_heads = 0;
  int32_t page_size = 0;
  int32_t head_dim = 0;
  Pages<void> pages;

  ROPEWALK_INLINE bool Holds(int64_t slot) const {
    return slot >= 0 && slot < int64_t{num_pages} * page_size;
  }
  ROPEWALK_INLINE int64_t Offset(int64_t slot, int64_t head) const {
    return pages.Offset(slot / page_size, head, slot % page_size);
  }
};

// Copies the first `count` slots of a page.
struct CopyPageParams {
  SlotPool pool;
  int32_t source_page = 0;
  int32_t target_page = 0;
  int32_t count = 0;
};

// Copies in order within each sequence, since a later target can be an earlier source.
struct MoveSlotsParams {
  SlotPool pool;
  Indices indptr;  // [sequences + 1]
  Indices sources;
  Indices targets;
};

// Reads `slots` into the rows of `out`.
struct GatherSlotsParams {
  SlotPool pool;
  Indices slots;
  Rows<void> out;
};

}  // namespace ropewalk
