// A layer's calls as global functions. On TVM's own cache they pass on to its builtins.
#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/builtin.h"
#include "tvm_wrapper/functions/rope_options.h"
#include "tvm_wrapper/kv_cache/interface.h"
#include "tvm_wrapper/kv_cache/tvm_cache.h"

namespace ropewalk::kv_cache {
namespace {

using adapter::Call;
using adapter::Signature;
using tvm::ffi::AnyView;

template <const Signature& kSignature, class... Tensors>
void CallBuiltin(AnyView cache, int64_t layer, double sm_scale, const Tensors&... tensors) {
  DescriptionOfTvmCache(kSignature.function, cache);
  Builtin("attention_kv_cache_" + std::string(kSignature.function))(cache, layer, sm_scale,
                                                                    tensors...);
}

constexpr Signature kFused("attention_with_fused_qkv",
                           "cache: any, layer: int, sm_scale: float, qkv: real[T,Hq+2*Hkv,D], "
                           "sinks: float32[Hq]?, out: mut real[T,Hq,D]");

void Fused(const Call<kFused>& call, AnyView cache, int64_t layer, double sm_scale,
           const void* __restrict__, const float* __restrict__ sinks, void* __restrict__) {
  if (PagedCache* own = PagedCacheOf(cache)) {
    return own->Attend({layer, sm_scale, call.device()}, call["qkv"], call["sinks"], call["out"]);
  }
  if (sinks) ops::Refuse("sinks is a tensor, which manager=\"tvm\" cannot serve");
  CallBuiltin<kFused>(cache, layer, sm_scale, call.Hold("qkv"), call.Hold("out"));
}

constexpr Signature kNormed(
    "attention_with_qk_norm",
    "cache: any, layer: int, sm_scale: float, qkv: real[T,Hq+2*Hkv,D], "
    "sinks: float32[Hq]?, q_weight: real[D]?, k_weight: real[D]?, eps: float, "
    "weight_offset: float?, normalize_v: bool, out: mut real[T,Hq,D]");

void Normed(const Call<kNormed>& call, AnyView cache, int64_t layer, double sm_scale,
            const void* __restrict__, const float* __restrict__, const void* __restrict__ q_weight,
            const void* __restrict__ k_weight, double eps, std::optional<double> weight_offset,
            bool normalize_v, void* __restrict__) {
  if (PagedCache* own = PagedCacheOf(cache)) {
    return own->Attend({layer, sm_scale, call.device()}, call["qkv"], call["sinks"], call["out"],
                       HeadNormOf(q_weight, k_weight, eps, weight_offset, normalize_v));
  }
  DescriptionOfTvmCache(kNormed.function, cache);
  ops::Refuse("qk_norm is given, which manager=\"tvm\" cannot serve");
}

constexpr Signature kSelfAttention(
    "self_attention",
    "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], k: real[T,Hkv,D], "
    "v: real[T,Hkv,Dv], out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]");

void SelfAttention(const Call<kSelfAttention>& call, AnyView cache, int64_t layer, double sm_scale,
                   const void* __restrict__, const void* __restrict__, const void* __restrict__,
                   void* __restrict__, float* __restrict__) {
  if (PagedCache* own = PagedCacheOf(cache)) {
    return own->AttendNew({layer, sm_scale, call.device()}, call["q"], call["k"], call["v"],
                          call["out"], call["lse"]);
  }
  CallBuiltin<kSelfAttention>(cache, layer, sm_scale, call.Hold("q"), call.Hold("k"),
                              call.Hold("v"), call.Hold("out"), call.Hold("lse"));
}

constexpr Signature kCrossAttention("cross_attention",
                                    "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], "
                                    "out: mut real[T,Hq,Dv], lse: mut float32[T,Hq]");

void CrossAttention(const Call<kCrossAttention>& call, AnyView cache, int64_t layer,
                    double sm_scale, const void* __restrict__, void* __restrict__,
                    float* __restrict__) {
  if (PagedCache* own = PagedCacheOf(cache)) {
    return own->AttendPast({layer, sm_scale, call.device()}, call["q"], call["out"], call["lse"]);
  }
  CallBuiltin<kCrossAttention>(cache, layer, sm_scale, call.Hold("q"), call.Hold("out"),
                               call.Hold("lse"));
}

constexpr Signature kSharedKv("attention_with_shared_kv",
                              "cache: any, layer: int, sm_scale: float, q: real[T,Hq,D], "
                              "k: real[T,Hkv,D], v: real[T,Hkv,D], out: mut real[T,Hq,D]");

// TVM defines `k` and `v` as the layer's own for this step, which our pages already hold.
void SharedKv(const Call<kSharedKv>& call, AnyView cache, int64_t layer, double sm_scale,
              const void* __restrict__, const void* __restrict__, const void* __restrict__,
              void* __restrict__) {
  if (PagedCache* own = PagedCacheOf(cache)) {
    return own->AttendShared({layer, sm_scale, call.device()}, call["q"], call["k"], call["out"]);
  }
  CallBuiltin<kSharedKv>(cache, layer, sm_scale, call.Hold("q"), call.Hold("k"), call.Hold("v"),
                         call.Hold("out"));
}

// The layer is announced first, so that it counts as failed even if its arguments are refused.
template <const Signature& kSignature, class Entry>
void RegisterStoring(Entry entry) {
  const auto announcing = [bound = adapter::Bind<kSignature>(entry)](tvm::ffi::PackedArgs args,
                                                                     tvm::ffi::Any* result) {
    PagedCache* own = args.size() > 1 ? PagedCacheOf(args[0]) : nullptr;
    if (own) own->Announce(args[1].as<int64_t>().value_or(-1));
    bound.CallPacked(args, result);
  };
  adapter::RegisterGlobal("ropewalk." + std::string(kSignature.function),
                          "(" + std::string(kSignature.text) + ")",
                          tvm::ffi::Function::FromPacked(announcing));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  RegisterStoring<kFused>(Fused);
  RegisterStoring<kNormed>(Normed);
  adapter::Register<kSelfAttention>(SelfAttention);
  adapter::Register<kCrossAttention>(CrossAttention);
  adapter::Register<kSharedKv>(SharedKv);
}

}  // namespace
}  // namespace ropewalk::kv_cache
