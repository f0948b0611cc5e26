// A layer's calls. Each stores first and then attends to the pages alone, so a sequence meets the
// same kernels in any batch. None allocates, copies or waits.
#include "ropewalk/cuda/backend.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/rules.h"
#include "tvm_wrapper/kv_cache/paged_cache.h"

namespace ropewalk::kv_cache {
namespace {

using adapter::Layout;
using ops::Refuse;

// Whether attention may read q from the fused tensor while it writes `out`.
bool CanReadInPlace(const Layout& qkv, const Layout& out) {
  const int64_t offset = reinterpret_cast<intptr_t>(qkv.data) / qkv.element_bytes;
  if ((offset | qkv.strides[0] | qkv.strides[1]) % cuda::kRowAlignment != 0) return false;
  return Compare({qkv.data, qkv.element_bytes, 3, qkv.sizes, qkv.strides},
                 {out.data, out.element_bytes, 3, out.sizes, out.strides}) == Overlap::kDisjoint;
}

Rows<const void> InputRows(const Layout& tensor, int first_head = 0) {
  return tensor.AsRows<const void>(tensor.Step(tensor.data, 1, first_head));
}

Rows<float> LseRows(const Layout& lse) { return lse.AsRows(static_cast<float*>(lse.data)); }

}  // namespace

void PagedCache::Announce(int64_t layer) {
  if (!table_.step().empty() && layer >= 0 && layer < std::ssize(layers_)) {
    table_.layers().Begin(layer);
  }
}

void PagedCache::Revoke(int64_t layer) {
  if (!table_.step().empty() && layer >= 0 && layer < std::ssize(layers_)) {
    table_.layers().Fail(layer);
  }
}

const PagedCache::Layer& PagedCache::Enter(const LayerCall& call, const char* name,
                                           const Layout& first) {
  RequireStep();
  if (call.layer < 0 || call.layer >= std::ssize(layers_)) {
    Refuse("layer is ", call.layer, ", expected a value from 0 to ", layers_.size() - 1);
  }
  RequireDevice(name, call.device);
  if (first.dtype != dtype_) {
    Refuse(name, " has dtype ", DataTypeOf(first.dtype), ", expected ", DataTypeOf(dtype_));
  }
  capturing_ = !FollowStream();
  if (capturing_) {
    table_.AllowReplays();
    indices_.Freeze();
  }
  return layers_[call.layer];
}

// Rows past the step's tokens are padding, which TVM allows in the fused call.
void PagedCache::RequireRows(const char* name, const Layout& tensor, int heads, int features,
                             bool may_pad) const {
  const int tokens = indices_.num_tokens();
  if ((may_pad ? tensor.Size(0) >= tokens : tensor.Size(0) == tokens) && tensor.Size(1) == heads &&
      tensor.Size(2) == features) {
    return;
  }
  Refuse(name, " has shape [", tensor.Size(0), ", ", tensor.Size(1), ", ", tensor.Size(2),
         "], expected [", tokens, ", ", heads, ", ", features, "]");
}

void PagedCache::RequireStored(int64_t layer) {
  if (table_.layers().HasStored(layer)) return;
  Refuse("layer ", layer, " has not stored this step's K/V yet. Do that first");
}

void PagedCache::Store(const LayerCall& call, RopeParams& p) {
  table_.RequirePast(call.layer);
  p.num_tokens = indices_.num_tokens();
  p.positions = indices_.RopePositions(0);
  for (int axis = 1; axis < p.sections.axes; ++axis)
    p.later_axes[axis - 1] = indices_.RopePositions(axis);
  p.cache.slots = indices_.Slots(layers_[call.layer].pool);
  ops::Launch(p, call.device);
}

void PagedCache::AttendPages(const LayerCall& call, Keys keys, Rows<const void> q,
                             const float* sinks, Rows<void> out, Rows<float> lse) {
  const Layer& layer = layers_[call.layer];
  const bool shares = indices_.Shares(layer.group);
  const Rows<float> own_lse{static_cast<float*>(lse_.data_ptr()), layer.num_qo_heads, 1};
  AttentionParams p = layer.attend;
  indices_.Describe(layer.group, keys, capturing_, p);
  p.q = q;
  p.out = out;
  p.lse = lse = shares && !lse ? own_lse : lse;
  p.sinks = sinks;
  p.sm_scale = layer.SoftmaxScale(call.sm_scale);
  ops::CheckRules(p, call.device);
  if (!shares) return ops::Launch(p, call.device);

  // Cascade attention: the rows of all sharers read their prefix together. That pass comes first,
  // so that the short one plans its work meanwhile.
  AttentionParams prefix = p;
  indices_.Describe(layer.group, Keys::kShared, capturing_, prefix);
  prefix.out = {shared_out_.data_ptr(), int64_t{p.num_qo_heads} * p.v_dim, p.v_dim};
  prefix.lse = {own_lse.data + lse_.size(0) / 2, p.num_qo_heads, 1};
  prefix.sinks = nullptr;
  ops::Launch(prefix, call.device);
  ops::Launch(p, call.device);
  ops::Launch(
      MergeParams{.dtype = dtype_,
                  .num_tokens = p.num_tokens,
                  .num_heads = p.num_qo_heads,
                  .head_dim = p.v_dim,
                  .a = {out.data, out.token_stride, out.head_stride},
                  .b = {prefix.out.data, prefix.out.token_stride, prefix.out.head_stride},
                  .a_lse = {lse.data, lse.token_stride, lse.head_stride},
                  .b_lse = {prefix.lse.data, prefix.lse.token_stride, prefix.lse.head_stride},
                  .out = out,
                  .out_lse = lse},
      call.device);
}

void PagedCache::Attend(const LayerCall& call, const Layout& qkv, const Layout& sinks,
                        const Layout& out, const HeadNorm& norm) {
  const Layer& layer = Enter(call, "qkv", qkv);
  if (settings_.latent) Refuse("an MLA cache has append_mla, self_attention and cross_attention");
  const int heads = layer.num_qo_heads, dim = layer.head_dim;
  RequireRows("qkv", qkv, heads + 2 * layer.num_kv_heads, dim, /*may_pad=*/true);
  RequireRows("out", out, heads, dim, /*may_pad=*/true);

  RopeParams store = layer.store;
  store.norm = norm;
  if (norm.enabled) ops::CheckRules(store, call.device);
  Rows<const void> q = InputRows(qkv);
  store.k = InputRows(qkv, heads);
  store.v = InputRows(qkv, heads + layer.num_kv_heads);
  if (store.rotation.dim > 0 || store.query_scale || norm.enabled || !CanReadInPlace(qkv, out)) {
    store.q = q;
    store.q_out = {queries_.data_ptr(), int64_t{heads} * dim, dim};
    q = {queries_.data_ptr(), int64_t{heads} * dim, dim};
  }
  Store(call, store);
  AttendPages(call, Keys::kAll, q, static_cast<const float*>(sinks.data), out.AsRows(out.data), {});
  table_.layers().End(call.layer);
}

void PagedCache::AppendLatent(const LayerCall& call, const Layout& kv) {
  const Layer& layer = Enter(call, "kv", kv);
  if (!settings_.latent) Refuse("the cache must be created with attn_kind=\"mla\"");
  if (kv.Size(0) != indices_.num_tokens() || kv.Size(1) != layer.head_dim) {
    Refuse("kv has shape [", kv.Size(0), ", ", kv.Size(1), "], expected [", indices_.num_tokens(),
           ", ", layer.head_dim, "]");
  }
  RopeParams store = layer.store;
  store.k = {kv.data, kv.strides[0], layer.head_dim};
  Store(call, store);
  table_.layers().End(call.layer);
}

void PagedCache::AttendShared(const LayerCall& call, const Layout& q, const Layout& k,
                              const Layout& out) {
  const Layer& layer = Enter(call, "q", q);
  if (settings_.latent) Refuse("layer ", call.layer, " is \"mla\", expected one with K and V");
  RequireStored(call.layer);
  RequireRows("q", q, layer.num_qo_heads, layer.head_dim);
  RequireRows("k", k, layer.num_kv_heads, layer.head_dim);
  AttendPages(call, Keys::kAll, InputRows(q), nullptr, out.AsRows(out.data), {});
}

void PagedCache::AttendPast(const LayerCall& call, const Layout& q, const Layout& out,
                            const Layout& lse) {
  const Layer& layer = Enter(call, "q", q);
  RequireRows("q", q, layer.num_qo_heads, layer.head_dim);
  RequireRows("out", out, layer.num_qo_heads, layer.v_head_dim);
  table_.RequirePast(call.layer);
  // A model that runs both will merge them, and must not count its token twice.
  const bool past_only = indices_.has_past() || attended_new_[call.layer];
  if (!past_only) RequireStored(call.layer);
  AttendPages(call, past_only ? Keys::kPast : Keys::kAll, InputRows(q), nullptr,
              out.AsRows(out.data), LseRows(lse));
}

void PagedCache::AttendNew(const LayerCall& call, const Layout& q, const Layout& k, const Layout& v,
                           const Layout& out, const Layout& lse) {
  const Layer& layer = Enter(call, "q", q);
  const Settings& s = settings_;
  RequireRows("q", q, layer.num_qo_heads,
              s.latent ? s.mla_original_qk_head_dim.value_or(q.Size(2)) : layer.head_dim);
  RequireRows("v", v, v.Size(1),
              s.latent ? s.mla_original_v_head_dim.value_or(v.Size(2)) : layer.head_dim);
  if (indices_.grows_trees()) {
    Refuse("in a tree's later steps cross_attention covers the new nodes too. Use it alone");
  }
  AttentionParams p{.dtype = dtype_,
                    .kv_dtype = dtype_,
                    .num_qo_heads = layer.num_qo_heads,
                    .num_kv_heads = k.Size(1),
                    .qk_dim = q.Size(2),
                    .v_dim = v.Size(2),
                    .q = InputRows(q),
                    .k = k.AsOnePage<const void>(k.data),
                    .v = v.AsOnePage<const void>(v.data),
                    .out = out.AsRows(out.data),
                    .lse = LseRows(lse),
                    .sm_scale = layer.SoftmaxScale(call.sm_scale),
                    .soft_cap = layer.soft_cap,
                    .rotation = layer.attend.rotation};
  indices_.Describe(layer.group, Keys::kNew, capturing_, p);
  ops::CheckRules(p, call.device);
  ops::Launch(p, call.device);
  attended_new_[call.layer] = true;
}

}  // namespace ropewalk::kv_cache
