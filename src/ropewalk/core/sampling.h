// The arithmetic of SampleParams, which both back ends follow. For one row:
//
// 1. The peak is the first token with the highest OrderKey. It is the result if the temperature is
//    0 or its logit is not finite.
// 2. Top-k keeps the keys from the k-th highest up.
// 3. Top-p below 1 keeps the keys from the highest one up at which the Mass of what is kept reaches
//    MassWanted(the Mass that top-k kept).
// 4. The result is the first kept token with the highest Score + Gumbel(Hash).
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "ropewalk/core/config.h"

namespace ropewalk::sampling {

inline constexpr uint32_t kInfinityKey = 0xFF800000;
inline constexpr uint32_t kNanKey = 0xFFFFFFFF;

// Orders logits as unsigned integers. Both zeros share a key, as do all NaNs. No key is 0.
ROPEWALK_INLINE uint32_t OrderKey(float logit) {
  uint32_t bits;
  memcpy(&bits, &logit, sizeof bits);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return kNanKey;
  return bits >> 31 ? 0x80000000 - magnitude : 0x80000000 + magnitude;
}

ROPEWALK_INLINE bool IsFinite(uint32_t key) {
  return 0u - kInfinityKey < key && key < kInfinityKey;
}

// The log of a token's probability over the peak's.
ROPEWALK_INLINE float Score(float logit, float peak, float temperature) {
  return (logit - peak) / temperature;
}

// That ratio in fixed point, so that sums are exact in any order. 2^30 tokens fit in 64 bits.
ROPEWALK_INLINE uint64_t Mass(float score) {
  return score < -23.0f ? 0 : static_cast<int64_t>(expf(score) * 0x1p32f);
}

// From 1 to `total`.
ROPEWALK_INLINE uint64_t MassWanted(uint64_t total, float top_p) {
  return Clamp<uint64_t>(static_cast<uint64_t>(static_cast<double>(total) * top_p), 1, total);
}

// Step `index` of the SplitMix64 sequence that starts at `state`.
ROPEWALK_INLINE uint64_t Hash(uint64_t state, uint64_t index) {
  uint64_t x = state + (index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// A token's random bits are Hash(RowState(seed, counter), token).
ROPEWALK_INLINE uint64_t RowState(uint64_t seed, int64_t counter) {
  return Hash(Hash(seed, 0), static_cast<uint64_t>(counter));
}

// Small bits give large noise, since floats are dense near 0: that keeps the long tail by which
// unlikely tokens win. The noise is finite, and below ln 2 x (the leading zeros of `bits` + 1).
ROPEWALK_INLINE float Gumbel(uint64_t bits) {
  const float uniform = static_cast<float>(static_cast<int64_t>(bits >> 1 | 1)) * 0x1p-63f;
  return -logf(-log1pf(-Min(uniform, 1.0f - 0x1p-24f)));
}

}  // namespace ropewalk::sampling
