// Stand-ins for the three attention builtins that have no `split_rotary`. They take the same
// arguments, tell the slots which layer runs, and refuse what TVM would get wrong.
#include <stdexcept>
#include <string>

#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/cache/builtin.h"
#include "tvm_wrapper/cache/known_caches.h"

namespace ropewalk::cache {
namespace {

using adapter::Call;
using adapter::Signature;
using std::to_string;
using tvm::ffi::AnyView;

void ExpectSize(const char* what, int64_t size, int64_t expected) {
  if (size == expected) return;
  throw std::invalid_argument(what + (" is " + to_string(size)) + ", expected the cache's " +
                              to_string(expected));
}

// The cache's layer, announced for as long as this object lives.
class LayerCall {
 public:
  template <const Signature& kSignature>
  LayerCall(const Call<kSignature>& call, AnyView cache, int64_t layer)
      : state_(StateOf(kSignature.function, cache)) {
    if (layer < 0 || layer >= std::ssize(settings().layers)) {
      throw std::invalid_argument("layer is " + to_string(layer) + ", expected 0 to " +
                                  to_string(settings().layers.size() - 1));
    }
    const ops::Device& device = state_->device();
    if (call["q"].dtype != state_->dtype() || call.device().is_cuda != device.is_cuda ||
        call.device().id != device.id) {
      throw std::invalid_argument("q has another dtype or device, expected those of the cache");
    }
    ExpectSize("the number of heads of q", call.Size("Hq"), settings().num_qo_heads);
    kind_ = settings().layers[layer];
    state_->Announce(static_cast<int>(layer));
  }
  LayerCall(const LayerCall&) = delete;
  ~LayerCall() { state_->Announce(std::nullopt); }

  const Settings& settings() const { return state_->settings(); }
  LayerKind kind() const { return kind_; }
  int64_t attention_calls() const { return state_->attention_calls(); }

  void ExpectHeadDims(int64_t qk_dim, int64_t v_dim) const {
    ExpectSize("the head size of q", qk_dim, settings().head_dim);
    ExpectSize("the head size of out", v_dim, settings().v_head_dim);
  }

 private:
  std::shared_ptr<CacheState> state_;
  LayerKind kind_;
};

constexpr Signature kSelfAttention(
    "self_attention",
    "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], k: real[T,Hkv,D], "
    "v: real[T,Hkv,Dv], out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]");

void SelfAttention(const Call<kSelfAttention>& call, AnyView cache, int64_t layer, double sm_scale,
                   const void* __restrict__, const void* __restrict__, const void* __restrict__,
                   void* __restrict__, float* __restrict__) {
  const LayerCall running(call, cache, layer);
  const Settings& settings = running.settings();
  const int64_t qk_dim = call.Size("D"), v_dim = call.Size("Dv");
  if (running.kind() == LayerKind::kLatent) {
    ExpectSize("the head size of q", qk_dim, settings.mla_original_qk_head_dim.value_or(qk_dim));
    ExpectSize("the head size of v", v_dim, settings.mla_original_v_head_dim.value_or(v_dim));
  } else {
    running.ExpectHeadDims(qk_dim, v_dim);
  }
  Builtin("attention_kv_cache_self_attention")(cache, layer, sm_scale, call.Hold("q"),
                                               call.Hold("k"), call.Hold("v"), call.Hold("out"),
                                               call.Hold("lse"));
}

constexpr Signature kCrossAttention("cross_attention",
                                    "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], "
                                    "out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]");

void CrossAttention(const Call<kCrossAttention>& call, AnyView cache, int64_t layer,
                    double sm_scale, const void* __restrict__, void* __restrict__,
                    float* __restrict__) {
  const LayerCall running(call, cache, layer);
  running.ExpectHeadDims(call.Size("D"), call.Size("Dv"));
  if (running.kind() == LayerKind::kSliding) {
    throw std::invalid_argument("layer " + to_string(layer) +
                                " is \"mha_sliding\", which TVM would treat as MLA here. Use "
                                "attention_with_shared_kv or the fused call");
  }
  const int64_t calls = running.attention_calls();
  Builtin("attention_kv_cache_cross_attention")(cache, layer, sm_scale, call.Hold("q"),
                                                call.Hold("out"), call.Hold("lse"));
  if (running.attention_calls() == calls) {
    throw std::invalid_argument(
        "no sequence of the step has a cached token, so TVM wrote no result. On a first prefill "
        "use self_attention alone");
  }
}

constexpr Signature kSharedKv("attention_with_shared_kv",
                              "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], "
                              "k: real[T,Hkv,D], v: real[T,Hkv,D], out: mut real[T,Hq,D]");

void SharedKv(const Call<kSharedKv>& call, AnyView cache, int64_t layer, double sm_scale,
              const void* __restrict__, const void* __restrict__, const void* __restrict__,
              void* __restrict__) {
  const LayerCall running(call, cache, layer);
  if (running.kind() == LayerKind::kLatent) {
    throw std::invalid_argument("layer " + to_string(layer) +
                                " is \"mla\", expected \"mha\" or \"mha_sliding\"");
  }
  running.ExpectHeadDims(call.Size("D"), call.Size("D"));
  ExpectSize("the number of heads of k", call.Size("Hkv"), running.settings().num_kv_heads);
  Builtin("attention_kv_cache_attention_with_shared_kv")(
      cache, layer, sm_scale, call.Hold("q"), call.Hold("k"), call.Hold("v"), call.Hold("out"));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kSelfAttention>(SelfAttention);
  adapter::Register<kCrossAttention>(CrossAttention);
  adapter::Register<kSharedKv>(SharedKv);
}

}  // namespace
}  // namespace ropewalk::cache
