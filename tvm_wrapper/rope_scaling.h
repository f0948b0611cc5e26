// From the RoPE settings of a Hugging Face config to frequencies.
// Bad settings throw std::invalid_argument; the caller adds the function's name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "ropewalk/core/frequencies.h"

namespace ropewalk {

class ScalingDict;

struct RopeSettings {
  // The JSON text of `rope_scaling`, of `rope_parameters` or of a whole config. "", "null" and "{}"
  // mean no scaling.
  std::string_view scaling;
  int64_t head_dim = 0;
  // Absent: the whole head, or the part that the dict names.
  std::optional<int64_t> rotary_dim;
  double theta = 1e4;           // the dict's `rope_theta` overrides it
  double position_scale = 1.0;  // multiplies the position
  bool interleave = false;      // the dict may ask for it too
  bool sections_only = false;   // for a table, which holds the frequencies already

  bool operator==(const RopeSettings&) const = default;
};

// For calls that choose by their own highest position. Each thread remembers its recent settings,
// so a repeated call neither parses nor locks.
std::shared_ptr<const Frequencies> FrequenciesFor(const RopeSettings& settings);

// For a cache, whose stored keys must not depend on the batch: the frequencies of a sequence of
// `length` tokens. `longrope_factors`, if any, replace the dict's lists; as in TVM, they are the
// long factors and then the short ones.
std::shared_ptr<const Frequencies> FixedFrequenciesFor(
    const RopeSettings& settings, int64_t length, std::span<const float> longrope_factors = {});
// The same, with a layer's dict from DictOfLayer in place of the text.
std::shared_ptr<const Frequencies> FixedFrequenciesFor(const ScalingDict& dict,
                                                       const RopeSettings& settings, int64_t length,
                                                       std::span<const float> longrope_factors);

}  // namespace ropewalk
