// The arguments that shape the scores and the mask, which all attention functions share.
#pragma once

#include <optional>

#include "ropewalk/core/attention_params.h"
#include "tvm_wrapper/adapter/bind.h"

#define ROPEWALK_SCORE_OPTIONS "window: int?, soft_cap: float?, sinks: float32[Hq]?"
#define ROPEWALK_MASK_OPTIONS \
  "window_right: int?, chunk: int?, spans: index[B,R,2]?, alibi_slopes: float32[Hq]|[B,Hq]?"
#define ROPEWALK_BIAS "bias: mask[M2,M3]|[M1,M2,M3]|[M0,M1,M2,M3]?"

namespace ropewalk {

using OptionalInt = std::optional<int64_t>;
using OptionalFloat = std::optional<double>;

struct AttentionOptions {
  bool causal;
  OptionalFloat sm_scale;
  OptionalInt window;
  OptionalFloat soft_cap;
  const float* sinks;
  OptionalInt window_right;
  OptionalInt chunk;
  const adapter::Layout& spans;
};

// Needs the sizes of `p`.
void SetOptions(const AttentionOptions& options, const adapter::Layout& slopes,
                const adapter::Layout& bias, AttentionParams& p);

// The stride along which the bias meets dimension `axis` of the scores, [B, Hq, rows, keys].
// Refuses a bias that has neither 1 nor `size` there.
int64_t BiasStride(const adapter::Layout& bias, int axis, int32_t size);

}  // namespace ropewalk
