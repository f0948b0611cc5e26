// Descriptions of q, k and v for Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "ropewalk/cuda/common/attention_job.h"

namespace ropewalk::cuda::sm90 {

inline constexpr int kMaxBoxRows = 32;

// A box is one panel of `box_rows` rows. 0 rows means that the engine cannot read the tensor, for
// its strides or its page size, and that threads gather it.
struct BoxedTensor {
  CUtensorMap map;
  int box_rows = 0;
};

// Coordinates: feature, head, token, 0. A box holds whole tokens of one KV head's query heads.
BoxedTensor BoxQueries(const AttentionParams& p, int tile_rows);

// Coordinates: feature, slot, head, page.
BoxedTensor BoxPages(const AttentionParams& p, const Pages<const void>& pages, int dim);

}  // namespace ropewalk::cuda::sm90
