#include "ropewalk/ops/rules.h"

#include <cmath>
#include <initializer_list>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"
#include "ropewalk/ops/refuse.h"

namespace ropewalk::ops {
namespace {

void CheckRange(const char* what, int64_t value, int64_t low, int64_t limit) {
  if (value < low) Refuse(what, " is ", value, ", expected at least ", low);
  if (value > limit) Refuse(what, " is ", value, ", expected at most the limit of ", limit);
}

void CheckTokens(int64_t tokens, int64_t heads) {
  CheckRange("the number of tokens", tokens, 0, kMaxCount);
  CheckRange("the number of tokens times heads", tokens * heads, 0, kMaxCount);
}

void CheckRotation(const Rotation& rotation, int head_dim) {
  if (rotation.dim < 0 || rotation.dim % 2 != 0 || rotation.dim > head_dim) {
    Refuse("rotary_dim is ", rotation.dim, ", expected an even width of at most the head size ",
           head_dim);
  }
  CheckRange("rotary_dim", rotation.dim, 0, kMaxRotaryDim);
}

void CheckPool(int num_pages, int page_size) {
  CheckRange("the number of pages", num_pages, 0, kMaxCount);
  CheckRange("the page size", page_size, 1, kMaxPageSize);
}

void CheckPool(const SlotPool& pool) {
  CheckPool(pool.num_pages, pool.page_size);
  CheckRange("the number of heads", pool.num_heads, 1, 2 * kMaxHeads);
  CheckRange("the head size D", pool.head_dim, 1, kMaxCount);
}

void CheckHeadDim(const char* what, int dim, int limit) {
  if (dim > 0 && dim % kHeadDimStep == 0 && dim <= limit) return;
  Refuse(what, " is ", dim, ", expected a multiple of ", kHeadDimStep, " up to ", limit);
}

void CheckHeads(const AttentionParams& p) {
  CheckRange("the number of query heads Hq", p.num_qo_heads, 1, kMaxHeads);
  CheckRange("the number of KV heads Hkv", p.num_kv_heads, 1, kMaxHeads);
  if (p.num_qo_heads % p.num_kv_heads != 0) {
    Refuse("q has ", p.num_qo_heads, " heads, expected a multiple of the ", p.num_kv_heads,
           " KV heads");
  }
  CheckHeadDim("the head size D", p.qk_dim, kMaxLatentKeyDim);
  CheckHeadDim("the value head size Dv", p.v_dim, kMaxHeadDim);
}

void CheckAlignment(const char* name, const void* data, DType dtype,
                    std::initializer_list<int64_t> strides, int elements = cuda::kRowAlignment) {
  const int bytes = elements * ByteSize(dtype);
  if (reinterpret_cast<uintptr_t>(data) & (bytes - 1)) {
    Refuse(name, " starts at address ", data, ", expected one aligned to ", bytes,
           " bytes on CUDA");
  }
  for (const int64_t stride : strides) {
    if ((stride & (elements - 1)) == 0) continue;
    Refuse(name, " has a stride of ", stride, ", expected rows aligned to ", elements,
           " elements on CUDA");
  }
}

void CheckAlignment(const AttentionParams& p) {
  const Padding& padding = p.padding;
  const bool pages = !p.table.IsOnePageEach();
  CheckAlignment(
      "q", p.q.data, p.dtype,
      {p.q.token_stride, p.q.head_stride, padding.q_gap + padding.tokens * p.q.token_stride});
  CheckAlignment(pages ? "pages" : "k", p.k.data, p.kv_dtype,
                 {p.k.page_stride, p.k.head_stride, p.k.slot_stride});
  CheckAlignment(pages ? "pages (values)" : "v", p.v.data, p.kv_dtype,
                 {p.v.page_stride, p.v.head_stride, p.v.slot_stride});
  CheckAlignment("out", p.out.data, p.dtype,
                 {p.out.token_stride, p.out.head_stride,
                  padding.out_gap + padding.tokens * p.out.token_stride});
}

void CheckNorm(const Norm& norm) {
  if (!(norm.eps >= 0 && std::isfinite(norm.eps))) {
    Refuse("eps is ", norm.eps, " in float32, expected a finite number of at least 0");
  }
  if (!std::isfinite(norm.weight_offset)) {
    Refuse("weight_offset is ", norm.weight_offset, " in float32, expected a finite number");
  }
}

void CheckMatrix(int rows, const char* features, int size) {
  CheckRange("the number of rows", rows, 0, kMaxCount);
  CheckRange(features, size, 1, kMaxCount);
}

void CheckAlignment(const LinearParams& p) {
  constexpr const char* kWeights[kMaxProjections] = {"weight", "weight1", "weight2"};
  if (p.in_features % 8 != 0) {
    Refuse("the number of input features K is ", p.in_features,
           ", expected a multiple of 8 on CUDA");
  }
  const auto check = [&](const char* name, const Matrix<const void>& matrix, int rows) {
    CheckAlignment(name, matrix.data, p.dtype, {matrix.row_stride}, 16 / ByteSize(p.dtype));
    if (rows <= 1 || matrix.row_stride >= p.in_features) return;
    Refuse(name, " has a stride of ", matrix.row_stride, ", expected at least K = ", p.in_features,
           " on CUDA");
  };
  check("x", p.x, p.num_rows);
  for (int i = 0; i < p.num_projections; ++i) {
    check(kWeights[i], p.projections[i].weight, p.projections[i].out_features);
  }
}

}  // namespace

void CheckScale(const char* name, float scale) {
  if (scale > 0 && std::isnormal(scale)) return;
  Refuse(name, " is ", scale, " in float32, expected a finite number above 0");
}

void CheckRules(const AttentionParams& p, const Device& device) {
  CheckHeads(p);
  CheckTokens(p.num_tokens, p.num_qo_heads);
  CheckRange("the number of sequences", p.num_sequences, 0, kMaxSequences);
  if (p.table.row_pages == 1) {
    CheckRange("the number of keys", p.table.page_size, 0, kMaxSequenceLength);
  } else if (p.table.paged) {
    CheckPool(p.table.num_pages, p.table.page_size);
  }
  const bool fp8 = IsFp8(p.kv_dtype);
  if (fp8 && p.dtype == DType::kFloat32) {
    Refuse("q has dtype float32, expected float16 or bfloat16 with FP8 pages");
  }
  if (!std::isfinite(p.sm_scale)) {
    Refuse("sm_scale is ", p.sm_scale, " in float32, expected a finite number");
  }
  CheckScale("k_scale", p.k_scale);
  CheckScale("v_scale", p.v_scale);
  if (p.soft_cap != 0) CheckScale("soft_cap", p.soft_cap);
  CheckRange("window", p.mask.window, 0, INT32_MAX);
  CheckRotation(p.rotation, p.qk_dim);
  if (p.rotation.dim > 0 && (fp8 || Max(p.qk_dim, p.v_dim) > kMaxInlineRopeDim)) {
    Refuse("inline RoPE was asked for, expected it only without FP8 pages and with heads of up to ",
           kMaxInlineRopeDim);
  }
  if (device.is_cuda) CheckAlignment(p);
}

void CheckSections(const Sections& sections, int rotary_dim) {
  using enum Sections::Order;
  if (sections.order == kUnsupported) {
    Refuse(
        "this model_type gives the two features of a pair different axes, which is not supported");
  }
  CheckRange("the length of mrope_section", sections.axes, 2, kMaxAxes);
  const auto [first, second, third] = sections.pairs;
  if (sections.order != kInterleaved && first + second + third != rotary_dim / 2) {
    Refuse("mrope_section adds up to ", first + second + third, ", expected the ", rotary_dim / 2,
           " rotated pairs");
  }
  if (sections.order == kSpatialFirst && (sections.axes != 3 || first != second)) {
    Refuse("mrope_section is another list, expected height and width alike, and then time");
  }
}

void CheckRules(const RopeParams& p, const Device&) {
  CheckRange("the number of query heads Hq", p.num_qo_heads, 0, kMaxHeads);
  CheckRange("the number of KV heads Hkv", p.num_kv_heads, 0, kMaxHeads);
  CheckRange("the head size D", p.head_dim, 1, kMaxCount);
  CheckTokens(p.num_tokens, Max(p.num_qo_heads, p.num_kv_heads));
  CheckRotation(p.rotation, p.head_dim);
  if (p.request_indptr) {
    CheckRange("the number of sequences", p.request_indptr.size - 1, 0, kMaxSequences);
  }
  CheckNorm({.eps = p.norm.eps, .weight_offset = p.norm.weight_offset});
  if (p.sections.axes > 1) CheckSections(p.sections, p.rotation.dim);
  if (!p.cache.k) return;
  CheckPool(p.cache.table.num_pages, p.cache.table.page_size);
  CheckScale("k_scale", p.cache.k_scale);
  CheckScale("v_scale", p.cache.v_scale);
  if (IsFp8(p.cache.dtype)) return;
  constexpr const char* kExpected =
      ", expected no scales for a cache that is not float8_e4m3fn or float8_e5m2";
  if (p.cache.k_scale != 1 || p.cache.v_scale != 1) {
    Refuse("k_scale is ", p.cache.k_scale, " and v_scale ", p.cache.v_scale, kExpected);
  }
  if (p.cache.k_scales || p.cache.v_scales) {
    Refuse(p.cache.k_scales ? "k_scale" : "v_scale", " is a tensor", kExpected);
  }
}

void CheckRules(const MergeParams& p, const Device&) {
  CheckRange("the number of heads", p.num_heads, 0, kMaxHeads);
  CheckRange("the head size D", p.head_dim, 1, kMaxCount);
  CheckTokens(p.num_tokens, p.num_heads);
}

void CheckRules(const CopyPageParams& p, const Device&) { CheckPool(p.pool); }

void CheckRules(const MoveSlotsParams& p, const Device&) {
  CheckPool(p.pool);
  CheckRange("the number of sequences", p.indptr.size - 1, 0, kMaxSequences);
}

void CheckRules(const GatherSlotsParams& p, const Device&) {
  CheckPool(p.pool);
  CheckTokens(p.slots.size, p.pool.num_heads);
}

void CheckRules(const NormParams& p, const Device&) {
  CheckMatrix(p.num_rows, "the number of features K", p.num_features);
  if (p.norm.kind == NormKind::kNone) Refuse("norm is None, expected 'rms' or 'layer'");
  CheckNorm(p.norm);
}

void CheckRules(const GateParams& p, const Device&) {
  CheckMatrix(p.num_rows, "the number of features N", p.num_features);
}

void CheckRules(const LinearParams& p, const Device& device) {
  CheckMatrix(p.num_rows, "the number of input features K", p.in_features);
  CheckNorm(p.norm);
  CheckRange("the number of weights", p.num_projections, 1, kMaxProjections);
  int64_t total = 0;
  for (int i = 0; i < p.num_projections; ++i) {
    CheckRange("the number of rows of a weight", p.projections[i].out_features, 1, kMaxCount);
    total += p.projections[i].out_features;
  }
  CheckRange("the number of rows of all weights", total, 1, kMaxCount);
  if (p.weight_dtype != p.dtype && (device.is_cuda || p.dtype != DType::kFloat32)) {
    Refuse("weight has another dtype than x, expected that only under float32 on the CPU");
  }
  if (p.gated && (p.num_projections != 2 || total != 2 * int64_t{p.projections[0].out_features})) {
    Refuse("gated is set, expected one weight of two halves, or two weights of one shape");
  }
  if (device.is_cuda) CheckAlignment(p);
}

void CheckRules(const SampleParams& p, const Device&) {
  CheckMatrix(p.num_rows, "the vocabulary size V", p.vocab_size);
  if (p.temperature != 0 && !(p.temperature > 0 && std::isnormal(p.temperature))) {
    Refuse("temperature is ", p.temperature, " in float32, expected 0 or a normal number above 0");
  }
  CheckRange("top_k", p.top_k, 0, kMaxCount);
  if (!(p.top_p > 0 && p.top_p <= 1)) {
    Refuse("top_p is ", p.top_p, " in float32, expected a number above 0 and at most 1");
  }
}

}  // namespace ropewalk::ops
