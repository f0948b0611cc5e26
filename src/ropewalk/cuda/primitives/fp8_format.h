// The constants that widen either FP8 type to either 16-bit type, so that one kernel reads both.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"

namespace ropewalk::cuda {

// The factors are pairs of the 16-bit type.
struct Fp8Format {
  uint32_t shift;     // the power of two that moves a byte's exponent to that type's
  uint32_t mask;      // the sign, and the bits so moved
  uint32_t rebias;    // the power of two that makes up for the exponent bias
  uint32_t overflow;  // takes to infinity exactly the codes that are not finite numbers
  bool is_e5m2 = false;

  static constexpr Fp8Format Of(DType stored, DType wide) {
    // Such a code reads as 480 in e4m3, and in e5m2 as 2^16 or more.
    if (wide == DType::kFloat16) {
      if (stored == DType::kFloat8E5M2)
        return {256, 0xff00ff00, 0x3c003c00, 0x3c003c00, true};  // 1, 1
      return {128, 0xbf80bf80, 0x5c005c00, 0x58605860};          // 2^8, 140
    }
    if (stored == DType::kFloat8E5M2)
      return {32, 0x8fe08fe0, 0x77807780, 0x77807780, true};  // 2^112, 2^112
    return {16, 0x87f087f0, 0x7b807b80, 0x7b0c7b0c};          // 2^120, 140 * 2^112
  }
};

}  // namespace ropewalk::cuda
