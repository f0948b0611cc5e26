// Typed keys of the settings' JSON. It knows which were asked for, so none is ever ignored.
#pragma once

#include <cmath>
#include <set>
#include <string>

#include "ropewalk/core/limits.h"
#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/json_text.h"

namespace ropewalk::kv_cache {

class SettingsReader {
  using Any = tvm::ffi::Any;
  using Object = tvm::ffi::json::Object;

 public:
  explicit SettingsReader(std::string_view text) {
    tvm::ffi::String problem;
    const auto object = ParseJson(text, &problem).as<Object>();
    if (!problem.empty() || !object || !object->defined()) {
      ops::Refuse("settings is other text, expected a JSON object");
    }
    cache_.keys = *object;
  }

  // While `read` runs, the keys of `overrides` hide the cache's, even where they are null.
  template <class Read>
  void ReadLayer(int layer, const Any& overrides, Read read) {
    const auto object = overrides.as<Object>();
    if (!object || !object->defined()) {
      ops::Refuse("layers[", layer, "] is ", Show(overrides), ", expected a dict");
    }
    layer_ = {*object};
    try {
      read();
      layer_.RefuseUnknownKeys("one that a layer can set");
    } catch (const std::invalid_argument& error) {
      if (object->empty()) throw;
      ops::Refuse("in layers[", layer, "], ", error.what());
    }
    layer_ = {};
  }

  bool Overrides(const char* key) const { return layer_.keys.count(tvm::ffi::String(key)); }

  Any Find(const char* key) {
    cache_.asked.insert(key);
    layer_.asked.insert(key);
    return (Overrides(key) ? layer_ : cache_).keys.Get(tvm::ffi::String(key)).value_or(nullptr);
  }

  [[noreturn]] void Wrong(const char* key, const std::string& expected) {
    ops::Refuse(key, " is ", Show(Find(key)), ", expected ", expected);
  }

  std::optional<int64_t> OptionalCount(const char* key, int64_t high) {
    const Any value = Find(key);
    if (value == nullptr) return std::nullopt;
    const auto count = value.as<int64_t>();
    if (!count || *count < 1 || *count > high) {
      Wrong(key, "an integer from 1 to " + std::to_string(high));
    }
    return count;
  }

  int64_t Count(const char* key, int64_t high) {
    const auto count = OptionalCount(key, high);
    if (!count) Wrong(key, "an integer");
    return *count;
  }

  std::optional<int64_t> HeadDim(const char* key, int64_t high) {
    const auto dim = OptionalCount(key, high);
    if (dim && *dim % kHeadDimStep != 0)
      Wrong(key, "a multiple of " + std::to_string(kHeadDimStep));
    return dim;
  }

  std::optional<double> Positive(const char* key) {
    return Find(key) == nullptr ? std::nullopt : std::optional(Positive(key, Find(key)));
  }

  // `value` is that of the key, or an element of it.
  double Positive(const char* key, const Any& value) {
    const auto number = value.as<bool>() ? std::nullopt : value.try_cast<double>();
    if (!number || !std::isnormal(static_cast<float>(*number)) || *number < 0) {
      Wrong(key, "a finite number above 0");
    }
    return *number;
  }

  bool Flag(const char* key) {
    const Any value = Find(key);
    if (value != nullptr && !value.as<bool>()) Wrong(key, "true or false");
    return value.as<bool>().value_or(false);
  }

  // Empty for null.
  std::string Choice(const char* key, std::initializer_list<std::string> choices) {
    const Any value = Find(key);
    if (value == nullptr) return "";
    std::string listed;
    for (const std::string& choice : choices) {
      if (value.try_cast<std::string>() == choice) return choice;
      listed += (listed.empty() ? "\"" : ", \"") + choice + "\"";
    }
    Wrong(key, "one of " + listed);
  }

  void RefuseUnknownKeys() const { cache_.RefuseUnknownKeys("one that this version knows"); }

 private:
  struct Level {
    Object keys;
    std::set<std::string> asked;

    void RefuseUnknownKeys(const char* expected) const {
      for (const auto& [key, value] : keys) {
        const auto name = key.cast<std::string>();
        if (!asked.contains(name)) ops::Refuse("a key is ", name, ", expected ", expected);
      }
    }
  };

  static std::string Show(const Any& value) { return JsonText(value); }

  Level cache_, layer_;
};

}  // namespace ropewalk::kv_cache
