#include "ropewalk/ops/even_indptr.h"

#include "ropewalk/ops/cuda_access.h"

namespace ropewalk::ops {

EvenIndptr::EvenIndptr(int32_t sequences, int32_t length, const Device& device) {
  RequireBackEnd(device);
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda) {
      indices_ = {cuda::Iota(sequences * length + 1, StreamOf(device)), length, sequences + 1};
      return;
    }
  }
  for (int i = 0; i <= sequences; ++i) on_host_.push_back(i * length);
  indices_ = {on_host_.data(), 1, sequences + 1};
}

}  // namespace ropewalk::ops
