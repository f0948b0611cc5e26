// Lists the GPUs, or says why there is none.
#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

Inventory TakeInventory() {
  Inventory inventory{ROPEWALK_CUDA_ARCHITECTURES, {}, {}};
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    inventory.problem = driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status);
    if (driver != 0 && status == cudaErrorInsufficientDriver) {
      inventory.problem = "the NVIDIA driver is for CUDA " + std::to_string(driver / 1000) +
                          ", and this build needs one for CUDA " +
                          std::to_string(CUDART_VERSION / 1000) + " or later";
    }
    return inventory;
  }
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp gpu;
    Check(cudaGetDeviceProperties(&gpu, device), "read the device's properties");
    inventory.devices.push_back(std::string(gpu.name) + " (sm_" + std::to_string(gpu.major) +
                                std::to_string(gpu.minor) + ")");
  }
  return inventory;
}

}  // namespace ropewalk::cuda
