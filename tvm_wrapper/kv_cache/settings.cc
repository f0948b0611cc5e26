#include "tvm_wrapper/kv_cache/settings.h"

#include <algorithm>

#include "ropewalk/core/limits.h"
#include "ropewalk/ops/refuse.h"
#include "ropewalk/ops/rules.h"
#include "tvm_wrapper/kv_cache/settings_reader.h"
#include "tvm_wrapper/rope_config/layer_dict.h"
#include "tvm_wrapper/rope_scaling.h"

namespace ropewalk::kv_cache {
namespace {

namespace json = tvm::ffi::json;
using std::to_string;
using Reader = SettingsReader;

constexpr int64_t kVersion = 1;
constexpr int64_t kMaxLayers = 1 << 16;
constexpr int64_t kDefaultLayerWindow = 1024;

// What the cache's keywords say besides the ones that a layer may override.
struct Shared {
  std::optional<int64_t> v_head_dim;
  std::optional<double> sliding_rope_theta, sliding_rope_scale;
  int64_t rope_scaling_length = 0;
  std::span<const float> longrope_factors;
};

int32_t InRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    ops::Refuse(name, " is ", value, ", expected an integer from ", low, " to ", high);
  }
  return static_cast<int32_t>(value);
}

cache::Sizes ReadSizes(std::span<const int64_t> values) {
  if (values.size() != 5) ops::Refuse("the length of sizes is ", values.size(), ", expected 5");
  return {InRange("max_batch_size", values[0], 1, kMaxSequences),
          InRange("max_total_seq_len", values[1], 1, kMaxCount),
          InRange("prefill_chunk_size", values[2], 1, 1 << 22),
          InRange("page_size", values[3], 1, kMaxPageSize),
          InRange("support_sliding_window", values[4], 0, 1) == 1};
}

// A list with an element for each layer, or else `value` for all of them.
json::Array ForEachLayer(Reader& reader, const char* key, int64_t count, tvm::ffi::Any fallback) {
  const tvm::ffi::Any value = reader.Find(key);
  if (value == nullptr) return json::Array(count, fallback);
  const auto list = value.as<json::Array>();
  if (list && std::ssize(*list) != count) {
    reader.Wrong(key, "one for each of the " + to_string(count) + " layers");
  }
  return list ? *list : json::Array(count, value);
}

void ReadHeads(Reader& reader, const Settings& s, const Shared& shared, LayerSettings& layer) {
  layer.num_qo_heads = reader.Count("num_qo_heads", kMaxHeads);
  layer.num_kv_heads = reader.Count("num_kv_heads", kMaxHeads);
  if (layer.num_qo_heads % layer.num_kv_heads != 0) {
    reader.Wrong("num_qo_heads", "a multiple of num_kv_heads, " + to_string(layer.num_kv_heads));
  }
  const auto head_dim = reader.HeadDim("head_dim", s.latent ? kMaxLatentKeyDim : kMaxHeadDim);
  if (!head_dim) reader.Wrong("head_dim", "an integer");
  layer.head_dim = *head_dim;
  layer.v_head_dim = s.latent ? shared.v_head_dim.value_or(0) : layer.head_dim;
  InRange("prefill_chunk_size", s.sizes.prefill_chunk_size, 1,
          kMaxCount / (layer.num_qo_heads + 2 * layer.num_kv_heads));
  if (!s.latent) {
    if (reader.Overrides("head_dim") || shared.v_head_dim.value_or(*head_dim) == *head_dim) return;
    reader.Wrong("v_head_dim", "head_dim, " + to_string(*head_dim) + ", in a cache without MLA");
  }
  if (layer.v_head_dim == 0 || layer.v_head_dim > layer.head_dim) {
    reader.Wrong("v_head_dim", "MLA's latent size, at most head_dim, " + to_string(*head_dim));
  }
  if (layer.num_kv_heads != 1) reader.Wrong("num_kv_heads", "1 for MLA");
}

ScalingDict ConfigOf(Reader& reader) {
  return ScalingDict(std::string(JsonText(reader.Find("rope_scaling"))));
}

// None for a layer that the dict leaves without RoPE.
std::optional<ScalingDict> ScalingOf(Reader& reader, int index, const LayerSettings& layer) {
  const char* type = layer.reach.window  ? "sliding_attention"
                     : layer.reach.chunk ? "chunked_attention"
                                         : "full_attention";
  auto dict = DictOfLayer(ConfigOf(reader), LayerRole{index, type});
  // An inherited dict's theta would win over the layer's.
  if (dict && reader.Overrides("rope_theta") && !reader.Overrides("rope_scaling")) {
    dict->Set("rope_theta", layer.rope_theta);
  }
  return dict;
}

void ReadRope(Reader& reader, const Settings& s, const Shared& shared, LayerSettings& layer) {
  const std::string mode = reader.Choice("rope_mode", {"none", "normal", "inline"});
  layer.rope_mode = mode == "normal"   ? RopeMode::kNormal
                    : mode == "inline" ? RopeMode::kInline
                                       : RopeMode::kNone;
  if (s.latent && layer.rope_mode != RopeMode::kNone) {
    reader.Wrong("rope_mode", "\"none\" for MLA, where the model rotates q and k itself");
  }
  layer.rope_theta = reader.Positive("rope_theta").value_or(1e4);
  const auto rotary_dim = reader.OptionalCount("rotary_dim", kMaxRotaryDim);
  reader.Find("rope_scaling");  // a known key, even where nothing rotates
  if (layer.rope_mode == RopeMode::kNone && !reader.Overrides("rope_mode")) return;
  const auto dict = layer.rope_mode == RopeMode::kNone
                        ? std::nullopt
                        : ScalingOf(reader, static_cast<int>(s.layers.size()), layer);
  if (!dict) {
    layer.rope_mode = RopeMode::kNone;
    layer.query_scale = QueryScaleWithoutRope(ConfigOf(reader));
    return;
  }
  layer.frequencies = FixedFrequenciesFor(
      *dict,
      {.head_dim = layer.head_dim,
       .rotary_dim = rotary_dim,
       .theta = layer.rope_theta,
       .position_scale = s.rope_scale},
      shared.rope_scaling_length,
      reader.Overrides("rope_scaling") ? std::span<const float>() : shared.longrope_factors);
  layer.query_scale = layer.frequencies->query_scale();
  if (layer.reach.Keys() == 0 || reader.Overrides("rope_scaling")) return;
  if (!shared.sliding_rope_theta && !shared.sliding_rope_scale) return;
  const Rotation full = layer.frequencies->rotation();
  const auto theta = reader.Overrides("rope_theta") ? std::nullopt : shared.sliding_rope_theta;
  layer.frequencies = std::make_shared<const Frequencies>(
      FrequencySpec{.dim = full.dim,
                    .interleaved = full.interleaved,
                    .theta = theta.value_or(layer.rope_theta),
                    .position_scale = shared.sliding_rope_scale.value_or(1),
                    .scaling = NoScaling{},
                    .sections = layer.frequencies->sections()});
}

// A number, or a list with one for each KV head.
void ReadScale(Reader& reader, const Settings& s, const char* key, int32_t heads, float& scale,
               std::vector<float>& scales) {
  if (reader.Find(key) == nullptr) return;
  const auto list = reader.Find(key).as<json::Array>().value_or(json::Array{reader.Find(key)});
  if (list.size() != 1 && std::ssize(list) != heads) {
    reader.Wrong(key, "a number, or one for each of the " + to_string(heads) + " KV heads");
  }
  for (const auto& value : list) scales.push_back(reader.Positive(key, value));
  if (!s.IsFp8() && std::ranges::count(scales, 1.0f) < std::ssize(scales)) {
    reader.Wrong(key, "1 without kv_dtype=\"float8_e4m3fn\" or \"float8_e5m2\"");
  }
  if (scales.size() > 1 && s.IsFp8()) return;
  scale = scales[0];
  scales.clear();
}

LayerSettings ReadLayer(Reader& reader, const Settings& s, const Shared& shared, bool slides) {
  LayerSettings layer;
  ReadHeads(reader, s, shared, layer);
  const auto size = [&](const char* key, int64_t none) {
    return reader.Find(key).as<int64_t>() == none
               ? 0
               : reader.OptionalCount(key, kMaxCount).value_or(0);
  };
  layer.reach.window = size("window", -1);
  layer.reach.chunk = size("chunk", 0);
  if (slides && !reader.Overrides("window")) layer.reach.window = s.sliding_kind_window;
  ReadRope(reader, s, shared, layer);
  const bool uncapped = reader.Find("soft_cap").try_cast<double>() == 0.0;
  layer.soft_cap = uncapped ? 0 : reader.Positive("soft_cap").value_or(0);
  layer.sm_scale = reader.Positive("sm_scale");
  layer.score_factor = reader.Positive("attn_score_scaling_factor").value_or(1);
  ReadScale(reader, s, "k_scale", layer.num_kv_heads, layer.k_scale, layer.k_scales);
  if (s.latent) layer.v_scale = layer.k_scale;
  ReadScale(reader, s, "v_scale", layer.num_kv_heads, layer.v_scale, layer.v_scales);
  if (s.latent && layer.v_scale != layer.k_scale) {
    reader.Wrong("v_scale", "k_scale for MLA, whose values are part of its keys");
  }
  return layer;
}

// An eviction moves the kept keys to new positions, so they cannot be stored rotated.
void PrepareForWindows(Settings& s) {
  if (s.latent) ops::Refuse("support_sliding_window is true, expected false for MLA");
  for (LayerSettings& layer : s.layers) {
    if (layer.rope_mode != RopeMode::kNormal) continue;
    // Engines set the flag for any model with "mha_sliding" layers, and then evict nothing.
    if (s.sliding_kind_window || s.free_sliding_pages) {
      s.sizes.support_sliding_window = false;
      return;
    }
    layer.rope_mode = RopeMode::kInline;
  }
}

void CheckInlineRope(const Settings& s, const LayerSettings& layer) {
  constexpr char kOnly[] = " only without inline RoPE, which support_sliding_window needs too";
  if (s.IsFp8()) ops::Refuse("kv_dtype is \"", s.kv_dtype, "\", expected it", kOnly);
  if (layer.head_dim > kMaxInlineRopeDim) {
    ops::Refuse("head_dim is ", layer.head_dim, ", expected more than ", kMaxInlineRopeDim, kOnly);
  }
  if (layer.frequencies->query_scale()) {
    ops::Refuse("rope_scaling has llama_4_scaling_beta, expected it", kOnly);
  }
}

// Inline RoPE counts the keys, so it cannot follow positions that a step is given.
int32_t RopeAxes(const Settings& s) {
  int32_t axes = 0;
  for (const LayerSettings& layer : s.layers) {
    if (!layer.frequencies) continue;
    const Sections& sections = layer.frequencies->sections();
    if (layer.rope_mode == RopeMode::kInline || sections.order == Sections::Order::kUnsupported)
      return 0;
    if (sections.axes == 1) continue;
    ops::CheckSections(sections, layer.frequencies->rotation().dim);
    if (axes && axes != sections.axes)
      ops::Refuse("mrope_section has several lengths, expected the same in all layers");
    axes = sections.axes;
  }
  return axes;
}

// A config may give layers different RoPE without `layers`.
bool RotateAlike(const LayerSettings& a, const LayerSettings& b) {
  if (!a.frequencies || !b.frequencies) return a.frequencies == b.frequencies;
  const Rotation x = a.frequencies->rotation(), y = b.frequencies->rotation();
  return x.interleaved == y.interleaved && x.magnitude == y.magnitude &&
         a.query_scale.beta == b.query_scale.beta && a.query_scale.period == b.query_scale.period &&
         std::equal(x.turns, x.turns + x.dim / 2, y.turns, y.turns + y.dim / 2);
}

}  // namespace

const char* NameOf(RopeMode mode) {
  return mode == RopeMode::kNone ? "none" : mode == RopeMode::kNormal ? "normal" : "inline";
}

Settings Settings::Parse(std::string_view text, std::span<const int64_t> sizes,
                         std::span<const float> longrope_factors) {
  Reader reader(text);
  if (const int64_t version = reader.Count("version", INT64_MAX); version > kVersion) {
    ops::Refuse("the version of the settings is ", version, ", expected at most ", kVersion,
                ": a newer ropewalk compiled this model");
  }
  Settings s{.sizes = ReadSizes(sizes)};
  const int64_t count = reader.Count("num_layers", kMaxLayers);
  std::vector<std::string> kinds;
  for (const auto& kind : ForEachLayer(reader, "attn_kind", count, "mha")) {
    kinds.push_back(kind.try_cast<std::string>().value_or(""));
    if (kinds.back() != "mha" && kinds.back() != "mha_sliding" && kinds.back() != "mla") {
      reader.Wrong("attn_kind", "kinds among \"mha\", \"mha_sliding\" and \"mla\"");
    }
    s.latent = kinds[0] == "mla";
    if ((kinds.back() == "mla") != s.latent) {
      reader.Wrong("attn_kind", "\"mla\" for every layer or for none");
    }
  }
  const auto window = reader.OptionalCount("layer_sliding_window_size", kMaxCount);
  if (std::ranges::count(kinds, "mha_sliding")) {
    s.sliding_kind_window = window.value_or(kDefaultLayerWindow);
    if (reader.Find("window") != nullptr) {
      reader.Wrong("window", "none: \"mha_sliding\" layers take layer_sliding_window_size");
    }
  }
  s.mla_original_qk_head_dim = reader.HeadDim("mla_original_qk_head_dim", kMaxHeadDim);
  s.mla_original_v_head_dim = reader.HeadDim("mla_original_v_head_dim", kMaxHeadDim);
  s.rope_scale = reader.Positive("rope_scale").value_or(1);
  s.kv_dtype =
      reader.Choice("kv_dtype", {"float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32"});
  s.free_sliding_pages = reader.Flag("free_sliding_pages");
  s.manager = reader.Choice("manager", {"ropewalk", "tvm"});
  const Shared shared{reader.HeadDim("v_head_dim", kMaxLatentValueDim),
                      reader.Positive("sliding_rope_theta"), reader.Positive("sliding_rope_scale"),
                      reader.OptionalCount("rope_scaling_length", int64_t{1} << 53)
                          .value_or(s.sizes.max_total_seq_len),
                      longrope_factors};

  if (const auto given = reader.Find("layers"); given != nullptr && !given.as<json::Array>()) {
    reader.Wrong("layers", "a list with a dict for each layer");
  }
  const json::Array overrides = ForEachLayer(reader, "layers", count, json::Object());
  for (int i = 0; i < count; ++i) {
    reader.ReadLayer(i, overrides[i], [&] {
      s.layers.push_back(ReadLayer(reader, s, shared, kinds[i] == "mha_sliding"));
    });
    s.layers_differ |= JsonText(overrides[i]) != JsonText(overrides[0]);
    s.layers_differ |=
        s.layers[i].reach == s.layers[0].reach && !RotateAlike(s.layers[i], s.layers[0]);
  }
  reader.RefuseUnknownKeys();
  if (s.sizes.support_sliding_window) PrepareForWindows(s);
  for (const LayerSettings& layer : s.layers) {
    if (layer.rope_mode == RopeMode::kInline) CheckInlineRope(s, layer);
  }
  s.rope_axes = RopeAxes(s);
  return s;
}

void Settings::RequireServedBySlots() const {
  const bool local = std::ranges::any_of(layers, [](const auto& l) { return l.reach.Keys() > 0; });
  const bool tuned = layers[0].query_scale && !layers[0].frequencies;
  const char* setting = layers_differ        ? "layers that differ"
                        : tuned              ? "attn_temperature_tuning"
                        : local              ? "a window or chunk on layers"
                        : IsFp8()            ? "a kv_dtype of FP8"
                        : free_sliding_pages ? "free_sliding_pages"
                                             : nullptr;
  if (setting) ops::Refuse("the settings have ", setting, ", which manager=\"tvm\" cannot serve");
}

}  // namespace ropewalk::kv_cache
