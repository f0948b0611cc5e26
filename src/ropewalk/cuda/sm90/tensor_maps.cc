#include "ropewalk/cuda/sm90/tensor_maps.h"

#include <array>
#include <numeric>

#include "ropewalk/cuda/common/launch.h"

namespace ropewalk::cuda::sm90 {
namespace {

struct Axis {
  int64_t size;
  int64_t stride;
  int box;
};

// Found at run time, so that the library loads without a driver.
auto Encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault), "find the tensor map encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

BoxedTensor Box(const void* data, int dim, const std::array<Axis, 3>& axes) {
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(dim)};
  cuuint64_t strides[3];
  cuuint32_t box[4] = {64};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  BoxedTensor tensor{};
  for (int i = 0; i < 3; ++i) {
    const int64_t stride = axes[i].size == 1 ? dim : axes[i].stride;
    if (axes[i].size < 1 || stride <= 0 || stride >= int64_t{1} << 39) return tensor;
    sizes[i + 1] = axes[i].size;
    strides[i] = 2 * stride;
    box[i + 1] = axes[i].box;
  }
  const auto encode = [&] {
    return Encoder()(&tensor.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes, strides, box, steps,
                     CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (encode() == CUDA_SUCCESS) tensor.box_rows = axes[0].box * axes[1].box;
  return tensor;
}

}  // namespace

BoxedTensor BoxQueries(const AttentionParams& p, int tile_rows) {
  const int group = p.GroupSize();
  if (tile_rows % group != 0 || Tune("NOTMA", 0)) return {};
  return Box(p.q.data, p.qk_dim, {{{p.num_qo_heads, p.q.head_stride, group}, {p.num_tokens, p.q.token_stride, tile_rows / group}, {1, 0, 1}}});
}

BoxedTensor BoxPages(const AttentionParams& p, const Pages<const void>& pages, int dim) {
  const PageTable& table = p.table;
  const int rows = table.paged ? std::gcd(table.page_size, kMaxBoxRows) : Tune("BOX", kMaxBoxRows);
  // The swizzle repeats every 8 rows.
  if (rows < 8 || Tune("NOTMA", 0)) return {};
  return Box(pages.data, dim, {{{table.page_size, pages.slot_stride, rows}, {p.num_kv_heads, pages.head_stride, 1}, {table.paged ? table.num_pages : 1, pages.page_stride, 1}}});
}

}  // namespace ropewalk::cuda::sm90
