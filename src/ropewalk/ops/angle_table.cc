#include "ropewalk/ops/angle_table.h"

#include <cmath>
#include <numbers>

namespace ropewalk::ops {

void FillAngleTable(const Rotation& rotation, int64_t num_rows, int64_t row_stride, float* table) {
  const int pairs = rotation.dim / 2;
  for (int64_t position = 0; position < num_rows; ++position) {
    float* row = table + position * row_stride;
    for (int pair = 0; pair < pairs; ++pair) {
      const double turns = static_cast<double>(position) * rotation.turns[pair];
      const double angle = 2 * std::numbers::pi * (turns - std::rint(turns));
      row[pair] = static_cast<float>(rotation.magnitude * std::cos(angle));
      row[pairs + pair] = static_cast<float>(rotation.magnitude * std::sin(angle));
    }
  }
}

}  // namespace ropewalk::ops
