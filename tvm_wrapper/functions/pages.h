// The paging arguments that the direct functions share.
#pragma once

#include "ropewalk/core/paging.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/rules.h"
#include "tvm_wrapper/adapter/bind.h"

// A call has one of these two forms of a page table.
#define ROPEWALK_PAGE_TABLE \
  "page_indptr: index[B+1]?, page_indices: index[N]?, last_page_len: index[B]?"
#define ROPEWALK_BLOCK_TABLE "block_table: index[B,W]?, kv_lens: index[B]?"
#define ROPEWALK_HEAD_SCALES "k_scales: float32[Hk]?, v_scales: float32[Hv]?"

namespace ropewalk {

// The items of [B, ...] as one vector, in which each sequence's `row_size` are contiguous and begin
// `strides[0]` after those of the last.
inline Indices FlatIndices(const char* name, const adapter::Layout& x, int64_t row_size) {
  int64_t dense = 1;
  for (int axis = x.rank - 1; axis > 0; dense *= x.sizes[axis--]) {
    if (x.strides[axis] == dense) continue;
    ops::Refuse(name, " has a stride of ", x.strides[axis], " in dimension ", axis, ", expected ",
                dense, " (contiguous items for each sequence)");
  }
  const int64_t size = x.sizes[0] == 0 ? 0 : (x.sizes[0] - 1) * x.strides[0] + row_size;
  if (x.strides[0] < 0 || size > kMaxCount) {
    ops::Refuse(name, " has a stride of ", x.strides[0],
                " between sequences, expected one from 0 up that keeps it within ", kMaxCount,
                " items");
  }
  return {x.data, 1, static_cast<int32_t>(size), x.element_bytes == 8};
}

template <const adapter::Signature& kSignature>
PageTable PageTableOf(const adapter::Call<kSignature>& call) {
  const adapter::Layout& blocks = call["block_table"];
  const auto need = [&](const char* name, const adapter::Layout& array, bool with_blocks) {
    if (bool{array} == (with_blocks == bool{blocks})) return array.Row(0);
    ops::Refuse(name, " is ", array ? "given" : "None",
                ", expected either page_indptr, page_indices and last_page_len, or block_table "
                "and kv_lens");
  };
  PageTable table{.paged = true,
                  .num_pages = call.Size("P"),
                  .page_size = call.Size("S"),
                  .indptr = need("page_indptr", call["page_indptr"], false),
                  .page_ids = need("page_indices", call["page_indices"], false),
                  .last_page_len = need("last_page_len", call["last_page_len"], false)};
  const Indices lengths = need("kv_lens", call["kv_lens"], true);
  if (!blocks) return table;
  table.page_ids = FlatIndices("block_table", blocks, blocks.Size(1));
  table.row_pages = blocks.Size(1);
  table.row_stride = static_cast<int32_t>(blocks.strides[0]);
  table.last_page_len = lengths;
  return table;
}

// Without an indptr, each sequence has one token.
template <const adapter::Signature& kSignature>
void CheckOneTokenEach(const adapter::Call<kSignature>& call, const char* indptr) {
  if (call.Size("T") == call.Size("B")) return;
  ops::Refuse(indptr, " is None and there are ", call.Size("T"),
              " tokens, expected None only with one token for each of the ", call.Size("B"),
              " sequences");
}

// A GPU's values are not checked, since that would wait for it.
inline HeadScales HeadScalesOf(const char* name, const adapter::Layout& scales, int32_t kv_heads,
                               const ops::Device& device) {
  if (!scales) return {};
  if (scales.Size(0) != 1 && scales.Size(0) != kv_heads) {
    ops::Refuse(name, " has shape [", scales.Size(0),
                "], expected one value, or one for each of the ", kv_heads, " KV heads");
  }
  const auto* values = static_cast<const float*>(scales.data);
  for (int i = 0; i < scales.Size(0) && !device.is_cuda; ++i) ops::CheckScale(name, values[i]);
  return {values, scales.Size(0) > 1};
}

// The values: half of `pages`, or else `v_pages`.
template <const adapter::Signature& kSignature, class T>
Pages<T> ValuePagesOf(const adapter::Call<kSignature>& call, T* pages, T* v_pages) {
  const int rank = call["pages"].rank;
  if (rank != (v_pages ? 4 : 5)) {
    ops::Refuse("pages has rank ", rank, " and v_pages is ", v_pages ? "a tensor" : "None",
                ", expected one tensor [P,2,Hkv,S,D] or a (k, v) pair of [P,Hkv,S,D]");
  }
  if (v_pages) return call["v_pages"].AsPages(v_pages);
  if (call.Size("Dv") != call.Size("D")) {
    ops::Refuse("the value head size Dv (the last dimension of out or v) is ", call.Size("Dv"),
                ", expected ", call.Size("D"), " as in pages");
  }
  return call["pages"].AsPages(pages, 1);
}

}  // namespace ropewalk
