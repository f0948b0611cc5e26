// Encodes TMA descriptors.
#pragma once

#include <cuda.h>

#include "ropewalk/core/views.h"

namespace ropewalk::cuda {

// For boxes with the 128-byte swizzle, of elements of 1 or 2 bytes. The innermost axis comes first,
// and has no stride; the others count bytes. False if TMA cannot describe the tensor.
bool EncodeTensorMap(CUtensorMap& map, const void* data, int element_bytes, int rank,
                     const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                     CUtensorMapL2promotion promotion);

// A matrix of 16-bit elements, in boxes of `box_rows` x 64. Throws std::invalid_argument.
CUtensorMap DescribeMatrix(Matrix<const void> matrix, int rows, int features, int box_rows);

}  // namespace ropewalk::cuda
