// The paging arguments that the direct functions share.
#pragma once

#include "ropewalk/core/paging.h"
#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/bind.h"

#define ROPEWALK_PAGE_TABLE \
  "page_indptr: index[B+1], page_indices: index[N], last_page_len: index[B]"

namespace ropewalk {

template <const adapter::Signature& kSignature>
PageTable PageTableOf(const adapter::Call<kSignature>& call, Indices page_indptr,
                      Indices page_indices, Indices last_page_len) {
  return {.paged = true,
          .num_pages = call.Size("P"),
          .page_size = call.Size("S"),
          .indptr = page_indptr,
          .page_ids = page_indices,
          .last_page_len = last_page_len};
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
