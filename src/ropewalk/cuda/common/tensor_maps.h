// Descriptions of q, k and v for Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "ropewalk/cuda/common/attention_job.h"

namespace ropewalk::cuda {

// A box is `box_rows` rows of one panel, or of all panels. 0 rows means that the engine cannot
// reach the tensor, for its strides or its page size, and that threads move it.
struct BoxedTensor {
  CUtensorMap map;
  int box_rows = 0;
  bool all_panels = false;
};

// Coordinates: feature, head, token, 0. A box holds `rows` packed rows.
BoxedTensor BoxRows(const AttentionParams& p, Rows<const void> tensor, int dim, int rows);

// Coordinates: feature, slot, head, page. Both have the same `box_rows`.
struct BoxedPages {
  BoxedTensor k, v;
};

// For tiles that keep `band_rows` rows of all their `panels` together.
BoxedPages BoxPages(const AttentionParams& p, int band_rows, int panels);

}  // namespace ropewalk::cuda
