#include "ropewalk/cuda/runtime/tma.h"

#include <stdexcept>

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

bool EncodeTensorMap(CUtensorMap& map, const void* data, int element_bytes, int rank,
                     const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                     CUtensorMapL2promotion promotion) {
  static const auto encode =
      DriverFunction<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  const auto type =
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return encode(&map, type, rank, const_cast<void*>(data), sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

CUtensorMap DescribeMatrix(Matrix<const void> matrix, int rows, int features, int box_rows) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(features), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride = 2 * (rows == 1 ? features : matrix.row_stride);
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows)};
  CUtensorMap map;
  // DRAM is several percent faster in runs of 256 bytes, and the next box reads the other half.
  if (EncodeTensorMap(map, matrix.data, 2, 2, sizes, &stride, box,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_256B))
    return map;
  throw std::invalid_argument("x or a weight has a row stride that TMA cannot follow");
}

}  // namespace ropewalk::cuda
