// Element types.
#pragma once

#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat8E4M3 };

ROPEWALK_INLINE constexpr int ByteSize(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kFloat8E4M3 ? 1 : 2;
}

}  // namespace ropewalk
