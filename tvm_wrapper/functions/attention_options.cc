#include "tvm_wrapper/functions/attention_options.h"

#include <cmath>

#include "tvm_wrapper/functions/pages.h"

namespace ropewalk {
namespace {

using adapter::Layout;

// None and -1 both mean no limit, the latter as in FlashAttention and FlashInfer.
OptionalInt SideOfWindow(const char* name, OptionalInt size, int least, const char* meaning) {
  if (!size || *size == -1) return {};
  if (*size < least) {
    ops::Refuse(name, " is ", *size, ", expected at least ", least, " (it counts ", meaning,
                "), or None or -1 for no limit");
  }
  return Min<int64_t>(*size, kMaxCount);
}

Mask MaskOf(const AttentionOptions& options) {
  const OptionalInt left = SideOfWindow("window", options.window, 1, "the token itself");
  const OptionalInt right =
      SideOfWindow("window_right", options.window_right, 0, "the keys after the token");
  if (options.causal && right > 0) {
    ops::Refuse("window_right is ", *right, " and causal is set, expected causal=False");
  }
  if (options.chunk.value_or(0) < 0) {
    ops::Refuse("chunk is ", *options.chunk, ", expected at least 1, or None or 0 for no chunks");
  }
  Mask mask{.causal = options.causal || right,
            .window = static_cast<int32_t>(left.value_or(0)),
            .lookahead = static_cast<int32_t>(Min<int64_t>(right.value_or(0), kMaxCount - 1)),
            .chunk = static_cast<int32_t>(Min<int64_t>(options.chunk.value_or(0), kMaxCount))};
  if (mask.chunk > 0) mask.window = left ? Min(mask.window, mask.chunk) : mask.chunk;
  if (const Layout& spans = options.spans) {
    if (!mask.causal) ops::Refuse("spans is given and causal is not set, expected causal=True");
    mask.spans = FlatIndices("spans", spans, 2 * spans.sizes[1]);
    mask.spans_stride = static_cast<int32_t>(spans.strides[0]);
    mask.num_spans = spans.Size(1);
  }
  return mask;
}

Bias BiasOf(const Layout& bias, const AttentionParams& p) {
  if (!bias) return {};
  const int32_t rows = bias.Size(bias.rank - 2), slots = bias.Size(bias.rank - 1);
  return {.data = rows > 0 && slots > 0 ? bias.data : nullptr,
          .is_bool = bias.element_bytes == 1,
          .dtype = bias.dtype,
          .num_rows = rows,
          .num_slots = slots,
          .sequence_stride = BiasStride(bias, 0, p.num_sequences),
          .head_stride = BiasStride(bias, 1, p.num_qo_heads),
          .row_stride = BiasStride(bias, 2, rows)};
}

}  // namespace

int64_t BiasStride(const Layout& bias, int axis, int32_t size) {
  constexpr const char* kMeanings[] = {"sequences", "query heads", "queries", "keys"};
  const int own = axis - (4 - bias.rank);
  if (own < 0 || bias.sizes[own] == 1) return 0;
  if (bias.sizes[own] == size) return bias.strides[own];
  ops::Refuse("bias has size ", bias.sizes[own], " in dimension ", own, ", expected 1 or ", size,
              " (the number of ", kMeanings[axis], ")");
}

void SetOptions(const AttentionOptions& options, const Layout& slopes, const Layout& bias,
                AttentionParams& p) {
  p.sm_scale = static_cast<float>(options.sm_scale.value_or(1 / std::sqrt(p.qk_dim)));
  p.soft_cap = static_cast<float>(options.soft_cap.value_or(0));
  if (options.soft_cap.value_or(0) != 0 && p.soft_cap <= 0) {
    ops::Refuse("soft_cap is ", *options.soft_cap,
                ", expected a float32 above 0, or None or 0 for no cap");
  }
  p.sinks = options.sinks;
  p.mask = MaskOf(options);
  p.bias = BiasOf(bias, p);
  if (!slopes) return;
  p.bias.slopes = {static_cast<const float*>(slopes.data), slopes.rank == 2 ? slopes.strides[0] : 0,
                   slopes.strides[slopes.rank - 1]};
}

}  // namespace ropewalk
