// What the two attention kernels share: a block's queries, mask and keys, and their result.
#pragma once

#include "ropewalk/cpu/kernels/rotator.h"
#include "ropewalk/cpu/kernels/softmax.h"
#include "ropewalk/cpu/row_block.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

// The online softmax state. For each row: its highest score, the sum of its weights, and the
// weighted sum of values.
struct State {
  State(const AttentionParams& p, int rows, float* memory)
      : max(memory), sum(max + Padded(rows)), values(sum + Padded(rows)), stride(Padded(p.v_dim)) {}

  float* max;
  float* sum;
  float* values;
  int stride;
};

// How dot products become scores.
struct Scaling {
  Scaling(const AttentionParams& p, const RowBlock& block);

  float query_factor;  // 0 or a signed power of two, so that it rounds nothing
  Softmax softmax;
};

ROPEWALK_INLINE KeyRange Intersect(KeyRange a, KeyRange b) {
  const int32_t begin = Max(a.begin, b.begin);
  return {begin, Max(begin, Min(a.end, b.end))};
}

// What a group of rows sees.
struct Visibility {
  KeyRange any;  // holds every key that some row sees
  KeyRange all;  // every row sees each of these

  ROPEWALK_INLINE bool HidesSomeOf(KeyRange keys) const {
    return keys.begin < all.begin || keys.end > all.end;
  }
};

// A block with its queries loaded. Rows count from the block's first.
class Task {
 public:
  Task(const AttentionParams& p, const RowBlock& block);

  Visibility VisibilityOf(int first_row, int count) const;

  ROPEWALK_INLINE bool Sees(int row, int key) const {
    return ropewalk::Sees(p, block.sequence, tree_, tokens[row], {begins[row], ends[row]}, key);
  }

  // Writes a row's bias and ALiBi for `keys` as floats, up to a whole vector. A false bool is -inf.
  void LoadBias(int row, KeyRange keys, float* target) const;

  // A bias of -inf hides a score whatever it is.
  ROPEWALK_INLINE Vec AddBias(Vec score, Vec bias) const {
    return bias == -kInfinity ? bias : Fma(bias, Splat(bias_factor_), score);
  }

  // Writes the addresses of the K and V rows of `keys`, for the block's first head.
  void Locate(KeyRange keys, const void** k_rows, const void** v_rows) const;

  // Writes the K rows of `keys`, which start `offset` elements after `k_rows`, as floats. Rotates
  // them if the RoPE is inline.
  void UnpackKeys(KeyRange keys, const void* const* k_rows, int64_t offset, float* target,
                  int stride) const;

  const AttentionParams& p;
  const RowBlock& block;
  const Scaling scaling;
  const int query_stride;
  float* const queries;  // rotated and scaled; zero in the padding of rows and features
  int first_tree_key;    // the number of keys if there is no tree
  // Each row's token in the sequence, and its range. Padding rows repeat the last.
  int32_t tokens[kMaxBlockRows];
  int32_t begins[kMaxBlockRows];
  int32_t ends[kMaxBlockRows];
  // Set only with a bias, and not for padding rows.
  int64_t bias_offsets[kMaxBlockRows];
  float slopes[kMaxBlockRows];

 private:
  template <class T>
  void LoadRows();

  Span tree_;
  // To the units of the scores. At most 1 for any usual scale, so the lowest float stays finite.
  float bias_factor_ = 1.0f;
};

// Each fills `state` from the keys of one split.
void AttendDecode(const Task& task, KeyRange split, const State& state);
void AttendPrefill(const Task& task, KeyRange split, const State& state);

}  // namespace ropewalk::cpu::ROPEWALK_ISA
