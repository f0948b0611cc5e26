// RoPE from a table of cosines and sines, with the fused cache write, and the table itself.
#include "ropewalk/ops/angle_table.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/functions/pages.h"
#include "tvm_wrapper/functions/rope_options.h"
#include "tvm_wrapper/rope_scaling.h"

namespace ropewalk {
namespace {

using adapter::Aliasing;
using adapter::Call;
using adapter::Layout;
using adapter::Pointer;
using adapter::Signature;

#define ROPEWALK_QUERY "real[T,Hq*head_size]|[T,Hq,head_size]"
#define ROPEWALK_KEY "real[T,Hkv*head_size]|[T,Hkv,head_size]"
#define ROPEWALK_BUFFER "stored[slots,Hkv*head_size]|[slots,Hkv,head_size]"
#define ROPEWALK_TABLE \
  "head_size: int, cos_sin_cache: table[max_position,rotary_dim], is_neox: bool"
#define ROPEWALK_OPTIONS "mrope: str?, " ROPEWALK_QK_NORM(head_size)

constexpr Signature kRotaryEmbedding("rotary_embedding",
                                     "positions: index[T], query: mut " ROPEWALK_QUERY
                                     ", key: mut " ROPEWALK_KEY "?, " ROPEWALK_TABLE);
constexpr Signature kOutOfPlace("apply_rope_with_cos_sin_cache",
                                "positions: index[T]|[A,T], query: " ROPEWALK_QUERY
                                ", key: " ROPEWALK_KEY ", " ROPEWALK_TABLE
                                ", query_out: mut " ROPEWALK_QUERY
                                " = query, key_out: mut " ROPEWALK_KEY " = key; " ROPEWALK_OPTIONS);
constexpr Signature kFused("apply_rope_with_cos_sin_cache_inplace",
                           "positions: index[T]|[A,T], query: mut " ROPEWALK_QUERY
                           ", key: mut " ROPEWALK_KEY ", " ROPEWALK_TABLE ", value: " ROPEWALK_KEY
                           "?, k_buffer: mut " ROPEWALK_BUFFER "?, v_buffer: mut " ROPEWALK_BUFFER
                           "?, k_scale: float?, v_scale: float?, cache_loc: index[T]?, enable_pdl: "
                           "bool?; " ROPEWALK_HEAD_SCALES ", " ROPEWALK_OPTIONS
                           ", normalize_v: bool?");
constexpr Signature kCosSinCache(
    "cos_sin_cache",
    "rope_theta: float, rope_scaling: str?, out: mut float32[max_position,rotary_dim]");

// Everything but the outputs.
template <const Signature& kSignature>
RopeParams Inputs(const Call<kSignature>& call, const void* query, const void* key,
                  const void* table, bool is_neox, std::string_view mrope) {
  const int32_t rotary_dim = call.Size("rotary_dim");
  const int32_t head_size = call.Size("head_size");
  if (rotary_dim == 0 || rotary_dim % 2 != 0 || rotary_dim > head_size) {
    ops::Refuse("cos_sin_cache has a width (rotary_dim) of ", rotary_dim,
                ", expected an even one from 2 to head_size = ", head_size);
  }
  const Layout& angles = call["cos_sin_cache"];
  RopeParams p{.dtype = call["query"].dtype,
               .num_tokens = call.Size("T"),
               .num_qo_heads = call.Size("Hq"),
               .num_kv_heads = call.Size("Hkv"),
               .head_dim = head_size,
               .q = call["query"].AsRows(query),
               .k = call["key"].AsRows(key),
               .rotation = {.dim = rotary_dim, .interleaved = !is_neox},
               .angles = {table, angles.dtype, angles.sizes[0], angles.strides[0]}};
  const Sections sections =
      mrope.empty() ? Sections{}
                    : FrequenciesFor({.scaling = mrope, .sections_only = true})->sections();
  SetPositions(p, "positions", call["positions"], "mrope", sections);
  return p;
}

template <const Signature& kSignature>
RopeParams InPlace(const Call<kSignature>& call, void* query, void* key, const void* table,
                   bool is_neox, std::string_view mrope) {
  RopeParams p = Inputs(call, query, key, table, is_neox, mrope);
  p.q_out = call["query"].AsRows(query);
  p.k_out = call["key"].AsRows(key);
  p.in_place = true;
  return p;
}

void RotaryEmbedding(const Call<kRotaryEmbedding>& call, Indices /*positions*/,
                     void* __restrict__ query, void* __restrict__ key, int64_t /*head_size*/,
                     const void* __restrict__ table, bool is_neox) {
  ops::Run(InPlace(call, query, key, table, is_neox, {}), call.device());
}

template <Aliasing A>
void OutOfPlace(const Call<kOutOfPlace>& call, const Layout& /*positions*/,
                Pointer<const void, A> query, Pointer<const void, A> key, int64_t /*head_size*/,
                const void* __restrict__ table, bool is_neox, Pointer<void, A> query_out,
                Pointer<void, A> key_out, std::string_view mrope, const void* __restrict__ q_weight,
                const void* __restrict__ k_weight, std::optional<double> eps,
                std::optional<double> weight_offset) {
  RopeParams p = Inputs(call, query, key, table, is_neox, mrope);
  p.norm = HeadNormOf(q_weight, k_weight, eps, weight_offset);
  p.q_out = call["query_out"].AsRows(query_out);
  p.k_out = call["key_out"].AsRows(key_out);
  p.in_place = A == Aliasing::kInPlace;
  ops::Run(p, call.device());
}

Pages<void> AsOneSlotPages(const Layout& buffer, void* data) {
  return {data, buffer.strides[0], buffer.strides[1], buffer.strides[0]};
}

void Fused(const Call<kFused>& call, const Layout& /*positions*/, void* __restrict__ query,
           void* __restrict__ key, int64_t /*head_size*/, const void* __restrict__ table,
           bool is_neox, const void* __restrict__ value, void* __restrict__ k_buffer,
           void* __restrict__ v_buffer, std::optional<double> k_scale,
           std::optional<double> v_scale, Indices cache_loc, std::optional<bool> enable_pdl,
           const float* __restrict__ k_scales, const float* __restrict__ v_scales,
           std::string_view mrope, const void* __restrict__ q_weight,
           const void* __restrict__ k_weight, std::optional<double> eps,
           std::optional<double> weight_offset, std::optional<bool> normalize_v) {
  RopeParams p = InPlace(call, query, key, table, is_neox, mrope);
  p.norm = HeadNormOf(q_weight, k_weight, eps, weight_offset, normalize_v.value_or(false));
  p.overlap_launch = enable_pdl.value_or(true);
  if (value || k_buffer || v_buffer || cache_loc || k_scale || v_scale || k_scales || v_scales ||
      p.norm.with_values) {
    if (!value || !k_buffer || !v_buffer || !cache_loc) {
      const char* missing = !value      ? "value"
                            : !k_buffer ? "k_buffer"
                            : !v_buffer ? "v_buffer"
                                        : "cache_loc";
      ops::Refuse(missing,
                  " is None, expected a tensor: the cache write needs value, k_buffer, "
                  "v_buffer and cache_loc together");
    }
    p.v = call["value"].AsRows(value);
    p.cache = {
        .dtype = call["k_buffer"].dtype,
        .k = AsOneSlotPages(call["k_buffer"], k_buffer),
        .v = AsOneSlotPages(call["v_buffer"], v_buffer),
        .table = {.paged = true, .num_pages = call.Size("slots"), .page_size = 1},
        .slots = cache_loc,
        .k_scale = static_cast<float>(k_scale.value_or(1)),
        .v_scale = static_cast<float>(v_scale.value_or(1)),
        .k_scales = HeadScalesOf("k_scales", call["k_scales"], p.num_kv_heads, call.device()),
        .v_scales = HeadScalesOf("v_scales", call["v_scales"], p.num_kv_heads, call.device())};
  }
  ops::Run(p, call.device());
}

void CosSinCache(const Call<kCosSinCache>& call, double theta, std::string_view scaling,
                 float* __restrict__ out) {
  const Layout& table = call["out"];
  if (call.device().is_cuda)
    ops::Refuse("out is on device cuda:", call.device().id, ", expected cpu");
  if (table.strides[1] != 1) {
    ops::Refuse("out has a column stride of ", table.strides[1], ", expected contiguous rows");
  }
  const RopeSettings settings{
      .scaling = scaling, .head_dim = table.sizes[1], .rotary_dim = table.sizes[1], .theta = theta};
  const auto frequencies = FixedFrequenciesFor(settings, table.sizes[0]);
  if (frequencies->query_scale()) {
    ops::Refuse(
        "rope_scaling has llama_4_scaling_beta, which scales the queries alone and so has no ",
        "place in a table; use apply_rope_pos_ids, or drop the key and scale them yourself");
  }
  ops::FillAngleTable(frequencies->rotation(), table.sizes[0], table.strides[0], out);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kRotaryEmbedding>(RotaryEmbedding);
  adapter::Register<kOutOfPlace>(OutOfPlace<Aliasing::kDisjoint>, OutOfPlace<Aliasing::kInPlace>);
  adapter::Register<kFused>(Fused);
  adapter::Register<kCosSinCache>(CosSinCache);
}

}  // namespace
}  // namespace ropewalk
