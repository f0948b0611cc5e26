// ropewalk.append_paged_kv.
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/pages.h"

namespace ropewalk {
namespace {

constexpr adapter::Signature kAppend(
    "append_paged_kv",
    "k: real[T,Hkv,D]|[T,D], v: real[T,Hkv,Dv]?, append_indptr: index[B+1]?, "
    "pages: mut stored[P,2,Hkv,S,D]|[P,Hkv,S,D]|[P,S,D], v_pages: mut "
    "stored[P,Hkv,S,Dv]?, " ROPEWALK_PAGE_TABLE
    ", k_scale: float?, v_scale: float?; " ROPEWALK_BLOCK_TABLE ", " ROPEWALK_HEAD_SCALES);

void CheckLatent(const adapter::Call<kAppend>& call, bool has_v_scale) {
  if (call["pages"].rank != 3) {
    ops::Refuse("v is None and pages has rank ", call["pages"].rank,
                ", expected None only with MLA's pages [P,S,D]");
  }
  if (call["v_pages"] || has_v_scale) {
    ops::Refuse(has_v_scale ? "v_scale" : "v_pages", " is given, expected None when v is None");
  }
  if (call.Size("Hkv") != 1 && call["k"].rank == 3) {
    ops::Refuse("k has ", call.Size("Hkv"), " heads, expected [T,D] with MLA's pages");
  }
}

// A pass has one head size, so narrower or wider values take a second one.
void AppendApart(RopeParams keys, int32_t v_dim, const ops::Device& device) {
  RopeParams values = keys;
  values.head_dim = v_dim;
  values.k = keys.v;
  values.cache.k = keys.cache.v;
  values.cache.k_scale = keys.cache.v_scale;
  values.cache.k_scales = keys.cache.v_scales;
  ops::Check(keys, device);
  keys.v = values.v = {};
  keys.cache.v = values.cache.v = {};
  ops::Run(values, device);
  ops::Launch(keys, device);
}

void Append(const adapter::Call<kAppend>& call, const void* __restrict__ k,
            const void* __restrict__ v, Indices indptr, void* __restrict__ pages,
            void* __restrict__ v_pages, Indices, Indices, Indices, std::optional<double> k_scale,
            std::optional<double> v_scale, const adapter::Layout&, Indices,
            const float* __restrict__, const float* __restrict__ v_scales) {
  const PageTable table = PageTableOf(call);
  if (!indptr) CheckOneTokenEach(call, "append_indptr");
  if (!v) CheckLatent(call, v_scale || v_scales);
  const int32_t heads = v ? call.Size("Hkv") : 1;
  if (v && call["k"].rank != 3) ops::Refuse("k has rank 2, expected [T,Hkv,D] when v is given");
  const RopeParams p{
      .dtype = call["k"].dtype,
      .num_tokens = call.Size("T"),
      .num_kv_heads = heads,
      .head_dim = call.Size("D"),
      .k = {k, call["k"].strides[0], v ? call["k"].strides[1] : call.Size("D")},
      .v = call["v"].AsRows(v),
      .request_indptr = indptr,
      .cache = {.dtype = call["pages"].dtype,
                .k = call["pages"].AsPages(pages),
                .v = v ? ValuePagesOf(call, pages, v_pages) : Pages<void>{},
                .table = table,
                .k_scale = static_cast<float>(k_scale.value_or(1)),
                .v_scale = static_cast<float>(v_scale.value_or(1)),
                .k_scales = HeadScalesOf("k_scales", call["k_scales"], heads, call.device()),
                .v_scales = HeadScalesOf("v_scales", call["v_scales"], heads, call.device())}};
  if (v && call.Size("Dv") != p.head_dim) return AppendApart(p, call.Size("Dv"), call.device());
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() { adapter::Register<kAppend>(Append); }

}  // namespace
}  // namespace ropewalk
