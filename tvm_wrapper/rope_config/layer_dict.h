// From the RoPE dict of a Hugging Face config, or the whole config, to the dict of one layer.
#pragma once

#include "ropewalk/core/rotation.h"
#include "tvm_wrapper/rope_config/scaling_dict.h"

namespace ropewalk {

struct LayerRole {
  int index;
  const char* type;  // as in `layer_types`
};

// A flat dict that spells its base `rope_theta`; none for a layer without RoPE. Without a `layer`,
// it is that of the full-attention layers, and a config whose layers differ in other ways is
// refused.
std::optional<ScalingDict> DictOfLayer(ScalingDict config, std::optional<LayerRole> layer);

// Llama 4's temperature tuning, for the layers that the config leaves without RoPE.
QueryScale QueryScaleWithoutRope(ScalingDict config);

}  // namespace ropewalk
