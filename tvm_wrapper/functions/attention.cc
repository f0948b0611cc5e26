// ropewalk.ragged_attention, paged_attention and mla_attention.
#include <cmath>

#include "ropewalk/ops/rules.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/pages.h"

namespace ropewalk {
namespace {

using adapter::Call;
using adapter::Signature;

#define ROPEWALK_OPTIONS \
  "causal: bool, sm_scale: float?, window: int?, soft_cap: float?, sinks: float32[Hq]?"
#define ROPEWALK_OUTPUTS "out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]?"

constexpr Signature kRagged(
    "ragged_attention",
    "q: real[T,Hq,D], k: real[N,Hkv,D], v: real[N,Hkv,Dv], q_indptr: index[B+1], "
    "kv_indptr: index[B+1], " ROPEWALK_OPTIONS ", " ROPEWALK_OUTPUTS);
constexpr Signature kPaged(
    "paged_attention",
    "q: real[T,Hq,D], q_indptr: index[B+1], pages: stored[P,2,Hkv,S,D]|[P,Hkv,S,D], "
    "v_pages: stored[P,Hkv,S,Dv]?, " ROPEWALK_PAGE_TABLE ", " ROPEWALK_OPTIONS
    ", k_scale: float?, v_scale: float?, " ROPEWALK_OUTPUTS);
constexpr Signature kMla(
    "mla_attention",
    "q: real[T,Hq,D], q_indptr: index[B+1], pages: stored[P,S,D], " ROPEWALK_PAGE_TABLE
    ", " ROPEWALK_OPTIONS ", kv_scale: float?, " ROPEWALK_OUTPUTS);

struct Options {
  bool causal;
  std::optional<double> sm_scale;
  std::optional<int64_t> window;
  std::optional<double> soft_cap;
  const float* sinks;
};

// Everything but the keys and values.
template <const Signature& kSignature>
AttentionParams QueriesAndOutputs(const Call<kSignature>& call, const void* q, Indices q_indptr,
                                  const Options& options, void* out, float* lse) {
  if (options.window && *options.window < 1) {
    ops::Refuse("window is ", *options.window,
                ", expected at least 1 (it counts the token itself) or None");
  }
  const auto soft_cap = static_cast<float>(options.soft_cap.value_or(0));
  if (options.soft_cap && soft_cap <= 0) {
    ops::Refuse("soft_cap is ", *options.soft_cap, ", expected a float32 above 0 or None");
  }
  const int64_t window = Min<int64_t>(options.window.value_or(0), kMaxCount);
  return {.dtype = call["q"].dtype,
          .num_sequences = call.Size("B"),
          .num_tokens = call.Size("T"),
          .num_qo_heads = call.Size("Hq"),
          .qk_dim = call.Size("D"),
          .v_dim = call.Size("Dv"),
          .q = call["q"].AsRows(q),
          .q_indptr = q_indptr,
          .out = call["out"].AsRows(out),
          .lse = call["lse"].AsRows(lse),
          .sm_scale = static_cast<float>(options.sm_scale.value_or(1 / std::sqrt(call.Size("D")))),
          .soft_cap = soft_cap,
          .sinks = options.sinks,
          .mask = {.causal = options.causal, .window = static_cast<int32_t>(window)}};
}

void Ragged(const Call<kRagged>& call, const void* __restrict__ q, const void* __restrict__ k,
            const void* __restrict__ v, Indices q_indptr, Indices kv_indptr, bool causal,
            std::optional<double> sm_scale, std::optional<int64_t> window,
            std::optional<double> soft_cap, const float* __restrict__ sinks, void* __restrict__ out,
            float* __restrict__ lse) {
  AttentionParams p =
      QueriesAndOutputs(call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks}, out, lse);
  p.kv_dtype = p.dtype;
  p.num_kv_heads = call.Size("Hkv");
  p.k = call["k"].AsOnePage(k);
  p.v = call["v"].AsOnePage(v);
  p.table = {.num_pages = 1, .page_size = call.Size("N"), .indptr = kv_indptr};
  ops::Run(p, call.device());
}

void Paged(const Call<kPaged>& call, const void* __restrict__ q, Indices q_indptr,
           const void* __restrict__ pages, const void* __restrict__ v_pages, Indices page_indptr,
           Indices page_indices, Indices last_page_len, bool causal, std::optional<double> sm_scale,
           std::optional<int64_t> window, std::optional<double> soft_cap,
           const float* __restrict__ sinks, std::optional<double> k_scale,
           std::optional<double> v_scale, void* __restrict__ out, float* __restrict__ lse) {
  AttentionParams p =
      QueriesAndOutputs(call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks}, out, lse);
  p.kv_dtype = call["pages"].dtype;
  p.num_kv_heads = call.Size("Hkv");
  p.k = call["pages"].AsPages(pages);
  p.v = ValuePagesOf(call, pages, v_pages);
  p.table = PageTableOf(call, page_indptr, page_indices, last_page_len);
  p.k_scale = static_cast<float>(k_scale.value_or(1));
  p.v_scale = static_cast<float>(v_scale.value_or(1));
  ops::Run(p, call.device());
}

void Mla(const Call<kMla>& call, const void* __restrict__ q, Indices q_indptr,
         const void* __restrict__ pages, Indices page_indptr, Indices page_indices,
         Indices last_page_len, bool causal, std::optional<double> sm_scale,
         std::optional<int64_t> window, std::optional<double> soft_cap,
         const float* __restrict__ sinks, std::optional<double> kv_scale, void* __restrict__ out,
         float* __restrict__ lse) {
  AttentionParams p =
      QueriesAndOutputs(call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks}, out, lse);
  if (p.v_dim > p.qk_dim) {
    ops::Refuse("out has a value head size Dv of ", p.v_dim, ", expected at most D = ", p.qk_dim,
                ", since the values are the first features of the pages");
  }
  const auto scale = static_cast<float>(kv_scale.value_or(1));
  ops::CheckScale("kv_scale", scale);
  p.kv_dtype = call["pages"].dtype;
  p.num_kv_heads = 1;
  p.k = p.v = call["pages"].AsPages(pages);
  p.table = PageTableOf(call, page_indptr, page_indices, last_page_len);
  p.k_scale = p.v_scale = scale;
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kRagged>(Ragged);
  adapter::Register<kPaged>(Paged);
  adapter::Register<kMla>(Mla);
}

}  // namespace
}  // namespace ropewalk
