#include "tvm_wrapper/rope_config/layer_dict.h"

#include <algorithm>

#include "tvm_wrapper/rope_config/families.h"

namespace ropewalk {
namespace {

using ops::Refuse;

constexpr char kTheta[] = "rope_theta";
constexpr char kPart[] = "partial_rotary_factor";

void Overlay(ScalingDict& config, const ScalingDict& inner) {
  if (inner.TypeKey()) config.Erase({"rope_type", "type"});
  config.Update(inner);
}

// A config that has a type at its top was merged by the caller, whose values stay.
void MergeNested(ScalingDict& config) {
  const auto parameters = config.Nested("rope_parameters"), scaling = config.Nested("rope_scaling");
  if (!config.Has(kTrainedLength) && config.IsAmong(families::kPhi3))
    config.Set(kTrainedLength, 4096);
  if (config.TypeKey()) {
    for (const char* key : {kTheta, kPart}) {
      if (parameters && !config.Has(key)) config.Set(key, parameters->Find(key));
    }
  } else if (parameters || scaling) {
    const ScalingDict::Any trained = config.Find(kTrainedLength);  // the one key whose top wins
    if (parameters) Overlay(config, *parameters);
    if (scaling) Overlay(config, *scaling);
    if (trained != nullptr) config.Set(kTrainedLength, trained);
  } else if (const auto text = config.Nested("text_config")) {
    config.Erase({"text_config"});
    config.Update(*text);
    MergeNested(config);
  }
  config.Erase({"rope_parameters", "rope_scaling"});
}

// Older configs describe their sliding layers beside the dict, or not at all.
void MakeSliding(ScalingDict& dict) {
  const bool gemma = dict.IsAmong(families::kGemma3);
  const char* theta = dict.Spelling({"rope_local_base_freq", "swa_rope_theta"});
  if (theta || gemma || dict.IsAmong(families::kScalesFullLayers)) {
    dict.Set("rope_type", "default");
  }
  if (!theta) theta = dict.Spelling({"local_rope_theta"});
  if (theta || gemma) dict.Set(kTheta, theta ? dict.Positive(theta) : 1e4);
}

// From a list with a number for each layer, where 0 means no RoPE.
double NumberOfLayer(const ScalingDict& dict, const char* key, std::optional<LayerRole> layer) {
  std::vector<double> numbers = dict.Numbers(key);
  if (layer) {
    if (layer->index >= std::ssize(numbers)) dict.Wrong(key, "a number for each layer");
    return numbers[layer->index];
  }
  std::erase(numbers, 0.0);
  if (numbers.empty() || std::ranges::count(numbers, numbers[0]) < std::ssize(numbers)) {
    dict.Wrong(key, "one value for all layers; pass the dict of one layer");
  }
  return numbers[0];
}

// A dict without a type means plain RoPE only if nothing in it hints at another.
void RequirePlain(const ScalingDict& dict) {
  constexpr std::string_view kKnown =
      " rope_theta partial_rotary_factor rotary_dim rotary_pct rope_pct rotary_emb_fraction"
      " qk_rope_head_dim rotary_emb_base rotary_embedding_base global_rope_theta local_rope_theta"
      " rope_local_base_freq swa_rope_theta layer_rope_theta partial_rotary_factors no_rope_layers"
      " no_rope_layer_interval rope_interleave rope_interleaved rotary_emb_interleaved"
      " mrope_section mrope_interleaved llama_4_scaling_beta rope_scaling_layers use_mem_rope ";
  for (const auto& [name, value] : dict.entries()) {
    const auto key = name.cast<std::string>();
    if (value == nullptr || value.as<bool>() == false || key.ends_with("_embeddings")) continue;
    if (kKnown.find(" " + key + " ") != kKnown.npos) continue;
    const auto inner = dict.Nested(key.c_str());
    const bool is_of_layers =
        inner && (inner->TypeKey() || inner->Has(kTheta)) && !key.ends_with("_config");
    const auto names = [&](const char* word) { return key.find(word) != key.npos; };
    const bool hints = names("rope") || names("rotary") || names("_ntk") || key == "factor";
    if (dict.Has("model_type") && !is_of_layers && !hints) continue;
    Refuse("rope_scaling has the key \"", key, "\" but lacks \"rope_type\" (or \"type\")",
           inner ? "; pass the dict of one layer type" : "");
  }
}

void RequireRopeIsOn(const ScalingDict& dict) {
  constexpr char kWhy[] = ", or the model has no RoPE";
  if (dict.Find("alibi").as<bool>() == true) dict.Wrong("alibi", std::string("false") + kWhy);
  for (const auto& [list, key, value] : families::kSwitches) {
    if (dict.IsAmong(list) && JsonText(dict.Find(key)) != value)
      dict.Wrong(key, std::string(value) + kWhy);
  }
}

// An engine may leave a window to its sequences, or have too few tokens to need it.
void FollowLayerTypes(const ScalingDict& dict, LayerRole& layer) {
  const auto types = dict.Find("layer_types").as<ScalingDict::Array>();
  if (!types || layer.index >= std::ssize(*types)) return;
  if (layer.type != std::string_view("full_attention")) return;
  for (const char* type : {"sliding_attention", "chunked_attention"})
    if ((*types)[layer.index].try_cast<std::string>() == type) layer.type = type;
}

}  // namespace

std::optional<ScalingDict> DictOfLayer(ScalingDict dict, std::optional<LayerRole> layer) {
  MergeNested(dict);
  RequireRopeIsOn(dict);
  if (layer) FollowLayerTypes(dict, *layer);
  if (dict.Has("compress_rope_theta"))
    dict.Wrong("compress_rope_theta", "none; pass the dict of one layer");
  const char* base =
      dict.Spelling({"rotary_emb_base", "rotary_embedding_base", "global_rope_theta"});
  if (base && !dict.Has(kTheta)) dict.Set(kTheta, dict.Positive(base));

  // transformers 5 keeps one dict for each type of layer.
  if (layer && dict.entries().count(tvm::ffi::String(layer->type))) {
    if (!dict.Has(layer->type)) return std::nullopt;
    const auto own = dict.Nested(layer->type);
    if (!own) dict.Wrong(layer->type, "a dict");
    if (!own->TypeKey()) RequirePlain(*own);
    dict.Set("rope_type", own->Type());
    dict.Update(*own);
  } else if (layer && layer->type == std::string_view("sliding_attention")) {
    if (!dict.TypeKey()) RequirePlain(dict);
    MakeSliding(dict);
  }
  if (!dict.TypeKey()) RequirePlain(dict);

  if (dict.Has("rope_scaling_layers") && dict.Type() != "default") {
    if (!layer) dict.Wrong("rope_scaling_layers", "none; pass the dict of one layer");
    if (!std::ranges::count(dict.Numbers("rope_scaling_layers"), layer->index))
      dict.Set("rope_type", "default");
  }
  const auto is_list = [&](const char* key) {
    return dict.Has(key) &&
           !dict.Find(key).as<ScalingDict::Array>().value_or(ScalingDict::Array()).empty();
  };
  if (!dict.Has("no_rope_layer_interval") && dict.IsAmong(families::kSkipsLayers))
    dict.Set("no_rope_layer_interval", 4);
  if (layer && is_list("no_rope_layers")) {
    if (NumberOfLayer(dict, "no_rope_layers", layer) == 0) return std::nullopt;
  } else if (layer && dict.Has("no_rope_layer_interval")) {
    if ((layer->index + 1) % dict.Count("no_rope_layer_interval") == 0) return std::nullopt;
  }
  constexpr const char* kLists[][2] = {
      {kTheta, kTheta}, {"layer_rope_theta", kTheta}, {"partial_rotary_factors", kPart}};
  for (const auto& [list, key] : kLists) {
    if (!is_list(list)) continue;
    const double number = NumberOfLayer(dict, list, layer);
    if (number == 0) return std::nullopt;
    dict.Set(key, number);
  }
  return dict;
}

QueryScale QueryScaleWithoutRope(ScalingDict config) {
  MergeNested(config);
  // The first configs hold a number here.
  const auto tuning = config.Find("attn_temperature_tuning").try_cast<int64_t>();
  if (!tuning.value_or(config.IsAmong(families::kTunesTemperature))) return {};
  return {.beta = static_cast<float>(config.Has("attn_scale") ? config.PositiveOr("attn_scale", 0)
                                                              : 0.1),
          .period = config.Has("floor_scale") ? config.Count("floor_scale") : 8192,
          .lead = 1};
}

}  // namespace ropewalk
