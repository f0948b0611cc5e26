// What a rotary embedding does to a head, once its frequencies are known.
#pragma once

#include <cmath>
#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk {

// Pair i turns by `position * turns[i]` full circles and is multiplied by `magnitude`.
struct Rotation {
  int32_t dim = 0;           // leading features that turn; even; 0 for no rotation
  bool interleaved = false;  // pair i is features (2i, 2i + 1), not (i, i + dim / 2)
  float magnitude = 1.0f;
  const double* turns = nullptr;  // [dim / 2], in host memory for every device

  bool operator==(const Rotation&) const = default;
};

// How frequencies change once a call's highest position + 1 exceeds `threshold`.
struct LengthRule {
  enum class Kind : uint8_t { kFixed, kSwitch /* longrope */, kStretch /* dynamic NTK */ };
  Kind kind = Kind::kFixed;
  int64_t threshold = 0;
  double factor = 1.0;                 // kStretch
  const double* long_turns = nullptr;  // kSwitch; like Rotation::turns
  float long_magnitude = 0.0f;         // kSwitch; 0 keeps the magnitude

  bool operator==(const LengthRule&) const = default;
};

inline constexpr int kMaxAxes = 3;

// Multimodal RoPE: a token has a position on each axis, and each pair follows one of them.
struct Sections {
  enum class Order : uint8_t {
    kConsecutive,   // Qwen2-VL: the pairs of axis 0, then those of axis 1, and so on
    kInterleaved,   // Qwen3-VL: the axes take turns, and axis 0 gets those that another has no pair
                    // for
    kSpatialFirst,  // ERNIE 4.5 VL: axes 1 and 2 take turns, and `pairs` lists axis 0 last
    kUnsupported,
  };
  Order order = Order::kConsecutive;
  int32_t axes = 1;
  int32_t pairs[kMaxAxes] = {};

  ROPEWALK_INLINE int AxisOf(int pair) const {
    if (axes == 1) return 0;
    if (order == Order::kSpatialFirst) return pair < pairs[0] + pairs[1] ? 1 + pair % 2 : 0;
    if (order == Order::kConsecutive) return (pair >= pairs[0]) + (pair >= pairs[0] + pairs[1]);
    const int axis = axes == 2 ? pair % 2 : pair % 3;
    return pair < axes * pairs[axis] ? axis : 0;
  }
  bool operator==(const Sections&) const = default;
};

// Ministral 3's `llama_4_scaling_beta`: a query grows with each `period` positions before it.
struct QueryScale {
  float beta = 0.0f;
  int64_t period = 1;
  int64_t lead = 0;  // it grows this many positions early

  ROPEWALK_INLINE explicit operator bool() const { return beta != 0; }
  ROPEWALK_INLINE float At(int64_t position) const {
    if (beta == 0 || position < period - lead) return 1.0f;
    return 1 + beta * logf(1 + static_cast<float>((position + lead) / period));
  }
  bool operator==(const QueryScale&) const = default;
};

ROPEWALK_INLINE float MagnitudeAtLength(const Rotation& rotation, const LengthRule& rule,
                                        int64_t length) {
  return rule.long_magnitude > 0 && length > rule.threshold ? rule.long_magnitude
                                                            : rotation.magnitude;
}

ROPEWALK_INLINE double TurnsAtLength(const Rotation& rotation, const LengthRule& rule, int pair,
                                     int64_t length) {
  if (rule.kind == LengthRule::Kind::kFixed || length <= rule.threshold)
    return rotation.turns[pair];
  if (rule.kind == LengthRule::Kind::kSwitch) return rule.long_turns[pair];
  if (pair == 0) return rotation.turns[0];
  const double growth =
      rule.factor * static_cast<double>(length) / static_cast<double>(rule.threshold) -
      (rule.factor - 1);
  return rotation.turns[pair] * pow(growth, -2.0 * pair / (rotation.dim - 2));
}

}  // namespace ropewalk
