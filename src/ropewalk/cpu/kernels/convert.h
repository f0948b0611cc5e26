// Loads and stores of every element type as vectors of float. Stores round to nearest even.
#pragma once

#include "ropewalk/core/dtype.h"
#include "ropewalk/cpu/kernels/simd.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Fp8 : uint8_t {};
enum class Fp8E5M2 : uint8_t {};
enum class Visible : uint8_t {};  // a bool of an attention mask

// Calls `body(T{})` with the element type of a tensor that is not FP8.
template <class Body>
ROPEWALK_INLINE void WithType(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Half{});
  if (dtype == DType::kBFloat16) return body(BFloat{});
  body(float{});
}

template <class Body>
ROPEWALK_INLINE void WithCacheType(DType dtype, Body&& body) {
  if (dtype == DType::kFloat8E4M3) return body(Fp8{});
  if (dtype == DType::kFloat8E5M2) return body(Fp8E5M2{});
  WithType(dtype, body);
}

ROPEWALK_INLINE Words Widen(Shorts x) {
#if ROPEWALK_LANES == 16
  return BitCast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, BitCast<__m256i>(x)));
#elif ROPEWALK_LANES == 8
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

ROPEWALK_INLINE Shorts WidenSigned(Bytes x) {
#if ROPEWALK_LANES == 16
  return BitCast<Shorts>(_mm256_cvtepi8_epi16(BitCast<__m128i>(x)));
#elif ROPEWALK_LANES == 8
  return BitCast<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(BitCast<int64_t>(x))));
#else
  return (__builtin_convertvector(x, Shorts) ^ 0x80) - 0x80;
#endif
}

// The bits of a magnitude in a narrower float format, which it must not overflow.
template <int kMantissaBits, int kBias>
ROPEWALK_INLINE Words Narrow(Words magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = (127 - kBias) << 23;
  constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);
  // A float whose last place is worth the format's smallest step; adding to it rounds.
  constexpr uint32_t kAligner = kSmallestNormal + (kDropped << 23);
  const Words subnormal =
      BitCast<Words>(BitCast<Vec>(magnitude) + BitCast<float>(kAligner)) - kAligner;
  const Words rounding = (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  return magnitude < kSmallestNormal ? subnormal : (magnitude - kRebias + rounding) >> kDropped;
}

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;

template <class T>
struct Format;

template <>
struct Format<float> {
  using Raw = Vec;
  static ROPEWALK_INLINE Vec Decode(Vec x) { return x; }
  static ROPEWALK_INLINE Vec Encode(Vec x) { return x; }
};

template <>
struct Format<Half> {
  using Raw = Shorts;

  static ROPEWALK_INLINE Vec Decode(Shorts x) {
#if ROPEWALK_LANES == 16
    return _mm512_maskz_cvtph_ps(0xFFFF, BitCast<__m256i>(x));
#elif ROPEWALK_LANES == 8
    return _mm256_cvtph_ps(BitCast<__m128i>(x));
#else
    const Ints magnitude = BitCast<Ints>(Widen(x) & 0x7FFF);
    const Ints subnormal = BitCast<Ints>(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    const Ints rebias = magnitude < 0x7C00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23);
    const Ints bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
    return BitCast<Vec>(BitCast<Words>(bits) | (Widen(x) << 16 & kSignBit));
#endif
  }

  static ROPEWALK_INLINE Shorts Encode(Vec x) {
#if ROPEWALK_LANES == 16
    return BitCast<Shorts>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif ROPEWALK_LANES == 8
    return BitCast<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    const Words magnitude = BitCast<Words>(x) & ~kSignBit;
    const Words beyond = magnitude > kInfinityBits ? Words{} + 0x7E00 : Words{} + 0x7C00;
    const Words bits = magnitude < BitCast<uint32_t>(65536.0f) ? Narrow<10, 15>(magnitude) : beyond;
    return __builtin_convertvector(bits | (BitCast<Words>(x) & kSignBit) >> 16, Shorts);
#endif
  }
};

template <>
struct Format<BFloat> {
  using Raw = Shorts;

  static ROPEWALK_INLINE Vec Decode(Shorts x) { return BitCast<Vec>(Widen(x) << 16); }

  static ROPEWALK_INLINE Shorts Encode(Vec x) {
    const Words bits = BitCast<Words>(x);
    const Words rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
    return __builtin_convertvector(rounded >> 16, Shorts);
  }
};

// float8_e4m3fn: no infinity, and NaN where all seven bits are set.
template <>
struct Format<Fp8> {
  using Raw = Bytes;

  // In a half's fields the bits mean 1/256 of their value. Only NaN carries into bit 14.
  static ROPEWALK_INLINE Vec Decode(Bytes x) {
    const Shorts shifted = WidenSigned(x) << 7;
    return Format<Half>::Decode(shifted ^ ((shifted + 0x80) & 0x4000)) * 256.0f;
  }

  // Saturates.
  static ROPEWALK_INLINE Bytes Encode(Vec x) {
    const Words magnitude = BitCast<Words>(x) & ~kSignBit;
    const Words beyond = magnitude > kInfinityBits ? Words{} + 0x7F : Words{} + 0x7E;
    const Words bits = magnitude < BitCast<uint32_t>(448.0f) ? Narrow<3, 7>(magnitude) : beyond;
    return __builtin_convertvector(bits | (BitCast<Words>(x) & kSignBit) >> 24, Bytes);
  }
};

// float8_e5m2: the upper byte of a half.
template <>
struct Format<Fp8E5M2> {
  using Raw = Bytes;

  static ROPEWALK_INLINE Vec Decode(Bytes x) { return Format<Half>::Decode(WidenSigned(x) << 8); }

  // Saturates.
  static ROPEWALK_INLINE Bytes Encode(Vec x) {
    const Words magnitude = BitCast<Words>(x) & ~kSignBit;
    const Words beyond = magnitude > kInfinityBits ? Words{} + 0x7F : Words{} + 0x7B;
    const Words bits = magnitude < BitCast<uint32_t>(57344.0f) ? Narrow<2, 15>(magnitude) : beyond;
    return __builtin_convertvector(bits | (BitCast<Words>(x) & kSignBit) >> 24, Bytes);
  }
};

// As a bias.
template <>
struct Format<Visible> {
  using Raw = Bytes;

  static ROPEWALK_INLINE Vec Decode(Bytes x) {
    return Widen(WidenSigned(x)) == 0 ? Splat(-kInfinity) : Vec{};
  }
};

// Each takes an optional count of lanes, as LoadRaw does.
template <class T, class... Count>
ROPEWALK_INLINE Vec Load(const T* source, Count... count) {
  return Format<T>::Decode(LoadRaw<typename Format<T>::Raw>(source, count...));
}

template <class T, class... Count>
ROPEWALK_INLINE void Store(T* target, Vec value, Count... count) {
  StoreRaw(target, Format<T>::Encode(value), count...);
}

template <class T>
ROPEWALK_INLINE float LoadOne(const T* source) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return *source;
  } else {
    return Format<T>::Decode(Shorts{static_cast<uint16_t>(*source)})[0];
  }
}

// Calls `body(i)` for each whole vector of `size` elements, then `body(i, count)` for the rest.
template <class Body>
ROPEWALK_INLINE void ForEachVector(int size, Body&& body) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i);
  if (i < size) body(i, size - i);
}

template <class From, class To>
ROPEWALK_INLINE void Convert(const From* source, To* target, int size) {
  ForEachVector(size, [=](int i, auto... n) { Store(target + i, Load(source + i, n...), n...); });
}

// Keeps every bit, even of a signalling NaN.
template <class T>
ROPEWALK_INLINE void Convert(const T* source, T* target, int size) {
  ForEachVector(size, [=](int i, auto... n) {
    StoreRaw(target + i, LoadRaw<typename Format<T>::Raw>(source + i, n...), n...);
  });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
