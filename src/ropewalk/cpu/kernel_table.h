// What each instruction set's build of kernels/ offers. Every function runs on one thread.
#pragma once

#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/core/sample_params.h"
#include "ropewalk/cpu/product_block.h"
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
  void (*norm)(const NormParams&, int first_row, int end_row);
  void (*gate)(const GateParams&, int first_row, int end_row);
  void (*sample)(const SampleParams&, int first_row, int end_row);
  // A linear layer on a few rows: each is loaded, normed, as floats, and then all are multiplied.
  void (*load_row)(const LinearParams&, int row, float* target);
  void (*multiply_few_rows)(const LinearParams&, const ProductBlock&);
  // The same bits for any number of rows. Each call packs whole chunks of one group of rows.
  void (*pack_rows)(const LinearParams&, int first_row, int first_feature, int end_feature,
                    float* x);
  void (*multiply_many_rows)(const LinearParams&, const ProductBlock&);
};

}  // namespace ropewalk::cpu
