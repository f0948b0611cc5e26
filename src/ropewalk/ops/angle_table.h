// Builds the table that RopeParams::angles reads.
#pragma once

#include <cstdint>

#include "ropewalk/core/rotation.h"

namespace ropewalk::ops {

// Row i of `table`, in host memory, gets the cosines and then the sines of position i.
void FillAngleTable(const Rotation& rotation, int64_t num_rows, int64_t row_stride, float* table);

}  // namespace ropewalk::ops
