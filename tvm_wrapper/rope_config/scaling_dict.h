// Typed keys of a `rope_scaling` dict. Bad values throw std::invalid_argument.
#pragma once

#include <tvm/ffi/extra/json.h>

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/json_text.h"
#include "tvm_wrapper/rope_config/families.h"

namespace ropewalk {

inline constexpr char kLength[] = "max_position_embeddings";
inline constexpr char kTrainedLength[] = "original_max_position_embeddings";

// A null counts as an absent key, as it does in transformers.
class ScalingDict {
 public:
  using Any = tvm::ffi::Any;
  using Array = tvm::ffi::json::Array;
  using Object = tvm::ffi::json::Object;
  using Keys = std::initializer_list<const char*>;

  explicit ScalingDict(Object entries) : entries_(std::move(entries)) {}

  explicit ScalingDict(std::string_view text) {
    if (text.empty()) return;
    tvm::ffi::String problem;
    const Any parsed = ParseJson(text, &problem);
    if (!problem.empty()) ops::Refuse("rope_scaling is not valid JSON: ", problem);
    if (parsed == nullptr) return;
    const auto object = parsed.as<Object>();
    if (!object) ops::Refuse("rope_scaling is ", Show(parsed), ", expected a dict");
    entries_ = *object;
  }

  const Object& entries() const { return entries_; }
  Any Find(const char* key) const { return entries_.Get(tvm::ffi::String(key)).value_or(nullptr); }
  bool Has(const char* key) const { return Find(key) != nullptr; }
  void Set(const char* key, Any value) { entries_.Set(tvm::ffi::String(key), value); }
  void Erase(Keys keys) {
    for (const char* key : keys) entries_.erase(tvm::ffi::String(key));
  }
  void Update(const ScalingDict& other) {
    for (const auto& [key, value] : other.entries_) {
      if (value != nullptr || !entries_.count(key)) entries_.Set(key, value);
    }
  }

  // The first of a setting's spellings that is present, or null.
  const char* Spelling(Keys keys) const {
    for (const char* key : keys) {
      if (Has(key)) return key;
    }
    return nullptr;
  }

  std::optional<ScalingDict> Nested(const char* key) const {
    if (!Has(key) || !Find(key).as<Object>()) return std::nullopt;
    return ScalingDict(Find(key).cast<Object>());
  }

  // Empty if absent.
  std::string Text(const char* key) const {
    if (!Has(key)) return "";
    const auto text = Find(key).as<tvm::ffi::String>();
    if (!text) Wrong(key, "a string");
    return *text;
  }

  bool IsAmong(std::string_view list) const { return families::Has(list, Text("model_type")); }

  const char* TypeKey() const { return Spelling({"rope_type", "type"}); }
  std::string Type() const { return TypeKey() ? Text(TypeKey()) : "default"; }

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
    if (!key || !Has(key)) return fallback;
    const auto flag = Find(key).as<bool>();
    if (!flag) Wrong(key, "true or false");
    return *flag;
  }

  int64_t Count(const char* key) const {
    const double count = Positive(key);
    if (count != std::floor(count) || count > 0x1p53) Wrong(key, "a whole number");
    return static_cast<int64_t>(count);
  }

  // `key`, or else `stand_in`.
  int64_t Length(const char* key, const char* stand_in) const {
    return Count(!Has(key) && Has(stand_in) ? stand_in : key);
  }

  std::vector<double> Numbers(const char* key) const {
    const auto array = Require(key).as<Array>();
    if (!array) Wrong(key, "a list of numbers");
    std::vector<double> numbers;
    for (const Any& element : *array) {
      const auto number = AsNumber(element);
      if (!number) Wrong(key, "a list of finite numbers");
      numbers.push_back(*number);
    }
    return numbers;
  }

  [[noreturn]] void Wrong(const char* key, const std::string& expected) const {
    ops::Refuse("rope_scaling's ", key, " is ", Show(Find(key)), ", expected ", expected);
  }

 private:
  static std::optional<double> AsNumber(const Any& value) {
    if (const auto integer = value.as<int64_t>()) return static_cast<double>(*integer);
    const auto real = value.as<double>();
    return real && std::isfinite(*real) ? real : std::nullopt;
  }

  static std::string Show(const Any& value) {
    constexpr size_t kLongest = 60;
    const std::string text = JsonText(value);
    return text.size() <= kLongest ? text : "a long " + value.GetTypeKey();
  }

  Any Require(const char* key) const {
    if (Has(key)) return Find(key);
    const bool is_length = std::string_view(key).ends_with(kLength);
    ops::Refuse("rope_scaling of type ", Type(), " lacks the key \"", key, "\"",
                is_length ? ", which config.json keeps at its top level; pass "
                            "config | config[\"rope_scaling\"]"
                          : "");
  }

  Object entries_;
};

}  // namespace ropewalk
