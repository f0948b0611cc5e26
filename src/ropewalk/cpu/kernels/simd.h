// Vectors of the instruction set that this folder is being compiled for.
//
// The folder is compiled once for each set, into the namespace ROPEWALK_ISA. Nothing in it may
// call an inline function from outside that namespace unless the function is always inlined: the
// linker would keep one copy for all sets. That rules out most of the standard library.
//
// AVX2 and AVX-512 give the same bits, because work either stays within a lane or sums across
// lanes in the order of a 16-lane vector.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "ropewalk/core/config.h"

#define ROPEWALK_UNROLL _Pragma("GCC unroll 32")

namespace ropewalk::cpu::ROPEWALK_ISA {

#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define ROPEWALK_LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ROPEWALK_LANES 8
#else
#define ROPEWALK_LANES 4
#endif

inline constexpr int kLanes = ROPEWALK_LANES;
inline constexpr int kMaxLanes = 16;
inline constexpr int kParts = kMaxLanes / kLanes;  // vectors that stand for one of 16 lanes
inline constexpr float kInfinity = __builtin_huge_valf();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

ROPEWALK_INLINE constexpr int RoundUp(int value, int step) { return CeilDiv(value, step) * step; }

template <class To, class From>
ROPEWALK_INLINE To BitCast(From from) {
  return __builtin_bit_cast(To, from);
}

ROPEWALK_INLINE Vec Splat(float value) { return value - Vec{}; }

template <class V>
ROPEWALK_INLINE V LoadRaw(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
ROPEWALK_INLINE void StoreRaw(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

// Touches only the first `count` lanes' memory; the other lanes are zero.
template <class V>
ROPEWALK_INLINE V LoadRaw(const void* source, int count) {
#if ROPEWALK_LANES == 16
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64) return BitCast<V>(_mm512_maskz_loadu_epi32(mask, source));
  if constexpr (sizeof(V) == 32) return BitCast<V>(_mm256_maskz_loadu_epi16(mask, source));
  if constexpr (sizeof(V) == 16) return BitCast<V>(_mm_maskz_loadu_epi8(mask, source));
#else
  if (count == kLanes) return LoadRaw<V>(source);
  V value{};
  std::memcpy(&value, source, count * sizeof value[0]);
  return value;
#endif
}

template <class V>
ROPEWALK_INLINE void StoreRaw(void* target, V value, int count) {
#if ROPEWALK_LANES == 16
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi32(target, mask, BitCast<__m512i>(value));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi16(target, mask, BitCast<__m256i>(value));
  if constexpr (sizeof(V) == 16) _mm_mask_storeu_epi8(target, mask, BitCast<__m128i>(value));
#else
  if (count == kLanes) return StoreRaw(target, value);
  std::memcpy(target, &value, count * sizeof value[0]);
#endif
}

// a * b + c. The compiler fuses nothing by itself, since that would let it choose the bits.
ROPEWALK_INLINE Vec Fma(Vec a, Vec b, Vec c) {
#if ROPEWALK_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif ROPEWALK_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Keeps the compiler from loading a value again for each use.
ROPEWALK_INLINE Vec InRegister(Vec x) {
#ifdef __SSE2__
  asm("" : "+v"(x));
#endif
  return x;
}

// Gives `b` if either is NaN.
ROPEWALK_INLINE Vec Larger(Vec a, Vec b) {
#if ROPEWALK_LANES == 16
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif ROPEWALK_LANES == 8
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// The coefficients come highest power first.
template <class... Rest>
ROPEWALK_INLINE Vec Polynomial(Vec x, float highest, Rest... rest) {
  Vec sum = Splat(highest);
  ((sum = Fma(sum, x, Splat(rest))), ...);
  return sum;
}

#if ROPEWALK_LANES == 16
#define ROPEWALK_EACH_LANE(f)                                                                    \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#elif ROPEWALK_LANES == 8
#define ROPEWALK_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define ROPEWALK_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

ROPEWALK_INLINE Ints LaneNumbers() { return Ints{ROPEWALK_EACH_LANE(int32_t)}; }

// Lane i is lane `kPick(i)` of `a` followed by `b`.
template <auto kPick>
ROPEWALK_INLINE Vec Shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ROPEWALK_EACH_LANE(kPick));
#else
  constexpr Ints kPicks{ROPEWALK_EACH_LANE(kPick)};
  return __builtin_shuffle(a, b, kPicks);
#endif
}

// Picks for Shuffle, which see a vector as alternating even and odd runs of `kRun` lanes.
template <int kRun>
struct Runs {
  static constexpr int Swapped(int i) { return i ^ kRun; }
  static constexpr int Evens(int i) { return i & kRun ? kLanes + i - kRun : i; }
  static constexpr int Odds(int i) { return i & kRun ? kLanes + i : i + kRun; }
  static constexpr int EvenThenOdd(int i) { return i & kRun ? kLanes + i : i; }
  static constexpr int OddThenEven(int i) { return i & kRun ? kLanes + i - kRun : i + kRun; }
};

template <int kRun>
ROPEWALK_INLINE Vec SwapRuns(Vec x) {
  return Shuffle<Runs<kRun>::Swapped>(x, x);
}

// These two leave their result in every lane.
template <int kRun = kLanes / 2>
ROPEWALK_INLINE Vec MaxOfLanes(Vec x) {
  if constexpr (kRun == 0)
    return x;
  else
    return MaxOfLanes<kRun / 2>(Larger(x, SwapRuns<kRun>(x)));
}

template <int kRun = kLanes / 2>
ROPEWALK_INLINE Vec SumOfLanes(Vec x) {
  if constexpr (kRun == 0)
    return x;
  else
    return SumOfLanes<kRun / 2>(x + SwapRuns<kRun>(x));
}

// Lane i is the sum of the lanes of `vectors[i]`. Overwrites `vectors`.
template <int kRun = kLanes / 2>
ROPEWALK_INLINE Vec SumOfEach(Vec (&vectors)[kLanes]) {
  ROPEWALK_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const Vec a = vectors[i], b = vectors[i + kRun];
    vectors[i] = Shuffle<Runs<kRun>::EvenThenOdd>(a, b) + Shuffle<Runs<kRun>::OddThenEven>(a, b);
  }
  if constexpr (kRun == 1)
    return vectors[0];
  else
    return SumOfEach<kRun / 2>(vectors);
}

template <int kRun = kLanes / 2>
ROPEWALK_INLINE void Transpose(Vec (&vectors)[kLanes]) {
  ROPEWALK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    const Vec a = vectors[i], b = vectors[i + kRun];
    vectors[i] = Shuffle<Runs<kRun>::Evens>(a, b);
    vectors[i + kRun] = Shuffle<Runs<kRun>::Odds>(a, b);
  }
  if constexpr (kRun > 1) Transpose<kRun / 2>(vectors);
}

// A number as a type, to hand a run-time choice to a template.
template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// Calls `body(Constant<count>)`, for a count from 1 to `kMost`.
template <int kMost, class Body>
ROPEWALK_INLINE void WithConstant(int count, Body&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
