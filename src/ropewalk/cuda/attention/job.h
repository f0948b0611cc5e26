// What every attention kernel is given, and which kernel serves which sequence.
#pragma once

#include <cstdint>

#include "ropewalk/core/mask.h"
#include "ropewalk/cuda/attention/scheduler/kv_splits.h"
#include "ropewalk/cuda/primitives/divisor.h"
#include "ropewalk/cuda/primitives/fp8_format.h"

namespace ropewalk::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;

// How a dot product becomes a base-2 logit: score = Shape(dot), logit = score * scale_log2.
struct ScoreRule {
  // Without it a score is the dot product itself, which saves a multiplication for each.
  bool shaped = false;
  float factor = 1.0f;
  float cap = 0.0f;
  float scale_log2 = 1.0f;  // positive

  static ScoreRule Of(const AttentionParams& p) {
    const float scale = p.sm_scale * p.k_scale;
    const float cap = Min(p.soft_cap, 1e30f);  // a larger one changes no score either
    if (cap > 0 && p.bias) return {true, scale / cap, cap, kLog2E};
    // With nothing to add to a score, the cap can wait for the scale.
    if (cap > 0) return {true, scale / cap, 1.0f, cap * kLog2E};
    if (scale < 1e-30f || p.bias || p.k_scales) return {true, scale, 0.0f, kLog2E};
    return {false, 1.0f, 0.0f, scale * kLog2E};
  }
};

// PackGQA: the query heads that share a KV head are rows of one tile. Packed row r of a sequence is
// head r % group of token r / group.
struct AttentionJob {
  AttentionParams params;  // `rotation.turns` is in device memory
  ScoreRule scores;
  Divisor group;
  Fp8Format fp8;
  int32_t max_decode_tokens = 0;
  int32_t max_decode_keys = kMaxCount;
  int32_t max_long_decode_tokens = 0;  // of a sequence with more keys than that
  SplitRule split_rule;                // of the other sequences
  Divisor page_size = Divisor::Of(Max(params.table.page_size, 1));
  bool values_are_keys = params.ValuesAreKeys();
};

// The host sees no lengths, but no `sequences` sequences have more keys in the table than this.
inline int32_t MostKeys(const PageTable& table, int sequences) {
  const int64_t listed = table.indptr ? table.page_ids.size : int64_t{sequences} * table.row_pages;
  const int64_t pages = table.paged ? Min<int64_t>(listed, kMaxCount) : 1;
  return static_cast<int32_t>(Min<int64_t>(pages * table.page_size, kMaxCount));
}

// These two are likely, but not sure: the index arrays may share out tokens and keys unevenly.
inline bool HasOneTokenEach(const AttentionParams& p) { return p.num_tokens <= p.num_sequences; }
inline bool HasOnlyPrompts(const AttentionParams& p) {
  return MostKeys(p.table, p.num_sequences) / 2 < p.num_tokens;
}

// The choice looks at the sequence alone, so its bits do not depend on the batch.
ROPEWALK_INLINE bool TakesDecodeKernel(const AttentionJob& job, int tokens, int keys = 0) {
  return tokens <=
         (keys <= job.max_decode_keys ? job.max_decode_tokens : job.max_long_decode_tokens);
}

}  // namespace ropewalk::cuda
