// Division by a number that is fixed for a launch, as a multiplication.
#pragma once

#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk::cuda {

struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1u << 31;
  uint32_t shift = 31;

  static Divisor Of(int32_t value) {
    uint32_t shift = 31;
    while ((int64_t{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<uint32_t>(CeilDiv<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  // Exact for 0 <= n < 2^31.
  ROPEWALK_INLINE int32_t Quotient(int32_t n) const {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
  ROPEWALK_INLINE int32_t Remainder(int32_t n) const { return n - Quotient(n) * value; }
  ROPEWALK_INLINE friend int32_t operator/(uint32_t n, const Divisor& divisor) {
    return divisor.Quotient(n);
  }
};

}  // namespace ropewalk::cuda
