#include "ropewalk/cuda/attention/descriptors.h"

#include <numeric>

#include "ropewalk/cuda/runtime/tma.h"

namespace ropewalk::cuda {
namespace {

struct Axis {
  int64_t size;
  int64_t stride;
  int box;
};

// `panels` above 1 puts them all in one box.
TmaDescriptor Box(const void* data, DType dtype, int dim, int panels, Axis inner, Axis middle,
                  Axis outer) {
  const int bytes = ByteSize(dtype);
  const int panel_width = 128 / bytes;
  const Axis axes[] = {
      inner, {panels > 1 ? dim / panel_width : 1, panel_width, panels}, middle, outer};
  cuuint64_t sizes[5] = {static_cast<cuuint64_t>(panels > 1 ? panel_width : dim)};
  cuuint64_t strides[4];
  cuuint32_t box[5] = {static_cast<cuuint32_t>(panel_width)};
  TmaDescriptor tensor{};
  for (int i = 0; i < 4; ++i) {
    const int64_t stride = axes[i].size == 1 ? panel_width : axes[i].stride;
    const bool aligned = (reinterpret_cast<uintptr_t>(data) | bytes * stride) % 16 == 0;
    if (axes[i].size < 1 || stride <= 0 || stride >= int64_t{1} << 39 || !aligned) return tensor;
    sizes[i + 1] = axes[i].size;
    strides[i] = bytes * stride;
    box[i + 1] = axes[i].box;
  }
  if (EncodeTensorMap(tensor.map, data, bytes, 5, sizes, strides, box,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B))
    tensor.box_rows = inner.box * middle.box;
  tensor.all_panels = panels > 1;
  return tensor;
}

}  // namespace

TmaDescriptor DescribeRows(const AttentionParams& p, Rows<const void> tensor, int64_t gap, int dim,
                           int rows) {
  const int heads = Min(p.GroupSize(), rows);
  if (rows % heads != 0 || p.GroupSize() % heads != 0) return {};
  const bool padded = p.padding.tokens > 0;
  const int64_t tokens = padded ? p.padding.tokens : p.num_tokens;
  return Box(tensor.data, p.dtype, dim, 1, {p.num_qo_heads, tensor.head_stride, heads},
             {tokens, tensor.token_stride, rows / heads},
             {padded ? p.num_sequences : 1, tokens * tensor.token_stride + gap, 1});
}

KvDescriptors DescribePages(const AttentionParams& p, int band_rows, int panels) {
  const PageTable& table = p.table;
  const int rows = table.IsOnePageEach() ? band_rows : std::gcd(table.page_size, band_rows);
  // The swizzle repeats every 8 rows.
  if (rows < 8) return {};
  const auto box = [&](const Pages<const void>& pages, int dim) {
    const bool all_panels = rows == band_rows && dim * ByteSize(p.kv_dtype) % 128 == 0;
    return Box(pages.data, p.kv_dtype, dim, all_panels ? panels : 1,
               {table.page_size, pages.slot_stride, rows}, {p.num_kv_heads, pages.head_stride, 1},
               {table.paged ? table.num_pages : 1, pages.page_stride, 1});
  };
  const KvDescriptors kv{box(p.k, p.qk_dim), box(p.v, p.v_dim)};
  return kv.k.box_rows == kv.v.box_rows ? kv : KvDescriptors{};
}

}  // namespace ropewalk::cuda
