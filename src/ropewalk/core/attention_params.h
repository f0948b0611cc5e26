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

  bool operator==(const Positions&) const = default;
};

// Added to the scores, after any cap. A stride of 0 or a size of 1 broadcasts.
struct Bias {
  // Optional [sequences, query heads, rows, slots], with contiguous slots.
  const void* data = nullptr;
  bool is_bool = false;  // one byte each, and false masks the key
  DType dtype = DType::kFloat32;
  int32_t num_rows = 1;
  int32_t num_slots = 1;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  // Optional [sequences, query heads]. ALiBi: a score loses the slope times the key's distance.
  Rows<const float> slopes;

  ROPEWALK_INLINE explicit operator bool() const { return data || slopes; }
  // Of the row's first slot.
  ROPEWALK_INLINE int64_t Offset(int sequence, int head, int row) const {
    return sequence * sequence_stride + head * head_stride + Min(row, num_rows - 1) * row_stride;
  }
  ROPEWALK_INLINE float Slope(int sequence, int head) const {
    return slopes.data[slopes.Offset(sequence, head)];
  }
  bool operator==(const Bias&) const = default;
};

// For a padded batch whose sequences do not lie end to end, as in [B, H, S, D].
struct Padding {
  int32_t tokens = 0;  // of each sequence; 0 for any other batch
  // How much further than its tokens reach each sequence begins, in elements.
  int64_t q_gap = 0;
  int64_t out_gap = 0;
  int64_t lse_gap = 0;

  bool operator==(const Padding&) const = default;
};

struct Mask {
  bool causal = false;
  int32_t window = 0;     // hides keys this far back or further; 0 for none
  int32_t lookahead = 0;  // the keys after its own that a causal row sees all the same
  // A row sees only the chunk of this many keys that holds its own; 0 for none. `window` must then
  // be from 1 to `chunk`.
  int32_t chunk = 0;
  int32_t num_spans = 0;  // of each sequence
  // Optional [tokens]: each row's own window, up to `window`, for chunks of positions. A later row
  // of a sequence must not see further back than an earlier one.
  Indices row_windows;
  // A row finds its own place among the keys from Positions. Otherwise the rows are the last keys.
  bool by_position = false;
  // Optional. A sequence's nodes are its last keys, and its rows are the last nodes. Node x sees
  // node y when enter[y] <= enter[x] < leave[y].
  Indices tree_indptr;  // [sequences + 1]
  Indices tree_enter;   // [nodes]
  Indices tree_leave;
  Indices tree_depth;  // without it, a window hides no node
  // Pairs (begin, end) of slots. A causal row inside such a span also sees the rest of it.
  Indices spans;
  int32_t spans_stride = 0;  // from one sequence's to the next

  bool operator==(const Mask&) const = default;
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
  // Bounds on a sequence's number of queries, where the host knows them. They narrow the launch.
  int32_t least_tokens = 0;
  int32_t most_tokens = kMaxCount;

  Rows<const void> q;
  Indices q_indptr;  // absent: sequence i is token i
  Indices q_lens;    // optional [sequences]: only this many of a sequence's tokens are its rows
  Pages<const void> k;
  Pages<const void> v;  // equals `k` for MLA
  PageTable table;
  Rows<void> out;
  Rows<float> lse;  // optional
  Padding padding;

  float sm_scale = 1.0f;
  float k_scale = 1.0f;
  float v_scale = 1.0f;
  HeadScales k_scales, v_scales;  // optional further factors
  float soft_cap = 0.0f;          // score = cap * tanh(score / cap); 0 for none
  const float* sinks = nullptr;   // optional [num_qo_heads]: a logit that only adds to the sum
  Mask mask;
  Positions positions;
  Rotation rotation;              // inline RoPE, applied to q and k as they are read; not with FP8
  bool constant_indices = false;  // no kernel that may still be running writes the index arrays
  Bias bias;                      // optional

  ROPEWALK_INLINE int32_t GroupSize() const { return num_qo_heads / num_kv_heads; }

  // `token` counts through the whole batch.
  ROPEWALK_INLINE int64_t QueryOffset(int sequence, int token, int head) const {
    return q.Offset(token, head) + sequence * padding.q_gap;
  }
  ROPEWALK_INLINE int64_t OutOffset(int sequence, int token, int head) const {
    return out.Offset(token, head) + sequence * padding.out_gap;
  }
  ROPEWALK_INLINE float& Lse(int sequence, int token, int head) const {
    return lse.data[lse.Offset(token, head) + sequence * padding.lse_gap];
  }

  // Whether V is the leading features of K, as in MLA, so that one read serves both.
  ROPEWALK_INLINE bool ValuesAreKeys() const {
    return v.data == k.data && v.page_stride == k.page_stride && v.head_stride == k.head_stride &&
           v.slot_stride == k.slot_stride && v_dim <= qk_dim;
  }
  bool operator==(const AttentionParams&) const = default;
};

}  // namespace ropewalk
