// Launching kernels, and what is known about the card they run on.
#pragma once

#include <cuda_runtime_api.h>

#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Throws std::runtime_error.
void Check(cudaError_t status, const char* action);

// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_;
  int previous_;
};

// What a block can have on the smallest cards that run the portable kernels.
inline constexpr int kLeastSharedBytes = 99 * 1024;

struct Card {
  int major = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int l2_bytes = 0;
};

const Card& CardOf(int device);

// ROPEWALK_CUDA_PATH=sm80 makes any card run what the smallest do, in as little shared memory.
bool UsesHopperPath(int device);

// A kernel that takes one struct, made ready on the current device. Every such kernel calls
// ptx::WaitForPreviousKernel.
class Kernel {
 public:
  template <class Arguments>
  Kernel(void (*entry)(Arguments), Stream stream, int threads, int shared_bytes = 0)
      : Kernel(reinterpret_cast<const void*>(entry), stream, threads, shared_bytes) {}

  bool BuiltForHopper() const { return built_for_hopper_; }
  // How many blocks the card holds at once, for a kernel that always has the same block size.
  int ResidentBlocks() const {
    return blocks_per_multiprocessor_ * CardOf(stream_.device).multiprocessors;
  }
  void Launch(int blocks, const void* arguments, bool overlap = true, int cluster_size = 1) const;

 private:
  Kernel(const void* entry, Stream stream, int threads, int shared_bytes);

  const void* entry_;
  Stream stream_;
  int threads_;
  int shared_bytes_;
  int blocks_per_multiprocessor_;
  bool built_for_hopper_;
};

inline cudaStream_t Handle(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace ropewalk::cuda
