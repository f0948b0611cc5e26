// CUDA errors, the current device, and what is known about it.
#pragma once

#include <cuda_runtime_api.h>

#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Throws std::runtime_error.
void Check(cudaError_t status, const char* action);

// A function of the driver, found at run time so that the library loads without one.
template <class Function>
Function* DriverFunction(const char* name) {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "find a function of the driver");
  return reinterpret_cast<Function*>(function);
}

// Makes a device current until the end of the scope. Going back by cudaSetDevice would create a
// context on device 0 for a thread that had none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

// What a block can have on the smallest GPUs that run the portable kernels.
inline constexpr int kLeastSharedBytes = 99 * 1024;

struct DeviceProperties {
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int l2_bytes = 0;
  bool has_tma = false;
  bool has_clusters = false;
  bool has_wgmma = false;  // Hopper alone
};

// ROPEWALK_CUDA_PATH=sm80 makes any GPU run what the smallest do, in as little shared memory, or in
// ROPEWALK_CUDA_SHARED_KIB.
const DeviceProperties& PropertiesOf(int device);

// ROPEWALK_BATCH_INVARIANT=0 lets the size of a batch decide how its keys are split.
bool IsBatchInvariant();

inline cudaStream_t Handle(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }
inline bool IsDefault(Stream stream) {
  return !stream.handle || Handle(stream) == cudaStreamLegacy;
}
// Unlike a handle, an id never comes back. Not during a capture.
unsigned long long IdOf(Stream stream);

}  // namespace ropewalk::cuda
