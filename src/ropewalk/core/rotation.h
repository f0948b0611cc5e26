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
};

// How frequencies change once a call's highest position + 1 exceeds `threshold`.
struct LengthRule {
  enum class Kind : uint8_t { kFixed, kSwitch /* longrope */, kStretch /* dynamic NTK */ };
  Kind kind = Kind::kFixed;
  int64_t threshold = 0;
  double factor = 1.0;                 // kStretch
  const double* long_turns = nullptr;  // kSwitch; like Rotation::turns
};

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
