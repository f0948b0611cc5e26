// TMA descriptors of q, k, v and the output.
#pragma once

#include <cuda.h>

#include "ropewalk/cuda/attention/job.h"

namespace ropewalk::cuda {

// A box is `box_rows` rows of one panel, or of all panels. 0 rows means that TMA cannot
// reach the tensor, for its strides or its page size, and that threads move it.
struct TmaDescriptor {
  CUtensorMap map;
  int box_rows = 0;
  bool all_panels = false;
};

// Coordinates: feature, head, token, 0; with padding, feature, head, row, sequence. A box holds
// `rows` packed rows.
TmaDescriptor DescribeRows(const AttentionParams& p, Rows<const void> tensor, int64_t gap, int dim,
                           int rows);

// Coordinates: feature, slot, head, page. Both have the same `box_rows`.
struct KvDescriptors {
  TmaDescriptor k, v;
};

// For tiles that keep `band_rows` rows of all their `panels` together.
KvDescriptors DescribePages(const AttentionParams& p, int band_rows, int panels);

}  // namespace ropewalk::cuda
