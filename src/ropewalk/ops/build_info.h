// What this build holds, and the devices that it finds.
#pragma once

#include <cstddef>

#include "ropewalk/cuda/backend.h"

namespace ropewalk::ops {

struct BuildInfo {
  const char* version = "";
  const char* instruction_set = "";
  int threads = 0;
  bool has_cuda = false;
  cuda::Inventory cuda;
  size_t scratch_bytes = 0;
};

// Starts the CUDA driver, if there is one.
BuildInfo DescribeBuild();

}  // namespace ropewalk::ops
