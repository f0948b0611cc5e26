// ropewalk.dense_attention: a padded batch, [B, H, S, D] or [B, S, H, D] with any strides.
#include "ropewalk/core/limits.h"
#include "ropewalk/ops/even_indptr.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/rules.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/attention_options.h"

namespace ropewalk {
namespace {

using adapter::Layout;

constexpr adapter::Signature kDense(
    "dense_attention",
    "q: real[B,Q1,Q2,D], k: real[B,K1,K2,D], v: real[B,K1,K2,Dv], " ROPEWALK_BIAS
    ", heads_first: bool, causal: bool, sm_scale: float?, " ROPEWALK_SCORE_OPTIONS
    ", out: mut real[B,Q1,Q2,Dv]; lse: mut float32[B,Q1,Q2]?, " ROPEWALK_MASK_OPTIONS
    ", q_lens: index[B]?, kv_starts: index[B]?, kv_lens: index[B]?");

Indices From(Indices indices, int32_t first) {
  if (!indices) return indices;
  indices.data = indices.Address(first);
  indices.size -= first;
  return indices;
}

class Batch {
 public:
  Batch(const adapter::Call<kDense>& call, bool heads_first, const AttentionOptions& options)
      : call_(call), token_axis_(heads_first ? 2 : 1), head_axis_(heads_first ? 1 : 2) {
    const Layout &q = call["q"], &k = call["k"];
    whole_ = {
        .dtype = q.dtype,
        .kv_dtype = q.dtype,
        .num_sequences = q.Size(0),
        .num_qo_heads = q.Size(head_axis_),
        .num_kv_heads = k.Size(head_axis_),
        .qk_dim = call.Size("D"),
        .v_dim = call.Size("Dv"),
        .least_tokens = call["q_lens"] ? 0 : queries(),
        .most_tokens = queries(),
        .padding = {.q_gap = Gap(q), .out_gap = Gap(call["out"]), .lse_gap = Gap(call["lse"])}};
    if (whole_.padding.q_gap || whole_.padding.out_gap) whole_.padding.tokens = queries();
    if ((options.sinks || call["alibi_slopes"]) && call.Size("Hq") != whole_.num_qo_heads) {
      ops::Refuse(options.sinks ? "sinks" : "alibi_slopes", " has ", call.Size("Hq"),
                  " heads, expected the ", whole_.num_qo_heads, " of q");
    }
    SetOptions(options, call["alibi_slopes"], call["bias"], whole_);
    BiasStride(call["bias"], 2, queries());
    BiasStride(call["bias"], 3, keys());
    if (keys() > kMaxSequenceLength) {
      ops::Refuse("k has ", keys(), " keys, expected at most the limit of ", kMaxSequenceLength);
    }
  }

  // Calls `run` with each part of the batch that fits one launch, which is usually all of it.
  void ForEachPart(void (*run)(const AttentionParams&, const ops::Device&)) const {
    const ops::Device& device = call_.device();
    ops::CheckRules(Part(0, 1), device);
    const int64_t largest = Max<int64_t>(int64_t{queries()} * whole_.num_qo_heads, keys());
    const auto most =
        static_cast<int32_t>(Min<int64_t>(kMaxCount / Max<int64_t>(largest, 1), kMaxSequences));
    for (int32_t first = 0; first < whole_.num_sequences; first += most) {
      AttentionParams p = Part(first, Min(most, whole_.num_sequences - first));
      const ops::EvenIndptr rows(p.num_sequences, queries(), device);
      const ops::EvenIndptr starts(p.num_sequences, p.table.paged ? 1 : keys(), device);
      p.q_indptr = rows.indices();
      (p.table.paged ? p.table.page_ids : p.table.indptr) = starts.indices();
      run(p, device);
    }
  }

 private:
  int32_t queries() const { return call_["q"].Size(token_axis_); }
  int32_t keys() const { return call_["k"].Size(token_axis_); }

  // A single token may as well step from one sequence to the next.
  int64_t TokenStride(const Layout& x) const {
    return x.strides[x.sizes[token_axis_] == 1 ? 0 : token_axis_];
  }
  int64_t Gap(const Layout& x) const {
    return x.sizes[0] > 1 ? x.strides[0] - x.sizes[token_axis_] * TokenStride(x) : 0;
  }

  template <class T>
  Rows<T> RowsFrom(const Layout& x, int32_t first) const {
    return {x.Step(static_cast<T*>(x.data), 0, first), TokenStride(x), x.strides[head_axis_]};
  }
  Pages<const void> PagesFrom(const Layout& x, int32_t first) const {
    return {x.Step(x.data, 0, first), x.strides[0], x.strides[head_axis_], TokenStride(x)};
  }

  // Sequences `first` to `first + count`, without the arrays that only count.
  AttentionParams Part(int32_t first, int32_t count) const {
    AttentionParams p = whole_;
    p.num_sequences = count;
    p.num_tokens = count * queries();
    p.q = RowsFrom<const void>(call_["q"], first);
    p.q_lens = From(call_["q_lens"].Row(0), first);
    p.k = PagesFrom(call_["k"], first);
    p.v = PagesFrom(call_["v"], first);
    p.out = RowsFrom<void>(call_["out"], first);
    p.lse = RowsFrom<float>(call_["lse"], first);
    // Keys that lie end to end are a ragged batch. Otherwise each sequence is a page.
    p.table = {.num_pages = 1, .page_size = count * keys()};
    if (call_["kv_starts"] || call_["kv_lens"] || Gap(call_["k"]) || Gap(call_["v"])) {
      p.table = {.paged = true,
                 .num_pages = count,
                 .page_size = keys(),
                 .last_page_len = From(call_["kv_lens"].Row(0), first),
                 .window_start = From(call_["kv_starts"].Row(0), first),
                 .row_pages = 1,
                 .row_stride = 1};
    }
    p.mask.spans = From(p.mask.spans, first * p.mask.spans_stride);
    if (p.bias.slopes) p.bias.slopes.data += p.bias.slopes.Offset(first, 0);
    if (p.bias.data) {
      p.bias.data = static_cast<const char*>(p.bias.data) +
                    p.bias.Offset(first, 0, 0) * call_["bias"].element_bytes;
    }
    return p;
  }

  const adapter::Call<kDense>& call_;
  const int token_axis_, head_axis_;
  AttentionParams whole_;
};

void Dense(const adapter::Call<kDense>& call, const void* __restrict__, const void* __restrict__,
           const void* __restrict__, const void* __restrict__, bool heads_first, bool causal,
           OptionalFloat sm_scale, OptionalInt window, OptionalFloat soft_cap,
           const float* __restrict__ sinks, void* __restrict__, float* __restrict__,
           OptionalInt window_right, OptionalInt chunk, const Layout& spans,
           const float* __restrict__, Indices, Indices, Indices) {
  const Batch batch(call, heads_first,
                    {causal, sm_scale, window, soft_cap, sinks, window_right, chunk, spans});
  batch.ForEachPart(ops::Check<AttentionParams>);
  batch.ForEachPart(ops::Launch<AttentionParams>);
}

TVM_FFI_STATIC_INIT_BLOCK() { adapter::Register<kDense>(Dense); }

}  // namespace
}  // namespace ropewalk
