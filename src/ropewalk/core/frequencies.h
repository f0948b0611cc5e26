// The one definition of RoPE's frequencies. The formulas follow transformers, in float64.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "ropewalk/core/rotation.h"

namespace ropewalk {

struct NoScaling {};

struct LinearScaling {
  double factor = 1.0;
};

// Gemma 4: only the leading part of the pairs turns, at the frequencies of the whole width.
struct ProportionalScaling {
  double factor = 1.0;
  double part = 1.0;
};

// HunYuan: theta is multiplied by alpha^(dim / (dim - 2)), at every length.
struct AlphaScaling {
  double alpha = 1.0;
};

// Dynamic NTK: theta grows once a sequence is longer than `trained_length`.
struct DynamicScaling {
  double factor = 1.0;
  int64_t trained_length = 0;
};

// Llama 3 and 4: slows the pairs that turn fewer than `low_turns` times in `trained_length`, keeps
// those that turn more than `high_turns` times, and blends the rest.
struct BandScaling {
  double factor = 1.0;
  double low_turns = 1.0;
  double high_turns = 4.0;
  int64_t trained_length = 0;
};

struct YarnScaling {
  double factor = 1.0;
  int64_t trained_length = 0;
  double beta_fast = 32.0;
  double beta_slow = 1.0;
  bool truncate = true;  // rounds the ramp's ends outward
  std::optional<double> attention_factor;
  double mscale = 0.0;  // these two count only together
  double mscale_all_dim = 0.0;
};

struct LongRopeScaling {
  double factor = 1.0;  // only sets the default attention factor
  int64_t trained_length = 0;
  std::vector<double> short_factors;  // one divisor for each pair
  std::vector<double> long_factors;
  std::optional<double> attention_factor;
  std::optional<double> long_attention_factor;  // if another holds beyond `trained_length`
};

using Scaling = std::variant<NoScaling, LinearScaling, ProportionalScaling, AlphaScaling,
                             DynamicScaling, BandScaling, YarnScaling, LongRopeScaling>;

struct FrequencySpec {
  int64_t dim = 0;
  bool interleaved = false;
  double theta = 1e4;
  double position_scale = 1.0;  // multiplies the position
  Scaling scaling;
  Sections sections;
  QueryScale query_scale;
};

// Owns the arrays that its Rotation and LengthRule point to.
class Frequencies {
 public:
  // Throws std::invalid_argument for a spec that gives no usable rotation.
  explicit Frequencies(const FrequencySpec& spec);

  Rotation rotation() const { return {dim_, interleaved_, magnitude_, turns_.data()}; }
  LengthRule length_rule() const;
  // For positions on several axes. They are unchecked, since a single position needs none.
  const Sections& sections() const { return sections_; }
  const QueryScale& query_scale() const { return query_scale_; }

  // What a sequence of `length` tokens gets, made independent of the length.
  Frequencies FixedAt(int64_t length) const;

 private:
  int32_t dim_ = 0;
  bool interleaved_ = false;
  float magnitude_ = 1.0f;
  std::vector<double> turns_;
  std::vector<double> long_turns_;
  LengthRule rule_;
  Sections sections_;
  QueryScale query_scale_;
};

}  // namespace ropewalk
