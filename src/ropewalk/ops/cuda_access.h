// The CUDA back end as the rest of `ops` sees it, whether or not this build has one.
#pragma once

#include <stdexcept>

#include "ropewalk/cuda/backend.h"
#include "ropewalk/ops/device.h"

namespace ropewalk::ops {

#ifdef ROPEWALK_WITH_CUDA
inline constexpr bool kBuiltWithCuda = true;
#else
inline constexpr bool kBuiltWithCuda = false;
#endif

inline constexpr char kNoCudaBuild[] =
    "ropewalk was built for the CPU only; reinstall it with nvcc on PATH to use CUDA";

inline void RequireBackEnd(const Device& device) {
  if (kBuiltWithCuda || !device.is_cuda) return;
  throw std::runtime_error(std::string("the tensors are on a CUDA device, but ") + kNoCudaBuild);
}

inline cuda::Stream StreamOf(const Device& device) { return {device.id, device.stream}; }

}  // namespace ropewalk::ops
