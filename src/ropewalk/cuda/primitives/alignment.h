// What wide loads and stores ask of an address.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"

namespace ropewalk::cuda {

// Whether a matrix, or a vector with a stride of 0, starts each row at a multiple of 16 bytes.
inline bool HasAlignedRows(const void* data, int64_t row_stride, DType dtype) {
  return (reinterpret_cast<uintptr_t>(data) | row_stride * ByteSize(dtype)) % 16 == 0;
}

}  // namespace ropewalk::cuda
