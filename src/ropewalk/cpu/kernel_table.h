// What each instruction set's build of kernels/ offers. Every function runs on one thread.
#pragma once

#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/cpu/row_block.h"

namespace ropewalk::cpu {

struct Kernels {
  void (*attend)(const AttentionParams&, const RowBlock&);
  // The same bits in two steps, so that threads can share a block: fill a state of StateSize()
  // floats for each split, then combine all of them, laid end to end.
  void (*attend_split)(const AttentionParams&, const RowBlock&, int split, float* state);
  void (*combine_splits)(const AttentionParams&, const RowBlock&, float* states);
  // Ignores the length rule: `rotation.turns` must have it applied.
  void (*rope)(const RopeParams&, int first_token, int end_token);
  // Row r is head r % num_heads of token r / num_heads.
  void (*merge)(const MergeParams&, int first_row, int end_row);
};

}  // namespace ropewalk::cpu
