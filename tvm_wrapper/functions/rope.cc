// RoPE whose angles are computed from positions: apply_rope and apply_rope_pos_ids.
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/functions/rope_options.h"
#include "tvm_wrapper/rope_scaling.h"

namespace ropewalk {
namespace {

using adapter::Aliasing;
using adapter::Call;
using adapter::Layout;
using adapter::Pointer;
using adapter::Signature;

#define ROPEWALK_ANGLES \
  "rotary_dim: int?, interleave: bool, rope_scale: float, rope_theta: float, rope_scaling: str?"
#define ROPEWALK_OUTPUTS "q_out: mut real[T,Hq,D] = q, k_out: mut real[T,Hkv,D] = k"
#define ROPEWALK_POS_IDS "pos_ids: index[T]|[A,T], "
#define ROPEWALK_REQUESTS "indptr: index[B+1], offsets: index[B], "

constexpr Signature kPosIds("apply_rope_pos_ids",
                            "q: real[T,Hq,D], k: real[T,Hkv,D], " ROPEWALK_POS_IDS ROPEWALK_ANGLES
                            ", " ROPEWALK_OUTPUTS "; " ROPEWALK_QK_NORM(D));
constexpr Signature kPosIdsInPlace(
    "apply_rope_pos_ids_inplace",
    "q: mut real[T,Hq,D], k: mut real[T,Hkv,D], " ROPEWALK_POS_IDS ROPEWALK_ANGLES
    "; " ROPEWALK_QK_NORM(D));
constexpr Signature kRequests(
    "apply_rope", "q: real[T,Hq,D], k: real[T,Hkv,D], " ROPEWALK_REQUESTS ROPEWALK_ANGLES
                  ", " ROPEWALK_OUTPUTS "; " ROPEWALK_QK_NORM(D));
constexpr Signature kRequestsInPlace(
    "apply_rope_inplace",
    "q: mut real[T,Hq,D], k: mut real[T,Hkv,D], " ROPEWALK_REQUESTS ROPEWALK_ANGLES
    "; " ROPEWALK_QK_NORM(D));

using Weight = const void* __restrict__;
using Number = std::optional<double>;

struct Angles {
  std::optional<int64_t> rotary_dim;
  bool interleave;
  double rope_scale;  // divides the position
  double rope_theta;
  std::string_view rope_scaling;
};

// `indptr` is absent where each token has its own position.
template <const Signature& kSignature>
void Rotate(const Call<kSignature>& call, const void* q, const void* k, Indices indptr,
            const Layout& positions, const Angles& angles, const HeadNorm& norm, Rows<void> q_out,
            Rows<void> k_out, Aliasing aliasing) {
  if (angles.rope_scale <= 0) {
    ops::Refuse("rope_scale is ", angles.rope_scale, ", expected a number above 0");
  }
  const auto frequencies = FrequenciesFor({.scaling = angles.rope_scaling,
                                           .head_dim = call.Size("D"),
                                           .rotary_dim = angles.rotary_dim,
                                           .theta = angles.rope_theta,
                                           .position_scale = 1 / angles.rope_scale,
                                           .interleave = angles.interleave});
  RopeParams p{.dtype = call["q"].dtype,
               .num_tokens = call.Size("T"),
               .num_qo_heads = call.Size("Hq"),
               .num_kv_heads = call.Size("Hkv"),
               .head_dim = call.Size("D"),
               .q = call["q"].AsRows(q),
               .k = call["k"].AsRows(k),
               .q_out = q_out,
               .k_out = k_out,
               .in_place = aliasing == Aliasing::kInPlace,
               .request_indptr = indptr,
               .rotation = frequencies->rotation(),
               .length_rule = frequencies->length_rule(),
               .norm = norm,
               .query_scale = frequencies->query_scale()};
  SetPositions(p, "pos_ids", positions, "rope_scaling", frequencies->sections());
  ops::Run(p, call.device());
}

template <Aliasing A>
void PosIds(const Call<kPosIds>& call, Pointer<const void, A> q, Pointer<const void, A> k,
            const Layout& pos_ids, std::optional<int64_t> rotary_dim, bool interleave, double scale,
            double theta, std::string_view scaling, Pointer<void, A> q_out, Pointer<void, A> k_out,
            Weight q_weight, Weight k_weight, Number eps, Number weight_offset) {
  Rotate(call, q, k, {}, pos_ids, {rotary_dim, interleave, scale, theta, scaling},
         HeadNormOf(q_weight, k_weight, eps, weight_offset), call["q_out"].AsRows(q_out),
         call["k_out"].AsRows(k_out), A);
}

void PosIdsInPlace(const Call<kPosIdsInPlace>& call, void* __restrict__ q, void* __restrict__ k,
                   const Layout& pos_ids, std::optional<int64_t> rotary_dim, bool interleave,
                   double scale, double theta, std::string_view scaling, Weight q_weight,
                   Weight k_weight, Number eps, Number weight_offset) {
  Rotate(call, q, k, {}, pos_ids, {rotary_dim, interleave, scale, theta, scaling},
         HeadNormOf(q_weight, k_weight, eps, weight_offset), call["q"].AsRows(q),
         call["k"].AsRows(k), Aliasing::kInPlace);
}

template <Aliasing A>
void Requests(const Call<kRequests>& call, Pointer<const void, A> q, Pointer<const void, A> k,
              Indices indptr, Indices /*offsets*/, std::optional<int64_t> rotary_dim,
              bool interleave, double scale, double theta, std::string_view scaling,
              Pointer<void, A> q_out, Pointer<void, A> k_out, Weight q_weight, Weight k_weight,
              Number eps, Number weight_offset) {
  Rotate(call, q, k, indptr, call["offsets"], {rotary_dim, interleave, scale, theta, scaling},
         HeadNormOf(q_weight, k_weight, eps, weight_offset), call["q_out"].AsRows(q_out),
         call["k_out"].AsRows(k_out), A);
}

void RequestsInPlace(const Call<kRequestsInPlace>& call, void* __restrict__ q, void* __restrict__ k,
                     Indices indptr, Indices /*offsets*/, std::optional<int64_t> rotary_dim,
                     bool interleave, double scale, double theta, std::string_view scaling,
                     Weight q_weight, Weight k_weight, Number eps, Number weight_offset) {
  Rotate(call, q, k, indptr, call["offsets"], {rotary_dim, interleave, scale, theta, scaling},
         HeadNormOf(q_weight, k_weight, eps, weight_offset), call["q"].AsRows(q),
         call["k"].AsRows(k), Aliasing::kInPlace);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kPosIds>(PosIds<Aliasing::kDisjoint>, PosIds<Aliasing::kInPlace>);
  adapter::Register<kPosIdsInPlace>(PosIdsInPlace);
  adapter::Register<kRequests>(Requests<Aliasing::kDisjoint>, Requests<Aliasing::kInPlace>);
  adapter::Register<kRequestsInPlace>(RequestsInPlace);
}

}  // namespace
}  // namespace ropewalk
