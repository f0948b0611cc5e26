// What callers ask of the CUDA runtime besides kernels.
#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/common/launch.h"

namespace ropewalk::cuda {

void OrderAfter(Stream stream, Stream earlier) {
  if (stream.handle == earlier.handle) return;
  DeviceScope scope(stream.device);
  cudaEvent_t event;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, Handle(earlier));
  if (status == cudaSuccess) status = cudaStreamWaitEvent(Handle(stream), event);
  cudaEventDestroy(event);
  Check(status, "order two streams");
}

bool IsCapturing(Stream stream) {
  DeviceScope scope(stream.device);
  cudaStreamCaptureStatus status;
  Check(cudaStreamIsCapturing(Handle(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void CopyToHost(void* target, const void* source, size_t bytes, Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, Handle(stream)),
        "copy to the host");
  Check(cudaStreamSynchronize(Handle(stream)), "copy to the host");
}

Inventory TakeInventory() {
  Inventory inventory{ROPEWALK_CUDA_ARCHITECTURES, {}, {}};
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    inventory.problem = driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status);
    return inventory;
  }
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp card;
    Check(cudaGetDeviceProperties(&card, device), "read the device's properties");
    inventory.devices.push_back(std::string(card.name) + " (sm_" + std::to_string(card.major) +
                                std::to_string(card.minor) + ")");
  }
  return inventory;
}

}  // namespace ropewalk::cuda
