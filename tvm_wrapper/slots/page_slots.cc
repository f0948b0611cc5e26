// The slots that write or copy the pages.
#include <stdexcept>
#include <string>

#include "tvm_wrapper/rope_scaling.h"
#include "tvm_wrapper/slots/slots.h"

namespace ropewalk::slots {
namespace {

using adapter::Call;
using adapter::Layout;
using adapter::Signature;

constexpr Signature kSplitRotary(
    "split_rotary",
    "qkv: real[T,Hq+2*Hkv,D], q_pos: index[T], q: mut real[T,Hq,D], k: mut real[T,Hkv,D], "
    "v: mut real[T,Hkv,D], apply: bool");

void SplitRotary(const SlotSettings& settings, const Call<kSplitRotary>& call,
                 const void* __restrict__ qkv, Indices q_pos, void* __restrict__ q,
                 void* __restrict__ k, void* __restrict__ v, bool apply) {
  const Layout& fused = call["qkv"];
  RopeParams p;
  p.dtype = fused.dtype;
  p.num_tokens = call.Size("T");
  p.num_qo_heads = call.Size("Hq");
  p.num_kv_heads = call.Size("Hkv");
  p.head_dim = call.Size("D");
  p.q = fused.AsRows(qkv);
  p.k = fused.AsRows(fused.Step(qkv, 1, p.num_qo_heads));
  p.v = fused.AsRows(fused.Step(qkv, 1, p.num_qo_heads + p.num_kv_heads));
  p.q_out = call["q"].AsRows(q);
  p.k_out = call["k"].AsRows(k);
  p.v_out = call["v"].AsRows(v);
  p.positions = q_pos;
  if (!apply) return ops::Run(p, call.device());
  const auto frequencies =
      settings.frequencies ? settings.frequencies : FrequenciesFor({.head_dim = p.head_dim});
  p.rotation = frequencies->rotation();
  p.query_scale = frequencies->query_scale();
  ops::Run(p, call.device());
}

// Stores k alone.
template <const Signature& kSignature>
RopeParams CacheWriteOf(const Call<kSignature>& call, void* pages, Rows<const void> k,
                        Indices position_map) {
  RopeParams p;
  p.dtype = p.cache.dtype = call["pages"].dtype;
  p.num_tokens = call.Size("T");
  p.num_kv_heads = 1;
  p.head_dim = call.Size("D");
  p.k = k;
  p.cache.k = call["pages"].AsPages(pages, 0);
  p.cache.table.paged = true;
  p.cache.table.num_pages = call.Size("P");
  p.cache.table.page_size = call.Size("S");
  p.cache.slots = position_map;
  return p;
}

constexpr Signature kAppend(
    "append",
    "pages: mut real[P,2,Hkv,S,D], k: real[T,Hkv,D], v: real[T,Hkv,D], position_map: index[T]");

void Append(const SlotSettings&, const Call<kAppend>& call, void* __restrict__ pages,
            const void* __restrict__ k, const void* __restrict__ v, Indices position_map) {
  RopeParams p = CacheWriteOf(call, pages, call["k"].AsRows(k), position_map);
  p.num_kv_heads = call.Size("Hkv");
  p.v = call["v"].AsRows(v);
  p.cache.v = call["pages"].AsPages(pages, 1);
  ops::Run(p, call.device());
}

constexpr Signature kAppendMla("append_mla",
                               "pages: mut real[P,S,D], kv: real[T,D], position_map: index[T]");

void AppendMla(const SlotSettings&, const Call<kAppendMla>& call, void* __restrict__ pages,
               const void* __restrict__ kv, Indices position_map) {
  const Rows<const void> rows{kv, call["kv"].strides[0], call.Size("D")};
  ops::Run(CacheWriteOf(call, pages, rows, position_map), call.device());
}

// The K (0) or V (1) half of [P,2,Hkv,S,D], or all of MLA's [P,S,D].
SlotPool HalfOf(const Layout& layout, const void* pages, int half) {
  return {.dtype = layout.dtype,
          .num_pages = layout.Size(0),
          .num_heads = layout.rank == 5 ? layout.Size(2) : 1,
          .page_size = layout.Size(layout.rank - 2),
          .head_dim = layout.Size(layout.rank - 1),
          .pages = layout.AsPages(const_cast<void*>(pages), half)};
}

SlotPool WholePool(const Layout& layout, void* pages) {
  SlotPool pool = HalfOf(layout, pages, 0);
  if (layout.rank != 5) return pool;
  if (pool.num_heads == 1) pool.pages.head_stride = layout.strides[1];
  if (layout.strides[1] != pool.num_heads * pool.pages.head_stride) {
    throw std::invalid_argument("pages has a stride of " + std::to_string(layout.strides[1]) +
                                " from K to V, expected the V heads to follow the K heads");
  }
  pool.num_heads *= 2;
  return pool;
}

int32_t IndexBelow(const char* name, int64_t value, int64_t end) {
  if (value >= 0 && value < end) return static_cast<int32_t>(value);
  throw std::invalid_argument(name + (" is " + std::to_string(value)) +
                              ", expected at least 0 and less than " + std::to_string(end));
}

constexpr Signature kCopyPage(
    "copy_page",
    "pages: mut real[P,2,Hkv,S,D]|[P,S,D], source_page: int, target_page: int, count: int");

void CopyPage(const SlotSettings& settings, const Call<kCopyPage>& call, void* __restrict__ pages,
              int64_t source_page, int64_t target_page, int64_t count) {
  const CopyPageParams p{.pool = WholePool(call["pages"], pages),
                         .source_page = IndexBelow("source_page", source_page, call.Size("P")),
                         .target_page = IndexBelow("target_page", target_page, call.Size("P")),
                         .count = IndexBelow("count", count, int64_t{call.Size("S")} + 1)};
  if (settings.compute_stream) ops::OrderAfter(call.device(), *settings.compute_stream);
  ops::Run(p, call.device());
}

// TVM's `batch` is that of the last step, which a commit of fewer sequences does not match.
constexpr Signature kCompact(
    "compact", "pages: mut real[P,2,Hkv,S,D], indptr: index[B+1], moves: index[2,N], batch: int");

void Compact(const SlotSettings& settings, const Call<kCompact>& call, void* __restrict__ pages,
             Indices indptr, const Layout& moves, int64_t /*batch*/) {
  const MoveSlotsParams p{.pool = WholePool(call["pages"], pages),
                          .indptr = indptr,
                          .sources = moves.Row(0),
                          .targets = moves.Row(1)};
  if (settings.compute_stream) ops::OrderAfter(call.device(), *settings.compute_stream);
  ops::Run(p, call.device());
}

// `out` is [layers, slots, heads, features], or [layers, slots, features].
void Gather(const SlotPool& pool, Indices slots, const Layout& out, void* data, int64_t layer,
            const ops::Device& device) {
  void* first_row = out.Step(data, 0, IndexBelow("layer", layer, out.Size(0)));
  const int64_t head_stride = out.rank == 4 ? out.strides[2] : pool.head_dim;
  ops::Run(GatherSlotsParams{pool, slots, {first_row, out.strides[1], head_stride}}, device);
}

constexpr Signature kDebugGetKv("debug_get_kv",
                                "pages: real[P,2,Hkv,S,D], position_map: index[N], "
                                "k: mut real[L,N,Hkv,D], v: mut real[L,N,Hkv,D], layer: int");

void DebugGetKv(const SlotSettings&, const Call<kDebugGetKv>& call, const void* __restrict__ pages,
                Indices position_map, void* __restrict__ k, void* __restrict__ v, int64_t layer) {
  Gather(HalfOf(call["pages"], pages, 0), position_map, call["k"], k, layer, call.device());
  Gather(HalfOf(call["pages"], pages, 1), position_map, call["v"], v, layer, call.device());
}

constexpr Signature kDebugGetKvMla(
    "debug_get_kv_mla",
    "pages: real[P,S,D], position_map: index[N], kv: mut real[L,N,D], layer: int");

void DebugGetKvMla(const SlotSettings&, const Call<kDebugGetKvMla>& call,
                   const void* __restrict__ pages, Indices position_map, void* __restrict__ kv,
                   int64_t layer) {
  Gather(HalfOf(call["pages"], pages, 0), position_map, call["kv"], kv, layer, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() { Slots(std::make_shared<SlotSettings>(), /*global=*/true); }

}  // namespace

void Slots::BindPageSlots() {
  Bind<kSplitRotary>(SplitRotary);
  Bind<kAppend>(Append);
  Bind<kAppendMla>(AppendMla);
  Bind<kCopyPage>(CopyPage);
  Bind<kCompact>(Compact);
  Bind<kDebugGetKv>(DebugGetKv);
  Bind<kDebugGetKvMla>(DebugGetKvMla);
}

}  // namespace ropewalk::slots
