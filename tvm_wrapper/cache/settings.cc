#include "tvm_wrapper/cache/settings.h"

#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <stdexcept>

#include "ropewalk/core/limits.h"
#include "tvm_wrapper/json_text.h"
#include "tvm_wrapper/rope_scaling.h"

namespace ropewalk::cache {
namespace {

namespace ffi = tvm::ffi;
using std::to_string;

constexpr int64_t kVersion = 1;
constexpr int64_t kMaxLayers = 1 << 16;

[[noreturn]] void Refuse(const std::string& name, const std::string& value,
                         const std::string& expected) {
  throw std::invalid_argument(name + " is " + value + ", expected " + expected);
}

int64_t InRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    Refuse(name, to_string(value), "an integer from " + to_string(low) + " to " + to_string(high));
  }
  return value;
}

// A JSON object that knows which of its keys were asked for.
class Reader {
 public:
  explicit Reader(std::string_view text) {
    ffi::String problem;
    const auto object = ParseJson(text, &problem).as<ffi::json::Object>();
    if (!problem.empty() || !object || !object->defined())
      Refuse("settings", "other text", "a JSON object");
    entries_ = *object;
  }

  ffi::Any Find(const char* key) {
    asked_.insert(key);
    return entries_.Get(ffi::String(key)).value_or(nullptr);
  }

  [[noreturn]] void Wrong(const char* key, const std::string& expected) {
    Refuse(key, ffi::json::Stringify(Find(key)), expected);
  }

  std::optional<int64_t> OptionalCount(const char* key, int64_t high) {
    const ffi::Any value = Find(key);
    if (value == nullptr) return std::nullopt;
    const auto count = value.as<int64_t>();
    if (!count) Wrong(key, "an integer");
    return InRange(key, *count, 1, high);
  }

  int64_t Count(const char* key, int64_t high) {
    const auto count = OptionalCount(key, high);
    if (!count) Wrong(key, "an integer");
    return *count;
  }

  std::optional<int64_t> HeadDim(const char* key, int64_t high) {
    const auto dim = OptionalCount(key, high);
    if (dim && *dim % kHeadDimStep != 0) Wrong(key, "a multiple of " + to_string(kHeadDimStep));
    return dim;
  }

  std::optional<double> Positive(const char* key) {
    const ffi::Any value = Find(key);
    if (value == nullptr) return std::nullopt;
    const auto number = value.as<bool>() ? std::nullopt : value.try_cast<double>();
    if (!number || !std::isnormal(static_cast<float>(*number)) || *number < 0) {
      Wrong(key, "a finite number above 0");
    }
    return number;
  }

  void RefuseUnknownKeys() const {
    for (const auto& [key, value] : entries_) {
      const std::string name = key.cast<ffi::String>();
      if (!asked_.contains(name)) Refuse("a key of settings", name, "one that this version knows");
    }
  }

 private:
  ffi::json::Object entries_;
  std::set<std::string> asked_;
};

template <class Enum>
std::optional<Enum> Named(const ffi::Any& value, std::initializer_list<Enum> choices) {
  const auto name = value.as<ffi::String>();
  for (const Enum choice : choices) {
    if (name && *name == NameOf(choice)) return choice;
  }
  return std::nullopt;
}

std::vector<LayerKind> ReadLayers(Reader& reader) {
  const auto count = static_cast<size_t>(reader.Count("num_layers", kMaxLayers));
  const ffi::Any kinds = reader.Find("attn_kind");
  if (kinds == nullptr) return std::vector(count, LayerKind::kFull);
  const auto list = kinds.as<ffi::json::Array>();
  if (list && list->size() != count) {
    reader.Wrong("attn_kind", "one kind, or one for each of the " + to_string(count) + " layers");
  }
  std::vector<LayerKind> layers;
  for (size_t i = 0; i < count; ++i) {
    const auto kind = Named(list ? (*list)[i] : kinds,
                            {LayerKind::kFull, LayerKind::kSliding, LayerKind::kLatent});
    if (!kind) reader.Wrong("attn_kind", "kinds among \"mha\", \"mha_sliding\" and \"mla\"");
    layers.push_back(*kind);
    if ((*kind == LayerKind::kLatent) != (layers[0] == LayerKind::kLatent)) {
      reader.Wrong("attn_kind", "\"mla\" for every layer or for none");
    }
  }
  return layers;
}

void ReadHeads(Reader& reader, Settings& s) {
  const bool latent = s.Has(LayerKind::kLatent);
  s.num_qo_heads = reader.Count("num_qo_heads", kMaxHeads);
  s.num_kv_heads = reader.Count("num_kv_heads", kMaxHeads);
  if (s.num_qo_heads % s.num_kv_heads != 0) {
    reader.Wrong("num_qo_heads", "a multiple of num_kv_heads, " + to_string(s.num_kv_heads));
  }
  const auto head_dim = reader.HeadDim("head_dim", latent ? kMaxLatentKeyDim : kMaxHeadDim);
  if (!head_dim) reader.Wrong("head_dim", "an integer");
  s.head_dim = *head_dim;
  const auto v_head_dim = reader.HeadDim("v_head_dim", kMaxLatentValueDim);
  s.v_head_dim = v_head_dim.value_or(s.head_dim);
  s.mla_original_qk_head_dim = reader.HeadDim("mla_original_qk_head_dim", kMaxHeadDim);
  s.mla_original_v_head_dim = reader.HeadDim("mla_original_v_head_dim", kMaxHeadDim);
  if (!latent && s.v_head_dim != s.head_dim) {
    reader.Wrong("v_head_dim", "head_dim, " + to_string(s.head_dim) + ", in a cache without MLA");
  }
  if (latent && (!v_head_dim || s.v_head_dim > s.head_dim)) {
    reader.Wrong("v_head_dim", "MLA's latent size, at most head_dim, " + to_string(s.head_dim));
  }
  if (latent && s.num_kv_heads != 1) reader.Wrong("num_kv_heads", "1 for MLA");
}

void ReadRope(Reader& reader, Settings& s) {
  if (const ffi::Any name = reader.Find("rope_mode"); name != nullptr) {
    const auto mode = Named(name, {RopeMode::kNone, RopeMode::kNormal, RopeMode::kInline});
    if (!mode) reader.Wrong("rope_mode", "\"none\", \"normal\" or \"inline\"");
    s.rope_mode = *mode;
  }
  if (s.Has(LayerKind::kLatent) && s.rope_mode != RopeMode::kNone) {
    reader.Wrong("rope_mode", "\"none\" for MLA, where the model rotates q and k itself");
  }
  s.rope_theta = reader.Positive("rope_theta").value_or(1e4);
  s.rope_scale = reader.Positive("rope_scale").value_or(1);
  s.rotary_dim = reader.OptionalCount("rotary_dim", kMaxRotaryDim);
  s.rope_scaling = ffi::json::Stringify(reader.Find("rope_scaling"));
  s.rope_scaling_length = reader.OptionalCount("rope_scaling_length", int64_t{1} << 53);
  s.sliding_rope_theta = reader.Positive("sliding_rope_theta");
  s.sliding_rope_scale = reader.Positive("sliding_rope_scale");
}

}  // namespace

const char* NameOf(LayerKind kind) {
  return kind == LayerKind::kFull ? "mha" : kind == LayerKind::kLatent ? "mla" : "mha_sliding";
}

const char* NameOf(RopeMode mode) {
  return mode == RopeMode::kNone ? "none" : mode == RopeMode::kNormal ? "normal" : "inline";
}

Settings Settings::Parse(std::string_view text) {
  Reader reader(text);
  const int64_t version = reader.Count("version", std::numeric_limits<int64_t>::max());
  if (version > kVersion) {
    Refuse("the version of the settings", to_string(version),
           "at most " + to_string(kVersion) + ": a newer ropewalk compiled this model");
  }
  Settings s;
  s.layers = ReadLayers(reader);
  ReadHeads(reader, s);
  ReadRope(reader, s);
  s.layer_window =
      reader.OptionalCount("layer_sliding_window_size", kMaxCount).value_or(kDefaultLayerWindow);
  s.soft_cap = reader.Positive("soft_cap").value_or(0);
  reader.RefuseUnknownKeys();
  return s;
}

bool Settings::Has(LayerKind kind) const { return std::ranges::find(layers, kind) != layers.end(); }

Sizes Sizes::Parse(std::span<const int64_t> values, const Settings& settings) {
  if (values.size() != 5) Refuse("the length of sizes", to_string(values.size()), "5");
  Sizes sizes;
  sizes.max_batch_size = InRange("max_batch_size", values[0], 1, kMaxSequences);
  sizes.max_total_seq_len = InRange("max_total_seq_len", values[1], 1, kMaxCount);
  const int64_t fused_heads = settings.num_qo_heads + 2 * settings.num_kv_heads;
  // TVM keeps four numbers for each token of a step in a buffer of 2^25, and checks nothing.
  const int64_t longest_chunk = std::min<int64_t>(kMaxCount / fused_heads, 1 << 22);
  sizes.prefill_chunk_size = InRange("prefill_chunk_size", values[2], 1, longest_chunk);
  sizes.page_size = InRange("page_size", values[3], 1, kMaxPageSize);
  const bool asked = InRange("support_sliding_window", values[4], 0, 1) == 1;
  if (asked && settings.Has(LayerKind::kLatent)) {
    Refuse("support_sliding_window", "true", "false for MLA");
  }
  // With sliding layers TVM ignores the flag, except that it would force inline RoPE.
  sizes.sequence_windows = asked && !settings.Has(LayerKind::kSliding);
  // TVM numbers the slots of the pool in 32 bits.
  if (sizes.sequence_windows && 2 * (sizes.max_batch_size + 1) * sizes.page_size >= kMaxCount) {
    Refuse("max_batch_size times page_size", to_string(sizes.max_batch_size * sizes.page_size),
           "less with support_sliding_window");
  }
  return sizes;
}

LayerFrequencies FrequenciesOf(const Settings& s, int64_t max_total_seq_len,
                               std::span<const float> longrope_factors) {
  if (s.rope_mode == RopeMode::kNone) return {};
  const int64_t length = s.rope_scaling_length.value_or(max_total_seq_len);
  const auto full = FixedFrequenciesFor({.scaling = s.rope_scaling,
                                         .head_dim = s.head_dim,
                                         .rotary_dim = s.rotary_dim,
                                         .theta = s.rope_theta,
                                         .position_scale = s.rope_scale},
                                        length, longrope_factors);
  if (!s.sliding_rope_theta && !s.sliding_rope_scale) return {full, full};
  const FrequencySpec sliding{.dim = full->rotation().dim,
                              .interleaved = full->rotation().interleaved,
                              .theta = s.sliding_rope_theta.value_or(s.rope_theta),
                              .position_scale = s.sliding_rope_scale.value_or(1),
                              .scaling = NoScaling{}};
  return {full, std::make_shared<const Frequencies>(sliding)};
}

}  // namespace ropewalk::cache
