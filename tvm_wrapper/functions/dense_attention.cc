// ropewalk.dense_attention: a batch of sequences of one length, as imported models have it.
#include <cmath>

#include "ropewalk/core/limits.h"
#include "ropewalk/ops/even_indptr.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/rules.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk {
namespace {

using adapter::Layout;

constexpr adapter::Signature kDense(
    "dense_attention",
    "q: real[B,Q1,Q2,D], k: real[B,K1,K2,D], v: real[B,K1,K2,Dv], "
    "bias: mask[M2,M3]|[M1,M2,M3]|[M0,M1,M2,M3]?, heads_first: bool, causal: bool, "
    "sm_scale: float?, out: mut real[B,Q1,Q2,Dv]");

// The stride along which the bias meets dimension `axis` of the scores, [B, Hq, Sq, Sk].
int64_t BiasStride(const Layout& bias, int axis, int32_t size, const char* meaning) {
  axis -= 4 - bias.rank;
  if (axis < 0 || bias.sizes[axis] == 1) return 0;
  if (bias.sizes[axis] == size) return bias.strides[axis];
  ops::Refuse("bias has size ", bias.sizes[axis], " in dimension ", axis, ", expected 1 or ", size,
              " (the number of ", meaning, ")");
}

// The kernels know tokens and heads, but no batch. So one launch takes as many sequences as lie
// end to end along either, which is all of them unless the strides are unusual.
class Batch {
 public:
  Batch(const adapter::Call<kDense>& call, bool heads_first)
      : q_(call["q"]),
        k_(call["k"]),
        v_(call["v"]),
        bias_(call["bias"]),
        out_(call["out"]),
        token_axis_(heads_first ? 2 : 1),
        head_axis_(heads_first ? 1 : 2),
        as_heads_(!Continues(token_axis_)) {}

  int32_t queries() const { return q_.Size(token_axis_); }
  int32_t keys() const { return k_.Size(token_axis_); }

  // Needs sizes that the rules take for one sequence.
  int32_t MostInOneLaunch() const {
    const int64_t heads = q_.sizes[head_axis_];
    const int64_t most = kMaxCount / Max<int64_t>(Max<int64_t>(queries() * heads, keys()), 1);
    if (!as_heads_) return Min<int64_t>(most, kMaxSequences);
    // Split-KV of long keys follows the number of KV heads, which the batch must not change.
    constexpr int32_t kLongKeys = 8192;
    return Continues(head_axis_) && keys() <= kLongKeys ? Min(most, kMaxHeads / heads) : 1;
  }

  // Sequences `first` to `first + count`, without their indptrs and settings.
  AttentionParams Part(int32_t first, int32_t count) const {
    const int32_t sequences = as_heads_ ? 1 : count, copies = as_heads_ ? count : 1;
    const int32_t heads = q_.Size(head_axis_);
    AttentionParams p{.dtype = q_.dtype,
                      .kv_dtype = q_.dtype,
                      .num_sequences = sequences,
                      .num_tokens = sequences * queries(),
                      .num_qo_heads = copies * heads,
                      .num_kv_heads = copies * k_.Size(head_axis_),
                      .qk_dim = q_.Size(3),
                      .v_dim = v_.Size(3),
                      .q = {q_.Step(q_.data, 0, first), TokenStride(q_), HeadStride(q_)},
                      .k = {k_.Step(k_.data, 0, first), 0, HeadStride(k_), TokenStride(k_)},
                      .v = {v_.Step(v_.data, 0, first), 0, HeadStride(v_), TokenStride(v_)},
                      .table = {.num_pages = 1, .page_size = sequences * keys()},
                      .out = {out_.Step(out_.data, 0, first), TokenStride(out_), HeadStride(out_)}};
    if (!bias_) return p;
    const int64_t stride = BiasStride(bias_, 0, q_.Size(0), "sequences");
    const bool is_bool = bias_.element_bytes == 1;
    p.bias = {.data = static_cast<const char*>(bias_.data) + first * stride * bias_.element_bytes,
              .is_bool = is_bool,
              .dtype = bias_.dtype,
              .num_heads = heads,
              .sequence_stride = stride,
              .head_stride = BiasStride(bias_, 1, heads, "query heads"),
              .row_stride = BiasStride(bias_, 2, queries(), "queries"),
              .key_stride = BiasStride(bias_, 3, keys(), "keys")};
    return p;
  }

 private:
  // Whether each sequence begins where the last one's `axis` ends.
  bool Continues(int axis) const {
    for (const Layout* x : {&q_, &k_, &v_, &out_}) {
      if (x->sizes[0] > 1 && x->strides[0] != x->sizes[axis] * Stride(*x, axis)) return false;
    }
    return true;
  }

  // An axis of size 1 may as well step from one sequence to the next.
  static int64_t Stride(const Layout& x, int axis) {
    return x.strides[x.sizes[axis] == 1 ? 0 : axis];
  }
  int64_t TokenStride(const Layout& x) const { return Stride(x, token_axis_); }
  int64_t HeadStride(const Layout& x) const { return Stride(x, head_axis_); }

  const Layout &q_, &k_, &v_, &bias_, &out_;
  const int token_axis_, head_axis_;
  const bool as_heads_;
};

void Dense(const adapter::Call<kDense>& call, const void* __restrict__, const void* __restrict__,
           const void* __restrict__, const void* __restrict__, bool heads_first, bool causal,
           std::optional<double> sm_scale, void* __restrict__) {
  const Batch batch(call, heads_first);
  const int32_t size = call.Size("B");
  const auto part = [&](int32_t first, int32_t count) {
    AttentionParams p = batch.Part(first, count);
    p.sm_scale = static_cast<float>(sm_scale.value_or(1 / std::sqrt(call.Size("D"))));
    p.mask.causal = causal;
    return p;
  };
  if (batch.keys() > kMaxSequenceLength) {
    ops::Refuse("k has ", batch.keys(), " keys, expected at most the limit of ",
                kMaxSequenceLength);
  }
  // If the first two sequences are aligned, all are.
  ops::CheckRules(part(0, 1), call.device());
  if (size > 1) ops::CheckRules(part(1, 1), call.device());
  if (batch.queries() == 0) return;

  const int32_t step = batch.MostInOneLaunch();
  for (int32_t first = 0; first < size; first += step) {
    AttentionParams p = part(first, Min(step, size - first));
    const ops::EvenIndptr queries(p.num_sequences, batch.queries(), call.device());
    const ops::EvenIndptr keys(p.num_sequences, batch.keys(), call.device());
    p.q_indptr = queries.indices();
    p.table.indptr = keys.indices();
    ops::Launch(p, call.device());
  }
}

TVM_FFI_STATIC_INIT_BLOCK() { adapter::Register<kDense>(Dense); }

}  // namespace
}  // namespace ropewalk
