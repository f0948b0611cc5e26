// ropewalk.ragged_attention, paged_attention and mla_attention.
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/attention_options.h"
#include "tvm_wrapper/functions/pages.h"

namespace ropewalk {
namespace {

using adapter::Call;
using adapter::Layout;
using adapter::Signature;

#define ROPEWALK_OPTIONS "causal: bool, sm_scale: float?, " ROPEWALK_SCORE_OPTIONS
#define ROPEWALK_OUTPUTS_AND_MASKS \
  "out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]?; " ROPEWALK_MASK_OPTIONS ", " ROPEWALK_BIAS

constexpr Signature kRagged(
    "ragged_attention",
    "q: real[T,Hq,D], k: real[N,Hkv,D], v: real[N,Hkv,Dv], q_indptr: index[B+1], "
    "kv_indptr: index[B+1], " ROPEWALK_OPTIONS ", " ROPEWALK_OUTPUTS_AND_MASKS);
constexpr Signature kPaged(
    "paged_attention",
    "q: real[T,Hq,D], q_indptr: index[B+1]?, pages: stored[P,2,Hkv,S,D]|[P,Hkv,S,D], "
    "v_pages: stored[P,Hkv,S,Dv]?, " ROPEWALK_PAGE_TABLE ", " ROPEWALK_OPTIONS
    ", k_scale: float?, v_scale: float?, " ROPEWALK_OUTPUTS_AND_MASKS ", " ROPEWALK_BLOCK_TABLE
    ", kv_starts: index[B]?, " ROPEWALK_HEAD_SCALES);
constexpr Signature kMla(
    "mla_attention",
    "q: real[T,Hq,D], q_indptr: index[B+1]?, pages: stored[P,S,D], " ROPEWALK_PAGE_TABLE
    ", " ROPEWALK_OPTIONS ", kv_scale: float?, " ROPEWALK_OUTPUTS_AND_MASKS
    ", " ROPEWALK_BLOCK_TABLE ", kv_scales: float32[1]?");

// Everything but the keys and values.
template <const Signature& kSignature>
AttentionParams QueriesAndOutputs(const Call<kSignature>& call, const void* q, Indices q_indptr,
                                  const AttentionOptions& options, void* out, float* lse) {
  if (!q_indptr) CheckOneTokenEach(call, "q_indptr");
  AttentionParams p{.dtype = call["q"].dtype,
                    .num_sequences = call.Size("B"),
                    .num_tokens = call.Size("T"),
                    .num_qo_heads = call.Size("Hq"),
                    .qk_dim = call.Size("D"),
                    .v_dim = call.Size("Dv"),
                    .q = call["q"].AsRows(q),
                    .q_indptr = q_indptr,
                    .out = call["out"].AsRows(out),
                    .lse = call["lse"].AsRows(lse)};
  SetOptions(options, call["alibi_slopes"], call["bias"], p);
  return p;
}

void Ragged(const Call<kRagged>& call, const void* __restrict__ q, const void* __restrict__ k,
            const void* __restrict__ v, Indices q_indptr, Indices kv_indptr, bool causal,
            OptionalFloat sm_scale, OptionalInt window, OptionalFloat soft_cap,
            const float* __restrict__ sinks, void* __restrict__ out, float* __restrict__ lse,
            OptionalInt window_right, OptionalInt chunk, const Layout& spans,
            const float* __restrict__, const void* __restrict__) {
  AttentionParams p = QueriesAndOutputs(
      call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks, window_right, chunk, spans},
      out, lse);
  p.kv_dtype = p.dtype;
  p.num_kv_heads = call.Size("Hkv");
  p.k = call["k"].AsOnePage(k);
  p.v = call["v"].AsOnePage(v);
  p.table = {.num_pages = 1, .page_size = call.Size("N"), .indptr = kv_indptr};
  ops::Run(p, call.device());
}

void Paged(const Call<kPaged>& call, const void* __restrict__ q, Indices q_indptr,
           const void* __restrict__ pages, const void* __restrict__ v_pages, Indices, Indices,
           Indices, bool causal, OptionalFloat sm_scale, OptionalInt window, OptionalFloat soft_cap,
           const float* __restrict__ sinks, OptionalFloat k_scale, OptionalFloat v_scale,
           void* __restrict__ out, float* __restrict__ lse, OptionalInt window_right,
           OptionalInt chunk, const Layout& spans, const float* __restrict__,
           const void* __restrict__, const Layout& block_table, Indices, Indices kv_starts,
           const float* __restrict__, const float* __restrict__) {
  const PageTable table = PageTableOf(call);
  if (kv_starts && !block_table)
    ops::Refuse("kv_starts is given, expected it only with block_table");
  AttentionParams p = QueriesAndOutputs(
      call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks, window_right, chunk, spans},
      out, lse);
  p.kv_dtype = call["pages"].dtype;
  p.num_kv_heads = call.Size("Hkv");
  p.k = call["pages"].AsPages(pages);
  p.v = ValuePagesOf(call, pages, v_pages);
  p.table = table;
  p.table.window_start = kv_starts;
  p.k_scale = static_cast<float>(k_scale.value_or(1));
  p.v_scale = static_cast<float>(v_scale.value_or(1));
  p.k_scales = HeadScalesOf("k_scales", call["k_scales"], p.num_kv_heads, call.device());
  p.v_scales = HeadScalesOf("v_scales", call["v_scales"], p.num_kv_heads, call.device());
  ops::Run(p, call.device());
}

void Mla(const Call<kMla>& call, const void* __restrict__ q, Indices q_indptr,
         const void* __restrict__ pages, Indices, Indices, Indices, bool causal,
         OptionalFloat sm_scale, OptionalInt window, OptionalFloat soft_cap,
         const float* __restrict__ sinks, OptionalFloat kv_scale, void* __restrict__ out,
         float* __restrict__ lse, OptionalInt window_right, OptionalInt chunk, const Layout& spans,
         const float* __restrict__, const void* __restrict__, const Layout&, Indices,
         const float* __restrict__) {
  const PageTable table = PageTableOf(call);
  AttentionParams p = QueriesAndOutputs(
      call, q, q_indptr, {causal, sm_scale, window, soft_cap, sinks, window_right, chunk, spans},
      out, lse);
  if (p.v_dim > p.qk_dim) {
    ops::Refuse("out has a value head size Dv of ", p.v_dim, ", expected at most D = ", p.qk_dim,
                ", since the values are the first features of the pages");
  }
  const auto scale = static_cast<float>(kv_scale.value_or(1));
  ops::CheckScale("kv_scale", scale);
  p.kv_dtype = call["pages"].dtype;
  p.num_kv_heads = 1;
  p.k = p.v = call["pages"].AsPages(pages);
  p.table = table;
  p.k_scale = p.v_scale = scale;
  p.k_scales = p.v_scales = HeadScalesOf("kv_scales", call["kv_scales"], 1, call.device());
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kRagged>(Ragged);
  adapter::Register<kPaged>(Paged);
  adapter::Register<kMla>(Mla);
}

}  // namespace
}  // namespace ropewalk
