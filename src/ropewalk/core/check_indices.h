// Checks of what the index arrays hold. Shapes have been checked already.
#pragma once

#include <initializer_list>

#include "ropewalk/core/attention_params.h"
#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/core/slot_params.h"

namespace ropewalk {

// Each reads the index arrays, which must be in host memory, and no other tensor. Bad contents
// throw std::invalid_argument. Elements that no sequence refers to may hold anything.
void CheckIndices(const AttentionParams& p);
void CheckIndices(const RopeParams& p);
void CheckIndices(const CopyPageParams& p);
void CheckIndices(const MoveSlotsParams& p);
void CheckIndices(const GatherSlotsParams& p);
inline void CheckIndices(const MergeParams&) {}

// Each calls `visit(Indices&)` on every index array that is present, so that a caller can point
// them at host copies.
template <class Visit>
void ForEachIndices(std::initializer_list<Indices*> arrays, Visit&& visit) {
  for (Indices* array : arrays) {
    if (*array) visit(*array);
  }
}

template <class Visit>
void ForEachIndices(PageTable& t, Visit&& visit) {
  ForEachIndices({&t.indptr, &t.page_ids, &t.last_page_len, &t.window_start, &t.sink_tokens},
                 visit);
}

template <class Visit>
void ForEachIndices(AttentionParams& p, Visit&& visit) {
  ForEachIndices({&p.q_indptr, &p.q_lens, &p.mask.spans, &p.mask.tree_indptr, &p.mask.tree_enter,
                  &p.mask.tree_leave, &p.mask.tree_depth, &p.mask.row_windows, &p.positions.queries,
                  &p.positions.first_keys},
                 visit);
  ForEachIndices(p.table, visit);
}

template <class Visit>
void ForEachIndices(RopeParams& p, Visit&& visit) {
  ForEachIndices(
      {&p.request_indptr, &p.positions, &p.later_axes[0], &p.later_axes[1], &p.cache.slots}, visit);
  ForEachIndices(p.cache.table, visit);
}

template <class Visit>
void ForEachIndices(MoveSlotsParams& p, Visit&& visit) {
  ForEachIndices({&p.indptr, &p.sources, &p.targets}, visit);
}

template <class Visit>
void ForEachIndices(GatherSlotsParams& p, Visit&& visit) {
  ForEachIndices({&p.slots}, visit);
}

template <class Visit>
void ForEachIndices(CopyPageParams&, Visit&&) {}

template <class Visit>
void ForEachIndices(MergeParams&, Visit&&) {}

}  // namespace ropewalk
