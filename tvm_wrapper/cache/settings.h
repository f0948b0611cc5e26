// What a cache is created with. Bad values throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ropewalk/core/frequencies.h"

namespace ropewalk::cache {

inline constexpr int32_t kDefaultLayerWindow = 1024;

// TVM's numbers for these.
enum class LayerKind : int64_t { kFull = 0, kLatent = 1, kSliding = 3 };
enum class RopeMode : int64_t { kNone = 0, kNormal = 1, kInline = 2 };

const char* NameOf(LayerKind kind);
const char* NameOf(RopeMode mode);

// The part that a compiled model fixes. Its text is JSON, and old versions stay readable.
struct Settings {
  static Settings Parse(std::string_view text);

  bool Has(LayerKind kind) const;

  std::vector<LayerKind> layers;
  int64_t num_qo_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t v_head_dim = 0;
  std::optional<int64_t> mla_original_qk_head_dim;
  std::optional<int64_t> mla_original_v_head_dim;
  int64_t layer_window = 0;
  double soft_cap = 0;

  RopeMode rope_mode = RopeMode::kNone;
  double rope_theta = 0;
  double rope_scale = 0;
  std::optional<int64_t> rotary_dim;
  std::string rope_scaling;
  std::optional<int64_t> rope_scaling_length;
  std::optional<double> sliding_rope_theta;
  std::optional<double> sliding_rope_scale;
};

// The part that is chosen when the model runs.
struct Sizes {
  static Sizes Parse(std::span<const int64_t> values, const Settings& settings);

  int64_t max_batch_size = 0;
  int64_t max_total_seq_len = 0;
  int64_t prefill_chunk_size = 0;
  int64_t page_size = 0;
  bool sequence_windows = false;
};

// Null when nothing rotates.
struct LayerFrequencies {
  std::shared_ptr<const Frequencies> full;
  std::shared_ptr<const Frequencies> sliding;
};

LayerFrequencies FrequenciesOf(const Settings& settings, int64_t max_total_seq_len,
                               std::span<const float> longrope_factors);

}  // namespace ropewalk::cache
