// Chooses one token from each row of logits.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

// A temperature of 0 is argmax, as NumPy has it: the first largest, and NaN above all.
//
// Otherwise top-k and then top-p keep the likeliest tokens, with all that tie with the last one,
// and Gumbel-max draws among them. A token's noise is a hash of the seed, the row's counter and
// the token, so a row's draw does not depend on the batch.
struct SampleParams {
  DType dtype = DType::kFloat32;
  int32_t num_rows = 0;
  int32_t vocab_size = 0;
  Matrix<const void> logits;
  float temperature = 0.0f;
  int32_t top_k = 0;  // 0 keeps all
  float top_p = 1.0f;
  uint64_t seed = 0;
  Indices counters;     // [rows], such as each token's position; unused by argmax
  void* out = nullptr;  // [rows], contiguous
  bool out_is_int64 = false;
};

}  // namespace ropewalk
