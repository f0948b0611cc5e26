// Launching kernels, with PDL where the GPU has it.
#pragma once

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

// A kernel that takes one struct, made ready on the current device. Every such kernel calls
// ptx::PdlWait.
class Kernel {
 public:
  template <class Arguments>
  Kernel(void (*function)(Arguments), Stream stream, int threads, int shared_bytes = 0)
      : Kernel(reinterpret_cast<const void*>(function), stream, threads, shared_bytes) {}

  bool BuiltForHopper() const { return built_for_hopper_; }
  // How many blocks the GPU holds at once, for a kernel that always has the same block size.
  int ResidentBlocks() const {
    return blocks_per_multiprocessor_ * PropertiesOf(stream_.device).multiprocessors;
  }
  void Launch(int blocks, const void* arguments, bool pdl = true, int cluster_size = 1) const;

 private:
  Kernel(const void* function, Stream stream, int threads, int shared_bytes);

  const void* function_;
  Stream stream_;
  int threads_;
  int shared_bytes_;
  int blocks_per_multiprocessor_;
  bool built_for_hopper_;
};

}  // namespace ropewalk::cuda
