// Device memory that this library allocates for itself, which it may do while a graph is captured.
#pragma once

#include <cstddef>
#include <functional>

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

// On the current device. `fill` queues its work on a stream of its own, which is then waited for.
void* Allocate(size_t bytes, const std::function<cudaError_t(void*, cudaStream_t)>& fill);
// Frees once the work that `stream` holds now has ended.
void Free(void* memory, size_t bytes, Stream stream);

// A copy of these frequencies on the current device. It is never freed: a graph may refer to it.
const double* DeviceTurns(const double* turns, int count, int device);

}  // namespace ropewalk::cuda
