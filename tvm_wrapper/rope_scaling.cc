#include "rope_scaling.h"

#include <cmath>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "ropewalk/core/limits.h"
#include "tvm_wrapper/rope_config/families.h"
#include "tvm_wrapper/rope_config/layer_dict.h"

namespace ropewalk {
namespace {

using ops::Refuse;

constexpr double kDefaultTheta = 1e4;

double Part(const ScalingDict& dict, const char* key) {
  const double part = dict.OptionalPositive(key).value_or(1);
  if (part > 1) dict.Wrong(key, "at most 1");
  return part;
}

// `factor`, or else how much longer the model's context is than the one it was trained on.
double ExtensionFactor(const ScalingDict& dict) {
  if (dict.Has("factor") || !dict.Has(kLength)) return dict.Positive("factor");
  return dict.Positive(kLength) / static_cast<double>(dict.Length(kTrainedLength, kLength));
}

BandScaling ReadBands(const ScalingDict& dict) {
  return {.factor = dict.Positive("factor"),
          .low_turns = dict.Positive("low_freq_factor"),
          .high_turns = dict.Positive("high_freq_factor"),
          .trained_length = dict.Length(kTrainedLength, kLength)};
}

YarnScaling ReadYarn(const ScalingDict& dict) {
  // Of YaRN's own code. Engines read these and transformers does not, so no result would suit both.
  for (const char* key : {"attn_factor", "extrapolation_factor"}) {
    if (dict.OptionalPositive(key).value_or(1) != 1)
      dict.Wrong(key, "1; attention_factor sets the gain");
  }
  auto gain = dict.OptionalPositive("attention_factor");
  if (!gain && !dict.FlagOr("apply_yarn_scaling", true)) gain = 1;
  return {.factor = ExtensionFactor(dict),
          .trained_length = dict.Length(kTrainedLength, kLength),
          .beta_fast = dict.PositiveOr("beta_fast", 32),
          .beta_slow = dict.PositiveOr("beta_slow", 1),
          .truncate = dict.FlagOr("truncate", !dict.entries().count("truncate")),  // null is false
          .attention_factor = gain,
          .mscale = dict.PositiveOr("mscale", 0),
          .mscale_all_dim = dict.PositiveOr("mscale_all_dim", 0)};
}

LongRopeScaling ReadLongRope(const ScalingDict& dict, std::span<const float> factors) {
  LongRopeScaling scaling;
  if (factors.empty()) {
    scaling.short_factors = dict.Numbers("short_factor");
    scaling.long_factors = dict.Numbers("long_factor");
  } else {
    scaling.long_factors.assign(factors.begin(), factors.begin() + factors.size() / 2);
    scaling.short_factors.assign(factors.begin() + factors.size() / 2, factors.end());
  }
  scaling.trained_length = dict.Length(kTrainedLength, kLength);
  scaling.attention_factor = dict.OptionalPositive("attention_factor");
  if (dict.Spelling({"short_mscale", "long_mscale"})) {
    scaling.attention_factor = dict.Positive("short_mscale");
    scaling.long_attention_factor = dict.Positive("long_mscale");
  }
  if (scaling.attention_factor) return scaling;
  if (!dict.Has("factor")) dict.Positive(kLength);  // Phi-3 has no factor: ask for what it has
  scaling.factor = ExtensionFactor(dict);
  return scaling;
}

Scaling ReadScaling(const ScalingDict& dict, std::span<const float> longrope_factors) {
  const std::string type = dict.Type();
  const bool is_dynamic = type == "dynamic" || type == "xdrope";
  const double alpha = dict.PositiveOr("alpha", 0);
  if (alpha != 0 && !is_dynamic) dict.Wrong("alpha", "it only with the type dynamic");
  // The first Phi-3 configs call it yarn.
  if (type == "longrope" || type == "su" || (type == "yarn" && dict.Has("long_factor")))
    return ReadLongRope(dict, longrope_factors);
  if (const char* key = dict.Spelling({"short_mscale", "long_mscale"}))
    dict.Wrong(key, "it only with the type longrope");
  if (!longrope_factors.empty())
    Refuse("RoPE extension factors need rope_scaling of type longrope, but its type is ", type);
  if (type == "default" || type == "mrope" || type == "gptj") return NoScaling{};
  if (type == "linear") return LinearScaling{dict.Positive("factor")};
  if (type == "proportional") {
    return ProportionalScaling{dict.OptionalPositive("factor").value_or(1),
                               Part(dict, "partial_rotary_factor")};
  }
  if (alpha != 0) return AlphaScaling{alpha};
  if (is_dynamic)
    return DynamicScaling{dict.Positive("factor"), dict.Length(kLength, kTrainedLength)};
  if (type == "llama3" || type == "llama4") return ReadBands(dict);
  if (type == "yarn" || type == "deepseek_yarn") return ReadYarn(dict);
  dict.Wrong(
      dict.TypeKey(),
      "one of default, linear, dynamic, llama3, yarn, longrope, proportional, mrope, gptj, llama4");
}

int64_t RotaryDim(const RopeSettings& settings, const ScalingDict& dict) {
  const int64_t head = settings.head_dim;
  if (settings.rotary_dim) {
    if (*settings.rotary_dim <= head) return *settings.rotary_dim;
    Refuse("rotary_dim is ", *settings.rotary_dim, ", expected at most the head size, ", head);
  }
  if (dict.Has("qk_rope_head_dim")) {
    if (dict.Count("qk_rope_head_dim") == head) return head;
    dict.Wrong("qk_rope_head_dim", "the head size, " + std::to_string(head) +
                                       "; MLA rotates the last features, so pass those alone");
  }
  if (dict.Type() == "proportional") return head;
  if (const char* key = dict.Spelling(
          {"partial_rotary_factor", "rotary_pct", "rope_pct", "rotary_emb_fraction"})) {
    return static_cast<int64_t>(static_cast<double>(head) * Part(dict, key));
  }
  if (dict.Has("rotary_dim")) {
    if (dict.IsAmong(families::kIgnoresRotaryDim)) {
      dict.Wrong("rotary_dim",
                 "partial_rotary_factor too, since transformers reads only that for this model");
    }
    if (dict.Count("rotary_dim") <= head) return dict.Count("rotary_dim");
    dict.Wrong("rotary_dim", "at most the head size, " + std::to_string(head));
  }
  if (dict.IsAmong(families::kOwnWidth)) {
    Refuse("rope_scaling lacks the key \"partial_rotary_factor\", and the model_type ",
           dict.Text("model_type"), " has a default of its own; add the key, or pass rotary_dim");
  }
  return head;
}

double Theta(const RopeSettings& settings, const ScalingDict& dict) {
  if (dict.Has("rope_theta")) return dict.Positive("rope_theta");
  if (settings.theta == kDefaultTheta && dict.IsAmong(families::kOwnTheta)) {
    Refuse("rope_scaling lacks the key \"rope_theta\", and the model_type ",
           dict.Text("model_type"), " has a default of its own; add the key");
  }
  return settings.theta;
}

bool PairsNeighbours(const ScalingDict& dict) {
  const char* key =
      dict.Spelling({"rope_interleave", "rope_interleaved", "rotary_emb_interleaved"});
  return dict.FlagOr(key, dict.IsAmong(families::kPairsNeighbours)) || dict.Type() == "gptj" ||
         dict.Type() == "llama4";
}

Sections ReadSections(const ScalingDict& dict) {
  using enum Sections::Order;
  const char* key = dict.Spelling({"mrope_section", "xdrope_section"});
  if (!key) return {};
  const std::vector<double> counts = dict.Numbers(key);
  if (counts.empty()) return {};
  Sections sections{.axes = static_cast<int32_t>(counts.size())};
  for (int axis = 0; axis < Min(sections.axes, kMaxAxes); ++axis) {
    const double count = counts[axis];
    if (count < 0 || count > kMaxRotaryDim || count != std::floor(count))
      dict.Wrong(key, "a count of pairs for each axis");
    sections.pairs[axis] = static_cast<int32_t>(count);
  }
  const bool interleaved = dict.IsAmong(families::kInterleavedAxes) ||
                           dict.FlagOr(dict.Spelling({"mrope_interleaved", "interleaved"}), false);
  const bool splits_pairs =
      dict.IsAmong(families::kAxesSplitPairs) || dict.Has("xdrope_section") || dict.Has("alpha");
  sections.order = splits_pairs                                ? kUnsupported
                   : dict.IsAmong(families::kSpatialAxesFirst) ? kSpatialFirst
                   : interleaved                               ? kInterleaved
                                                               : kConsecutive;
  return sections;
}

QueryScale ReadQueryScale(const ScalingDict& dict) {
  constexpr char kBeta[] = "llama_4_scaling_beta";
  const auto beta = static_cast<float>(dict.PositiveOr(kBeta, 0));
  if (!std::isfinite(beta)) dict.Wrong(kBeta, "a number that float32 holds");
  return beta == 0 ? QueryScale{} : QueryScale{beta, dict.Length(kTrainedLength, kLength)};
}

Frequencies Read(const ScalingDict& dict, const RopeSettings& settings,
                 std::span<const float> longrope_factors) {
  if (settings.sections_only) {
    if (ReadQueryScale(dict)) dict.Wrong("llama_4_scaling_beta", "none with a table");
    return Frequencies({.dim = 2, .sections = ReadSections(dict)});
  }
  if (dict.IsAmong(families::kUnsupported)) dict.Wrong("model_type", "one whose RoPE is supported");
  if (dict.FlagOr("rotary_value", false)) dict.Wrong("rotary_value", "false: values do not rotate");
  return Frequencies({.dim = RotaryDim(settings, dict),
                      .interleaved = PairsNeighbours(dict) || settings.interleave,
                      .theta = Theta(settings, dict),
                      .position_scale = settings.position_scale,
                      .scaling = ReadScaling(dict, longrope_factors),
                      .sections = ReadSections(dict),
                      .query_scale = ReadQueryScale(dict)});
}

ScalingDict DictOf(const RopeSettings& settings) {
  return *DictOfLayer(ScalingDict(settings.scaling), std::nullopt);
}

struct Remembered {
  std::string scaling;  // what `settings.scaling` views
  RopeSettings settings;
  std::shared_ptr<const Frequencies> frequencies;
};

}  // namespace

std::shared_ptr<const Frequencies> FrequenciesFor(const RopeSettings& settings) {
  constexpr size_t kRemembered = 16;
  thread_local std::list<Remembered> recent;
  for (const Remembered& entry : recent) {
    if (entry.settings == settings) return entry.frequencies;
  }
  auto frequencies = std::make_shared<const Frequencies>(Read(DictOf(settings), settings, {}));
  if (recent.size() == kRemembered) recent.pop_back();
  Remembered& entry =
      recent.emplace_front(Remembered{std::string(settings.scaling), settings, frequencies});
  entry.settings.scaling = entry.scaling;
  return frequencies;
}

std::shared_ptr<const Frequencies> FixedFrequenciesFor(const RopeSettings& settings, int64_t length,
                                                       std::span<const float> longrope_factors) {
  return FixedFrequenciesFor(DictOf(settings), settings, length, longrope_factors);
}

std::shared_ptr<const Frequencies> FixedFrequenciesFor(const ScalingDict& dict,
                                                       const RopeSettings& settings, int64_t length,
                                                       std::span<const float> longrope_factors) {
  return std::make_shared<const Frequencies>(
      Read(dict, settings, longrope_factors).FixedAt(length));
}

}  // namespace ropewalk
