#include "ropewalk/cuda/runtime/device.h"

#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>

namespace ropewalk::cuda {
namespace {

bool PortablePathIsForced() {
  static const bool portable = [] {
    const char* setting = std::getenv("ROPEWALK_CUDA_PATH");
    const std::string path = setting ? setting : "";
    if (!path.empty() && path != "sm80" && path != "sm90") {
      throw std::invalid_argument("ROPEWALK_CUDA_PATH is \"" + path + "\"; expected sm80 or sm90");
    }
    return path == "sm80";
  }();
  return portable;
}

}  // namespace

void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

DeviceScope::DeviceScope(int device) : device_(device) {
  Check(cudaGetDevice(&previous_), "find the current device");
  if (previous_ != device_) Check(cudaSetDevice(device_), "select the tensors' device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

const DeviceProperties& PropertiesOf(int device) {
  thread_local std::map<int, DeviceProperties> known_gpus;
  if (auto known = known_gpus.find(device); known != known_gpus.end()) return known->second;
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, which, device), "read the device's properties");
    return value;
  };
  const DeviceProperties gpu{
      attribute(cudaDevAttrComputeCapabilityMajor), attribute(cudaDevAttrMultiProcessorCount),
      PortablePathIsForced() ? kLeastSharedBytes
                             : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      attribute(cudaDevAttrL2CacheSize)};
  if (gpu.major < 8) {
    throw std::runtime_error("CUDA device " + std::to_string(device) + " has compute capability " +
                             std::to_string(gpu.major) + ".x; ropewalk needs 8.0 or later");
  }
  return known_gpus[device] = gpu;
}

bool UsesHopperPath(int device) {
  return !PortablePathIsForced() && PropertiesOf(device).major == 9;
}

unsigned long long IdOf(Stream stream) {
  unsigned long long id;
  Check(cudaStreamGetId(Handle(stream), &id), "query the stream");
  return id;
}

}  // namespace ropewalk::cuda
