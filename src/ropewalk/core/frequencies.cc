#include "ropewalk/core/frequencies.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <sstream>
#include <stdexcept>

#include "ropewalk/core/limits.h"

namespace ropewalk {
namespace {

constexpr double kCircle = 2 * std::numbers::pi;

template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

void RequirePositive(const char* name, double value) {
  if (!(value > 0) || !std::isfinite(value))
    Refuse(name, " is ", value, ", expected a finite number above 0");
}

// What a scaling makes of the plain frequencies, which `turns` holds at first.
struct Scaled {
  std::vector<double> turns;
  std::vector<double> long_turns;
  LengthRule rule;
  double magnitude = 1.0;
};

// `kept` is 1 for the plain frequency and 0 for the one slowed by `factor`.
double Blend(double turns, double factor, double kept) {
  return turns * kept + turns / factor * (1 - kept);
}

void Apply(const NoScaling&, const FrequencySpec&, Scaled&) {}

void Apply(const LinearScaling& scaling, const FrequencySpec&, Scaled& result) {
  for (double& turns : result.turns) turns /= scaling.factor;
}

void Apply(const ProportionalScaling& scaling, const FrequencySpec& spec, Scaled& result) {
  const auto turning = static_cast<size_t>(scaling.part * static_cast<double>(spec.dim) / 2);
  for (size_t pair = 0; pair < result.turns.size(); ++pair)
    result.turns[pair] = pair < turning ? result.turns[pair] / scaling.factor : 0;
}

void Apply(const AlphaScaling& scaling, const FrequencySpec& spec, Scaled& result) {
  for (int pair = 1; pair < spec.dim / 2; ++pair)
    result.turns[pair] *= std::pow(scaling.alpha, -2.0 * pair / static_cast<double>(spec.dim - 2));
}

void Apply(const DynamicScaling& scaling, const FrequencySpec&, Scaled& result) {
  result.rule = {LengthRule::Kind::kStretch, scaling.trained_length, scaling.factor};
}

void Apply(const BandScaling& scaling, const FrequencySpec&, Scaled& result) {
  const double band = scaling.high_turns - scaling.low_turns;
  if (band < 0) {
    Refuse("rope_scaling's high_freq_factor is ", scaling.high_turns,
           ", expected at least its low_freq_factor, ", scaling.low_turns);
  }
  for (double& turns : result.turns) {
    const double excess = turns * static_cast<double>(scaling.trained_length) - scaling.low_turns;
    const double kept = band > 0 ? std::clamp(excess / band, 0.0, 1.0) : excess >= 0;
    turns = Blend(turns, scaling.factor, kept);
  }
}

double YarnMagnitude(const YarnScaling& scaling) {
  if (scaling.attention_factor) return *scaling.attention_factor;
  const double growth = 0.1 * std::log(std::max(scaling.factor, 1.0));
  if (scaling.mscale == 0 || scaling.mscale_all_dim == 0) return 1 + growth;
  return (1 + scaling.mscale * growth) / (1 + scaling.mscale_all_dim * growth);
}

void Apply(const YarnScaling& scaling, const FrequencySpec& spec, Scaled& result) {
  if (spec.theta <= 1) Refuse("rope_theta is ", spec.theta, ", expected more than 1 with yarn");
  const auto dim = static_cast<double>(spec.dim);
  const auto pair_that_turns = [&](double times) {
    return dim * std::log(static_cast<double>(scaling.trained_length) / (times * kCircle)) /
           (2 * std::log(spec.theta));
  };
  double first = pair_that_turns(scaling.beta_fast);
  double last = pair_that_turns(scaling.beta_slow);
  first = std::max(scaling.truncate ? std::floor(first) : first, 0.0);
  last = std::min(scaling.truncate ? std::ceil(last) : last, dim - 1);
  const double width = last == first ? 0.001 : last - first;
  for (size_t pair = 0; pair < result.turns.size(); ++pair) {
    const double slowed = std::clamp((static_cast<double>(pair) - first) / width, 0.0, 1.0);
    result.turns[pair] = Blend(result.turns[pair], scaling.factor, 1 - slowed);
  }
  result.magnitude = YarnMagnitude(scaling);
}

std::vector<double> Divided(std::vector<double> turns, const std::vector<double>& divisors,
                            const char* name) {
  if (divisors.size() != turns.size()) {
    Refuse(name, " has ", divisors.size(), " numbers, expected ", turns.size(),
           ", one for each rotated pair");
  }
  for (size_t pair = 0; pair < turns.size(); ++pair) {
    RequirePositive(name, divisors[pair]);
    turns[pair] /= divisors[pair];
  }
  return turns;
}

void Apply(const LongRopeScaling& scaling, const FrequencySpec&, Scaled& result) {
  result.long_turns = Divided(result.turns, scaling.long_factors, "rope_scaling's long_factor");
  result.turns = Divided(result.turns, scaling.short_factors, "rope_scaling's short_factor");
  result.rule = {LengthRule::Kind::kSwitch, scaling.trained_length};
  if (scaling.long_attention_factor && scaling.long_attention_factor != scaling.attention_factor) {
    result.rule.long_magnitude = static_cast<float>(*scaling.long_attention_factor);
    RequirePositive("rope_scaling's long_mscale", result.rule.long_magnitude);
  }
  if (scaling.attention_factor) {
    result.magnitude = *scaling.attention_factor;
  } else if (scaling.factor > 1) {
    result.magnitude = std::sqrt(1 + std::log(scaling.factor) /
                                         std::log(static_cast<double>(scaling.trained_length)));
  }
}

std::vector<double> Multiplied(std::vector<double> turns, double position_scale) {
  for (double& value : turns) {
    value *= position_scale;
    if (!std::isfinite(value))
      Refuse("rope_theta, rope_scale and rope_scaling give a frequency of ", value);
  }
  return turns;
}

}  // namespace

Frequencies::Frequencies(const FrequencySpec& spec) {
  if (spec.dim < 2 || spec.dim > kMaxRotaryDim || spec.dim % 2 != 0)
    Refuse("rotary_dim is ", spec.dim, ", expected an even number from 2 to ", kMaxRotaryDim);
  RequirePositive("rope_theta", spec.theta);
  RequirePositive("rope_scale", spec.position_scale);

  Scaled scaled;
  for (int64_t feature = 0; feature < spec.dim; feature += 2) {
    const double exponent = -static_cast<double>(feature) / static_cast<double>(spec.dim);
    scaled.turns.push_back(std::pow(spec.theta, exponent) / kCircle);
  }
  std::visit([&](const auto& scaling) { Apply(scaling, spec, scaled); }, spec.scaling);

  dim_ = static_cast<int32_t>(spec.dim);
  interleaved_ = spec.interleaved;
  magnitude_ = static_cast<float>(scaled.magnitude);
  RequirePositive("rope_scaling's attention factor", magnitude_);
  turns_ = Multiplied(std::move(scaled.turns), spec.position_scale);
  long_turns_ = Multiplied(std::move(scaled.long_turns), spec.position_scale);
  rule_ = scaled.rule;
  sections_ = spec.sections;
  query_scale_ = spec.query_scale;
}

LengthRule Frequencies::length_rule() const {
  LengthRule rule = rule_;
  if (rule.kind == LengthRule::Kind::kSwitch) rule.long_turns = long_turns_.data();
  return rule;
}

Frequencies Frequencies::FixedAt(int64_t length) const {
  Frequencies fixed = *this;
  for (int pair = 0; pair < dim_ / 2; ++pair)
    fixed.turns_[pair] = TurnsAtLength(rotation(), length_rule(), pair, length);
  fixed.magnitude_ = MagnitudeAtLength(rotation(), rule_, length);
  fixed.long_turns_.clear();
  fixed.rule_ = {};
  return fixed;
}

}  // namespace ropewalk
