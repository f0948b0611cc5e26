// Element types.
#pragma once

#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2 };

ROPEWALK_INLINE constexpr bool IsFp8(DType dtype) { return dtype >= DType::kFloat8E4M3; }

ROPEWALK_INLINE constexpr int ByteSize(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : IsFp8(dtype) ? 1 : 2;
}

}  // namespace ropewalk
