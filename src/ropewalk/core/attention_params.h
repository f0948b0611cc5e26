// One description of attention, for ragged and paged keys, decode and prefill, trees and MLA.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/paging.h"
#include "ropewalk/core/rotation.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

// Where tokens stand in their sequences. Only inline RoPE and `Mask::by_position` need it.
struct Positions {
  Indices queries;     // [tokens]
  Indices first_keys;  // [sequences]; later keys follow one by one
  // Without `first_keys`: the keys end with the sequence's queries, or else just before them.
  bool keys_include_queries = true;
};

// Added to the scores, after any cap. A stride of 0 broadcasts.
struct Bias {
  const void* data = nullptr;
  bool is_bool = false;  // one byte each, and false masks the key
  DType dtype = DType::kFloat32;
  // Query heads beyond these count as further sequences: [B, H, S, D] is one sequence of B * H
  // heads.
  int32_t num_heads = 1;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t key_stride = 0;

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  // Of the row's first key.
  ROPEWALK_INLINE int64_t Offset(int sequence, int head, int row) const {
    return (sequence + head / num_heads) * sequence_stride + head % num_heads * head_stride +
           row * row_stride;
  }
};

struct Mask {
  bool causal = false;
  int32_t window = 0;  // hides keys this far back or further; 0 for none
  // Optional [tokens]: each row's own window, up to `window`, as chunked attention needs. A later
  // row of a sequence must not see further back than an earlier one.
  Indices row_windows;
  // A row finds its own place among the keys from Positions. Otherwise the rows are the last keys.
  bool by_position = false;
  // Optional. A sequence's nodes are its last keys, and its rows are the last nodes. Node x sees
  // node y when enter[y] <= enter[x] < leave[y].
  Indices tree_indptr;  // [sequences + 1]
  Indices tree_enter;   // [nodes]
  Indices tree_leave;
  Indices tree_depth;  // without it, a window hides no node
};

// Scores are `sm_scale * k_scale * q.k`, capped if asked. LSE is base 2 and counts the sink.
// A row with neither key nor sink gets 0 and an LSE of -inf. Rows outside every sequence are left
// as they were.
struct AttentionParams {
  DType dtype = DType::kFloat32;     // q and out
  DType kv_dtype = DType::kFloat32;  // the same, or FP8 under 16-bit queries
  int32_t num_sequences = 0;
  int32_t num_tokens = 0;
  int32_t num_qo_heads = 0;
  int32_t num_kv_heads = 0;
  int32_t qk_dim = 0;
  int32_t v_dim = 0;

  Rows<const void> q;
  Indices q_indptr;  // absent: sequence i is token i
  Pages<const void> k;
  Pages<const void> v;  // equals `k` for MLA
  PageTable table;
  Rows<void> out;
  Rows<float> lse;  // optional

  float sm_scale = 1.0f;
  float k_scale = 1.0f;
  float v_scale = 1.0f;
  HeadScales k_scales, v_scales;  // optional further factors
  float soft_cap = 0.0f;         // score = cap * tanh(score / cap); 0 for none
  const float* sinks = nullptr;  // optional [num_qo_heads]: a logit that only adds to the sum
  Mask mask;
  Positions positions;
  Rotation rotation;  // inline RoPE, applied to q and k as they are read; not with FP8 or MLA
  Bias bias;          // optional; not with MLA. The caller vouches that it covers every length
  bool constant_indices = false;  // no kernel that may still be running writes the index arrays

  ROPEWALK_INLINE int32_t GroupSize() const { return num_qo_heads / num_kv_heads; }
};

}  // namespace ropewalk
