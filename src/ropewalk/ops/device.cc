#include "ropewalk/ops/device.h"

#include <cstring>

#include "ropewalk/ops/cuda_access.h"

namespace ropewalk::ops {

void OrderAfter(const Device& device, const Device& earlier) {
  if (!device.is_cuda || device == earlier) return;
  RequireBackEnd(device);
  if constexpr (kBuiltWithCuda) cuda::OrderAfter(StreamOf(device), StreamOf(earlier));
}

void CopyToHost(void* target, const void* source, size_t bytes, const Device& device) {
  RequireBackEnd(device);
  if (bytes == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda) return cuda::CopyToHost(target, source, bytes, StreamOf(device));
  }
  std::memcpy(target, source, bytes);
}

bool IsCapturing(const Device& device) {
  RequireBackEnd(device);
  if constexpr (kBuiltWithCuda) return device.is_cuda && cuda::IsCapturing(StreamOf(device));
  return false;
}

}  // namespace ropewalk::ops
