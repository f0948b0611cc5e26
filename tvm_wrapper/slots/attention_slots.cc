// The slots that attend, and the merge of their results.
#include <stdexcept>
#include <string>

#include "tvm_wrapper/rope_scaling.h"
#include "tvm_wrapper/slots/slots.h"

namespace ropewalk::slots {
namespace {

using adapter::Call;
using adapter::Layout;
using adapter::Signature;

#define ROPEWALK_QUERIES "q: real[T,Hq,D], q_indptr: index[B+1], "
#define ROPEWALK_RAGGED_KEYS \
  "k: real[N,Hkv,D], v: real[N,Hkv,Dv], kv_indptr: index[B+1], q_pos: index[T], "
#define ROPEWALK_PAGED_KEYS                                                     \
  "pages: real[P,2,Hkv,S,D], page_indptr: index[B+1], page_indices: index[N], " \
  "length_info: index[B]|[3,B], k_pos0: index[B], "
#define ROPEWALK_OPTIONS "inline_rope: bool, rope_scale: float, rope_theta: float, sm_scale: float"

constexpr int32_t kLayerWindow = 1024;  // TVM's default

struct InlineRope {
  bool on = false;
  double scale = 1;
  double theta = 1e4;
};

void Attend(const SlotSettings& settings, AttentionParams& p, InlineRope rope,
            const ops::Device& device) {
  p.soft_cap = settings.soft_cap;
  if (settings.sm_scale) p.sm_scale = static_cast<float>(*settings.sm_scale);
  p.sm_scale *= static_cast<float>(settings.score_factor);
  if (!rope.on) return ops::Run(p, device);
  if (p.mask.tree_indptr) {
    throw std::invalid_argument("inline_rope is 1, expected 0: a tree's keys have no positions");
  }
  const auto frequencies =
      settings.frequencies
          ? settings.frequencies
          : FrequenciesFor(
                {.head_dim = p.qk_dim, .theta = rope.theta, .position_scale = rope.scale});
  p.rotation = frequencies->rotation();
  ops::Run(p, device);
}

// Everything but the keys.
template <const Signature& kSignature>
AttentionParams QueriesOf(const Call<kSignature>& call, const void* q, Indices q_indptr, void* out,
                          float* lse, double sm_scale) {
  AttentionParams p;
  p.dtype = p.kv_dtype = call["q"].dtype;
  p.num_sequences = call.Size("B");
  p.num_tokens = call["q"].Size(0);
  p.num_qo_heads = call.Size("Hq");
  p.qk_dim = call.Size("D");
  p.v_dim = call["out"].Size(2);
  p.q = call["q"].AsRows(q);
  p.q_indptr = q_indptr;
  p.out = call["out"].AsRows(out);
  p.lse = call["lse"].AsRows(lse);
  p.sm_scale = static_cast<float>(sm_scale);
  return p;
}

template <const Signature& kSignature>
void SetRaggedKeys(AttentionParams& p, const Call<kSignature>& call, const void* k, const void* v,
                   Indices kv_indptr) {
  p.num_kv_heads = call.Size("Hkv");
  p.k = call["k"].AsOnePage(k);
  p.v = call["v"].AsOnePage(v);
  p.table.num_pages = 1;
  p.table.page_size = call.Size("N");
  p.table.indptr = kv_indptr;
}

template <const Signature& kSignature>
void SetPagedKeys(AttentionParams& p, const Call<kSignature>& call, const void* pages,
                  Indices page_indptr, Indices page_indices) {
  const Layout& pool = call["pages"];
  const Layout& lengths = call["length_info"];
  p.num_kv_heads = pool.rank == 5 ? pool.Size(2) : 1;
  p.k = pool.AsPages(pages, 0);
  p.v = pool.AsPages(pages, 1);
  p.table.paged = true;
  p.table.num_pages = call.Size("P");
  p.table.page_size = call.Size("S");
  p.table.indptr = page_indptr;
  p.table.page_ids = page_indices;
  p.table.last_page_len = lengths.Row(0);
  if (lengths.rank == 1) return;
  p.table.window_start = lengths.Row(1);
  p.table.sink_tokens = lengths.Row(2);
}

void SetTree(AttentionParams& p, Indices tree_indptr, const Layout& tree) {
  p.mask.tree_indptr = tree_indptr;
  p.mask.tree_enter = tree.Column(0);
  p.mask.tree_leave = tree.Column(1);
}

constexpr Signature kRagged("ragged", ROPEWALK_QUERIES ROPEWALK_RAGGED_KEYS
                            "k_pos0: index[B], out: mut real[T,Hq,Dv], lse: mut float32[T,Hq], "
                            "causal: bool, " ROPEWALK_OPTIONS);

void Ragged(const SlotSettings& settings, const Call<kRagged>& call, const void* __restrict__ q,
            Indices q_indptr, const void* __restrict__ k, const void* __restrict__ v,
            Indices kv_indptr, Indices q_pos, Indices k_pos0, void* __restrict__ out,
            float* __restrict__ lse, bool causal, bool inline_rope, double rope_scale,
            double rope_theta, double sm_scale) {
  AttentionParams p = QueriesOf(call, q, q_indptr, out, lse, sm_scale);
  SetRaggedKeys(p, call, k, v, kv_indptr);
  p.positions = {q_pos, k_pos0};
  p.mask.causal = causal;
  Attend(settings, p, {inline_rope, rope_scale, rope_theta}, call.device());
}

constexpr Signature kTreeRagged(
    "tree_ragged", ROPEWALK_QUERIES ROPEWALK_RAGGED_KEYS
    "tree_indptr: index[B+1], tree: index[M,2], "
    "out: mut real[T,Hq,Dv], lse: mut float32[T,Hq], " ROPEWALK_OPTIONS);

void TreeRagged(const SlotSettings& settings, const Call<kTreeRagged>& call,
                const void* __restrict__ q, Indices q_indptr, const void* __restrict__ k,
                const void* __restrict__ v, Indices kv_indptr, Indices q_pos, Indices tree_indptr,
                const Layout& tree, void* __restrict__ out, float* __restrict__ lse,
                bool inline_rope, double rope_scale, double rope_theta, double sm_scale) {
  AttentionParams p = QueriesOf(call, q, q_indptr, out, lse, sm_scale);
  SetRaggedKeys(p, call, k, v, kv_indptr);
  SetTree(p, tree_indptr, tree);
  p.positions.queries = q_pos;
  Attend(settings, p, {inline_rope, rope_scale, rope_theta}, call.device());
}

constexpr char kPrefillText[] = ROPEWALK_QUERIES ROPEWALK_PAGED_KEYS
    "q_pos: index[T], out: mut real[T,Hq,D], lse: mut float32[T,Hq], "
    "causal: bool, " ROPEWALK_OPTIONS;
constexpr Signature kPrefill("prefill", kPrefillText);
constexpr Signature kPrefillSw("prefill_sw", kPrefillText);

template <const Signature& kSignature>
void Prefill(const SlotSettings& settings, const Call<kSignature>& call, const void* __restrict__ q,
             Indices q_indptr, const void* __restrict__ pages, Indices page_indptr,
             Indices page_indices, const Layout& /*length_info*/, Indices k_pos0, Indices q_pos,
             void* __restrict__ out, float* __restrict__ lse, bool causal, bool inline_rope,
             double rope_scale, double rope_theta, double sm_scale) {
  AttentionParams p = QueriesOf(call, q, q_indptr, out, lse, sm_scale);
  SetPagedKeys(p, call, pages, page_indptr, page_indices);
  p.positions = {q_pos, k_pos0};
  if (&kSignature == &kPrefillSw && causal) {
    // Here TVM's flag says that the keys are the window of a layer, just before the queries.
    p.mask = {.window = kLayerWindow, .by_position = true};
    p.positions = {.queries = q_pos, .keys_include_queries = false};
  } else {
    p.mask.causal = causal;
  }
  Attend(settings, p, {inline_rope, rope_scale, rope_theta}, call.device());
}

constexpr char kDecodeText[] =
    "q: real[B,Hq,D], " ROPEWALK_PAGED_KEYS
    "q_pos: index[B], out: mut real[B,Hq,D], lse: mut float32[B,Hq], " ROPEWALK_OPTIONS;
constexpr Signature kDecode("decode", kDecodeText);
constexpr Signature kDecodeSw("decode_sw", kDecodeText);

template <const Signature& kSignature>
void Decode(const SlotSettings& settings, const Call<kSignature>& call, const void* __restrict__ q,
            const void* __restrict__ pages, Indices page_indptr, Indices page_indices,
            const Layout& /*length_info*/, Indices k_pos0, Indices q_pos, void* __restrict__ out,
            float* __restrict__ lse, bool inline_rope, double rope_scale, double rope_theta,
            double sm_scale) {
  AttentionParams p = QueriesOf(call, q, {}, out, lse, sm_scale);
  SetPagedKeys(p, call, pages, page_indptr, page_indices);
  p.positions = {q_pos, k_pos0};
  Attend(settings, p, {inline_rope, rope_scale, rope_theta}, call.device());
}

constexpr Signature kTreePaged(
    "tree_paged", ROPEWALK_QUERIES ROPEWALK_PAGED_KEYS
    "q_pos: index[T], out: mut real[T,Hq,D], lse: mut float32[T,Hq], " ROPEWALK_OPTIONS
    ", tree_indptr: index[B+1], tree: index[M,2]");

void TreePaged(const SlotSettings& settings, const Call<kTreePaged>& call,
               const void* __restrict__ q, Indices q_indptr, const void* __restrict__ pages,
               Indices page_indptr, Indices page_indices, const Layout& /*length_info*/,
               Indices k_pos0, Indices q_pos, void* __restrict__ out, float* __restrict__ lse,
               bool inline_rope, double rope_scale, double rope_theta, double sm_scale,
               Indices tree_indptr, const Layout& tree) {
  AttentionParams p = QueriesOf(call, q, q_indptr, out, lse, sm_scale);
  SetPagedKeys(p, call, pages, page_indptr, page_indices);
  SetTree(p, tree_indptr, tree);
  p.positions = {q_pos, k_pos0};
  Attend(settings, p, {inline_rope, rope_scale, rope_theta}, call.device());
}

constexpr Signature kMla("mla", ROPEWALK_QUERIES
                         "pages: real[P,S,D], page_indptr: index[B+1], page_indices: index[N], "
                         "length_info: index[B], out: mut real[T,Hq,Dv], lse: mut float32[T,Hq], "
                         "causal: bool, sm_scale: float");

void Mla(const SlotSettings& settings, const Call<kMla>& call, const void* __restrict__ q,
         Indices q_indptr, const void* __restrict__ pages, Indices page_indptr,
         Indices page_indices, Indices /*length_info*/, void* __restrict__ out,
         float* __restrict__ lse, bool causal, double sm_scale) {
  AttentionParams p = QueriesOf(call, q, q_indptr, out, lse, sm_scale);
  if (p.v_dim > p.qk_dim) {
    throw std::invalid_argument("out has " + std::to_string(p.v_dim) +
                                " features, expected at most the " + std::to_string(p.qk_dim) +
                                " of pages");
  }
  SetPagedKeys(p, call, pages, page_indptr, page_indices);
  p.mask.causal = causal;
  Attend(settings, p, {}, call.device());
}

constexpr Signature kMerge("merge",
                           "out: mut real[T,H,D], lse: mut float32[T,H], other: real[T,H,D], "
                           "other_lse: float32[T,H]");

void Merge(const SlotSettings&, const Call<kMerge>& call, void* __restrict__ out,
           float* __restrict__ lse, const void* __restrict__ other,
           const float* __restrict__ other_lse) {
  const MergeParams p{.dtype = call["out"].dtype,
                      .num_tokens = call.Size("T"),
                      .num_heads = call.Size("H"),
                      .head_dim = call.Size("D"),
                      .a = call["out"].AsRows<const void>(out),
                      .b = call["other"].AsRows(other),
                      .a_lse = call["lse"].AsRows<const float>(lse),
                      .b_lse = call["other_lse"].AsRows(other_lse),
                      .out = call["out"].AsRows(out),
                      .out_lse = call["lse"].AsRows(lse)};
  ops::Run(p, call.device());
}

}  // namespace

void Slots::BindAttentionSlots() {
  Bind<kRagged>(Ragged);
  Bind<kTreeRagged>(TreeRagged);
  Bind<kPrefill>(Prefill<kPrefill>);
  Bind<kPrefillSw>(Prefill<kPrefillSw>);
  Bind<kDecode>(Decode<kDecode>);
  Bind<kDecodeSw>(Decode<kDecodeSw>);
  Bind<kTreePaged>(TreePaged);
  Bind<kMla>(Mla);
  Bind<kMerge>(Merge);
}

}  // namespace ropewalk::slots
