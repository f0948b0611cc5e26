// Host copies of a device's index arrays.
#pragma once

#include <vector>

#include "ropewalk/core/views.h"
#include "ropewalk/ops/device.h"

namespace ropewalk::ops {

class HostIndices {
 public:
  explicit HostIndices(const Device& device) : device_(device) {}

  // Waits for the stream. The result is valid while this object lives.
  Indices Fetch(const Indices& indices);

 private:
  Device device_;
  std::vector<std::vector<int64_t>> copies_;
};

}  // namespace ropewalk::ops
