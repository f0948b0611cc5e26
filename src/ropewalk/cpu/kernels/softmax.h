// Online softmax (Milakov and Gimelshein, 2018): a row keeps its maximum and its sum, and what it
// has accumulated is rescaled when the maximum grows. Attention and merging share this arithmetic.
// It calls no maths library, whose results differ between machines.
#pragma once

#include "ropewalk/cpu/kernels/convert.h"
#include "ropewalk/cpu/kernels/simd.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

inline constexpr float kLog2E = 1.44269504f;

// 2^x = power * (1 + fraction * slope), for x in [-126, 127].
struct Exp2Parts {
  Vec power, fraction, slope;
};

ROPEWALK_INLINE Exp2Parts SplitExp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127 in the low bits
  const Vec rounded = x + kRounder;
  const Vec fraction = x - (rounded - kRounder);
  return {BitCast<Vec>(BitCast<Words>(rounded) << 23), fraction,
          Polynomial(fraction, 1.54614478e-4f, 1.33908668e-3f, 9.61805694e-3f, 5.55035695e-2f,
                     0.240226507f, 0.693147182f)};
}

// For x <= 0. Tiny results become 0, which keeps slow subnormals out of the products after it.
ROPEWALK_INLINE Vec Exp2(Vec x) {
  const Exp2Parts parts = SplitExp2(x);
  return x < -100.0f ? Vec{} : parts.power * Fma(parts.fraction, parts.slope, Splat(1.0f));
}

// For normal x > 0.
ROPEWALK_INLINE Vec Log2(Vec x) {
  const Words bits = BitCast<Words>(x);
  const Ints exponent = BitCast<Ints>(bits - BitCast<uint32_t>(0.70710678f)) >> 23;
  const Vec mantissa = BitCast<Vec>(bits - (BitCast<Words>(exponent) << 23));
  const Vec t = (mantissa - 1.0f) / (mantissa + 1.0f);
  constexpr float k = 2 * kLog2E;
  const Vec series = Polynomial(t * t, k / 9, k / 7, k / 5, k / 3, k);
  return x == x ? Fma(t, series, __builtin_convertvector(exponent, Vec)) : x;
}

// From e^2x - 1 with no cancellation, so that a large cap leaves small scores as they are.
ROPEWALK_INLINE Vec Tanh(Vec x) {
  const Vec exponent = BitCast<Vec>(BitCast<Words>(x) & ~kSignBit) * (2 * kLog2E);
  const Exp2Parts parts = SplitExp2(exponent > 32.0f ? Splat(32.0f) : exponent);
  const Vec less_one = Fma(parts.power, parts.fraction * parts.slope, parts.power - 1.0f);
  const Vec magnitude = less_one / (less_one + 2.0f);
  return BitCast<Vec>(BitCast<Words>(magnitude) | (BitCast<Words>(x) & kSignBit));
}

// A score weighs 2^(score * scale). Maxima are subtracted before scaling, so the differences
// between huge scores stay exact. A hidden score, and the maximum of no scores, is -inf.
struct Softmax {
  float scale = 1.0f;      // above 0
  float cap_scale = 0.0f;  // if not 0, a score is tanh(dot product * cap_scale)

  ROPEWALK_INLINE void Cap(float* scores, int count) const {
    if (cap_scale == 0) return;
    for (int i = 0; i < count; i += kLanes) Store(scores + i, Tanh(Load(scores + i) * cap_scale));
  }

  // What to subtract from scores whose maximum is `max`.
  static ROPEWALK_INLINE Vec SafeMax(Vec max) { return max == -kInfinity ? Vec{} : max; }

  ROPEWALK_INLINE Vec Weight(Vec score, Vec safe_max) const {
    return Exp2((score - safe_max) * scale);
  }

  // The factor for sums that were made under `max`, once the maximum has become `new_max`.
  ROPEWALK_INLINE Vec Rescale(Vec max, Vec new_max) const {
    return max == new_max ? Splat(1.0f) : Weight(max, new_max);
  }

  // Two sums of weights, each under its own maximum, as one.
  struct Merged {
    Vec max, sum, rescale_a, rescale_b;
  };

  ROPEWALK_INLINE Merged Merge(Vec max_a, Vec sum_a, Vec max_b, Vec sum_b) const {
    const Vec max = Larger(max_a, max_b);
    const Vec rescale_a = Rescale(max_a, max), rescale_b = Rescale(max_b, max);
    return {max, Fma(sum_a, rescale_a, sum_b * rescale_b), rescale_a, rescale_b};
  }
};

}  // namespace ropewalk::cpu::ROPEWALK_ISA
