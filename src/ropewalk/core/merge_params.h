// Joins two attention results over disjoint keys.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

// LSE is base 2. A side with an infinite LSE is empty and adds nothing, whatever its values hold;
// two such sides give 0 and -inf. FlashAttention writes +inf where we write -inf.
struct MergeParams {
  DType dtype = DType::kFloat32;
  int32_t num_tokens = 0;
  int32_t num_heads = 0;
  int32_t head_dim = 0;
  Rows<const void> a, b;
  Rows<const float> a_lse, b_lse;
  // Each output is either the same view as an input or shares nothing with any.
  Rows<void> out;
  Rows<float> out_lse;  // optional

  bool operator==(const MergeParams&) const = default;
};

}  // namespace ropewalk
