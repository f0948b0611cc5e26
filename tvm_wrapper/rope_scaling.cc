#include "rope_scaling.h"

#include <tvm/ffi/extra/json.h>

#include <cmath>
#include <list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "tvm_wrapper/json_text.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;

constexpr char kLength[] = "max_position_embeddings";
constexpr char kTrainedLength[] = "original_max_position_embeddings";

[[noreturn]] void Refuse(const std::string& message) { throw std::invalid_argument(message); }

std::optional<double> AsNumber(const ffi::Any& value) {
  if (const auto integer = value.as<int64_t>()) return static_cast<double>(*integer);
  const auto real = value.as<double>();
  return real && std::isfinite(*real) ? real : std::nullopt;
}

// The scaling dict. A null counts as an absent key, as it does in transformers.
class ScalingDict {
 public:
  explicit ScalingDict(std::string_view text) {
    if (text.empty()) return;
    ffi::String problem;
    const ffi::Any parsed = ParseJson(text, &problem);
    if (!problem.empty()) Refuse("rope_scaling is not valid JSON: " + std::string(problem));
    if (parsed == nullptr) return;
    const auto object = parsed.as<ffi::json::Object>();
    if (!object) Refuse("rope_scaling is " + Show(parsed) + ", expected a dict");
    entries_ = *object;
  }

  bool Has(const char* key) const { return Find(key) != nullptr; }

  std::string Type() const {
    for (const char* key : {"rope_type", "type"}) {
      if (!Has(key)) continue;
      const auto name = Find(key).as<ffi::String>();
      if (!name) Wrong(key, "a string");
      return *name;
    }
    for (const auto& [key, value] : entries_) {
      if (value == nullptr || Show(key) == "\"rope_theta\"" ||
          Show(key) == "\"partial_rotary_factor\"" || Show(key).ends_with("_embeddings\""))
        continue;
      Refuse("rope_scaling has the key " + Show(key) + " but lacks \"rope_type\" (or \"type\")" +
             (value.as<ffi::json::Object>() ? "; pass the dict of one layer type" : ""));
    }
    return "default";
  }

  double Positive(const char* key) const {
    const auto number = AsNumber(Require(key));
    if (!number || *number <= 0) Wrong(key, "a finite number above 0");
    return *number;
  }

  std::optional<double> OptionalPositive(const char* key) const {
    return Has(key) ? std::optional(Positive(key)) : std::nullopt;
  }

  // For the keys where transformers takes 0 to mean "not set".
  double PositiveOr(const char* key, double fallback) const {
    return !Has(key) || AsNumber(Find(key)) == 0.0 ? fallback : Positive(key);
  }

  bool FlagOr(const char* key, bool fallback) const {
    if (!Has(key)) return fallback;
    const auto flag = Find(key).as<bool>();
    if (!flag) Wrong(key, "true or false");
    return *flag;
  }

  // `key`, or else `stand_in`.
  int64_t Length(const char* key, const char* stand_in) const {
    if (!Has(key) && Has(stand_in)) key = stand_in;
    const double length = Positive(key);
    if (length != std::floor(length) || length > 0x1p53) Wrong(key, "a whole number of tokens");
    return static_cast<int64_t>(length);
  }

  std::vector<double> Numbers(const char* key) const {
    const auto array = Require(key).as<ffi::json::Array>();
    if (!array) Wrong(key, "a list of numbers");
    std::vector<double> numbers;
    for (const ffi::Any& element : *array) {
      const auto number = AsNumber(element);
      if (!number) Wrong(key, "a list of finite numbers");
      numbers.push_back(*number);
    }
    return numbers;
  }

  [[noreturn]] void Wrong(const char* key, const std::string& expected) const {
    Refuse(std::string("rope_scaling's ") + key + " is " + Show(Find(key)) + ", expected " +
           expected);
  }

 private:
  static std::string Show(const ffi::Any& value) {
    constexpr size_t kLongest = 60;
    const std::string text = JsonText(value);
    return text.size() <= kLongest ? text : "a long " + value.GetTypeKey();
  }

  ffi::Any Find(const char* key) const { return entries_.Get(ffi::String(key)).value_or(nullptr); }

  ffi::Any Require(const char* key) const {
    if (Has(key)) return Find(key);
    const bool is_length = std::string_view(key).ends_with(kLength);
    Refuse("rope_scaling of type " + Type() + " lacks the key \"" + key + "\"" +
           (is_length ? ", which config.json keeps at its top level; pass "
                        "config | config[\"rope_scaling\"]"
                      : ""));
  }

  ffi::json::Object entries_;
};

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
  return {.factor = ExtensionFactor(dict),
          .trained_length = dict.Length(kTrainedLength, kLength),
          .beta_fast = dict.PositiveOr("beta_fast", 32),
          .beta_slow = dict.PositiveOr("beta_slow", 1),
          .truncate = dict.FlagOr("truncate", true),
          .attention_factor = dict.OptionalPositive("attention_factor"),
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
  if (scaling.attention_factor) return scaling;
  if (!dict.Has("factor")) dict.Positive(kLength);  // Phi-3 has no factor: ask for what it has
  scaling.factor = ExtensionFactor(dict);
  return scaling;
}

Scaling ReadScaling(const ScalingDict& dict, std::span<const float> longrope_factors) {
  // Single model families give these a meaning of their own, so ignoring them would be wrong.
  for (const char* key : {"alpha", "short_mscale", "long_mscale"}) {
    if (dict.Has(key)) Refuse(std::string("rope_scaling's key \"") + key + "\" is not supported");
  }
  const std::string type = dict.Type();
  if (type == "longrope" || type == "su") return ReadLongRope(dict, longrope_factors);
  if (!longrope_factors.empty())
    Refuse("RoPE extension factors need rope_scaling of type longrope, but its type is " + type);
  if (type == "default" || type == "gptj") return NoScaling{};
  if (type == "linear") return LinearScaling{dict.Positive("factor")};
  if (type == "dynamic")
    return DynamicScaling{dict.Positive("factor"), dict.Length(kLength, kTrainedLength)};
  if (type == "llama3" || type == "llama4") return ReadBands(dict);
  if (type == "yarn") return ReadYarn(dict);
  dict.Wrong(dict.Has("rope_type") ? "rope_type" : "type",
             "one of default, linear, dynamic, llama3, yarn, longrope, gptj, llama4");
}

int64_t RotaryDim(const RopeSettings& settings, const ScalingDict& dict) {
  if (settings.rotary_dim) {
    if (*settings.rotary_dim > settings.head_dim) {
      Refuse("rotary_dim is " + std::to_string(*settings.rotary_dim) +
             ", expected at most the head size, " + std::to_string(settings.head_dim));
    }
    return *settings.rotary_dim;
  }
  const auto part = dict.OptionalPositive("partial_rotary_factor");
  if (!part) return settings.head_dim;
  if (*part > 1) dict.Wrong("partial_rotary_factor", "at most 1");
  return static_cast<int64_t>(static_cast<double>(settings.head_dim) * *part);
}

Frequencies Read(const RopeSettings& settings, std::span<const float> longrope_factors) {
  const ScalingDict dict(settings.scaling);
  const std::string type = dict.Type();
  return Frequencies({.dim = RotaryDim(settings, dict),
                      .interleaved = settings.interleave || type == "gptj" || type == "llama4",
                      .theta = dict.OptionalPositive("rope_theta").value_or(settings.theta),
                      .position_scale = settings.position_scale,
                      .scaling = ReadScaling(dict, longrope_factors)});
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
  auto frequencies = std::make_shared<const Frequencies>(Read(settings, {}));
  if (recent.size() == kRemembered) recent.pop_back();
  Remembered& entry =
      recent.emplace_front(Remembered{std::string(settings.scaling), settings, frequencies});
  entry.settings.scaling = entry.scaling;
  return frequencies;
}

std::shared_ptr<const Frequencies> FixedFrequenciesFor(const RopeSettings& settings, int64_t length,
                                                       std::span<const float> longrope_factors) {
  return std::make_shared<const Frequencies>(Read(settings, longrope_factors).FixedAt(length));
}

}  // namespace ropewalk
