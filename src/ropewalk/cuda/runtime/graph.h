// Builds a CUDA graph from the kernels that this thread launches. It adds the nodes itself, because
// during a stream capture another thread could not synchronise the device.
#pragma once

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

// Does nothing outside RunAndRecord. A cluster size of 1 is none.
void RecordLaunch(const cudaKernelNodeParamsV2& kernel, bool pdl, unsigned cluster_size);

}  // namespace ropewalk::cuda
