// What a cache is created with. Bad values throw std::invalid_argument.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ropewalk/cache/config.h"
#include "ropewalk/core/dtype.h"
#include "ropewalk/core/frequencies.h"

namespace ropewalk::kv_cache {

enum class RopeMode : int64_t { kNone = 0, kNormal = 1, kInline = 2 };  // TVM's numbers

const char* NameOf(RopeMode mode);

struct LayerSettings {
  int32_t num_qo_heads = 0;
  int32_t num_kv_heads = 0;
  int32_t head_dim = 0;
  int32_t v_head_dim = 0;
  cache::Reach reach;
  RopeMode rope_mode = RopeMode::kNone;
  double rope_theta = 0;
  std::shared_ptr<const Frequencies> frequencies;  // null when nothing rotates
  QueryScale query_scale;
  float soft_cap = 0;
  std::optional<double> sm_scale;  // replaces each call's
  double score_factor = 1;         // multiplies either
  float k_scale = 1;
  float v_scale = 1;
  std::vector<float> k_scales, v_scales;  // in their place, one for each KV head

  float SoftmaxScale(double of_call) const {
    return static_cast<float>(sm_scale.value_or(of_call) * score_factor);
  }
  Rotation RotationIf(RopeMode mode) const {
    return rope_mode == mode ? frequencies->rotation() : Rotation{};
  }
};

struct Settings {
  // `text` is the part that a compiled model fixes: JSON, of which old versions stay readable.
  static Settings Parse(std::string_view text, std::span<const int64_t> sizes,
                        std::span<const float> longrope_factors);

  // Refuses what TVM's cache cannot tell its slots.
  void RequireServedBySlots() const;

  cache::Sizes sizes;
  std::vector<LayerSettings> layers;
  bool layers_differ = false;
  bool latent = false;  // MLA
  std::optional<int64_t> mla_original_qk_head_dim;
  std::optional<int64_t> mla_original_v_head_dim;
  int32_t sliding_kind_window = 0;  // of the "mha_sliding" layers, if there are any
  double rope_scale = 1;
  int32_t rope_axes = 0;  // of the positions that a step may be given; 0 if it takes none
  std::string kv_dtype;   // empty for the cache's dtype
  bool free_sliding_pages = false;
  std::string manager;  // "ropewalk", "tvm", or empty for whichever can serve

  bool IsFp8() const { return kv_dtype.starts_with("float8"); }
  DType StoredType(DType dtype) const {
    return !IsFp8() ? dtype : kv_dtype == "float8_e5m2" ? DType::kFloat8E5M2 : DType::kFloat8E4M3;
  }
};

}  // namespace ropewalk::kv_cache
