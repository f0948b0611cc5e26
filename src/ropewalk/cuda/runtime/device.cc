#include "ropewalk/cuda/runtime/device.h"

#include <cuda.h>

#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>

namespace ropewalk::cuda {
namespace {

// The first choice is the default.
std::string Setting(const std::string& name, std::initializer_list<std::string> choices) {
  const char* value = std::getenv(name.c_str());
  if (!value || !*value) return *choices.begin();
  std::string expected;
  for (const std::string& choice : choices) {
    if (choice == value) return choice;
    expected += (expected.empty() ? "" : " or ") + choice;
  }
  throw std::invalid_argument(name + " is \"" + value + "\"; expected " + expected);
}

bool PortablePathIsForced() {
  static const bool portable = Setting("ROPEWALK_CUDA_PATH", {"sm90", "sm80"}) == "sm80";
  return portable;
}

// The sizes that real GPUs have.
int ForcedSharedBytes() {
  return 1024 * std::stoi(Setting("ROPEWALK_CUDA_SHARED_KIB", {"99", "163", "227"}));
}

// Retained for good, since it holds our scratch memory.
CUcontext PrimaryContext(int device) {
  static const auto retain =
      DriverFunction<CUresult(CUcontext*, CUdevice)>("cuDevicePrimaryCtxRetain");
  thread_local std::map<int, CUcontext> contexts;
  CUcontext& context = contexts[device];
  if (!context)
    Check(static_cast<cudaError_t>(retain(&context, device)), "select the tensors' device");
  return context;
}

}  // namespace

void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

DeviceScope::DeviceScope(int device) {
  static const auto get_device = DriverFunction<CUresult(CUdevice*)>("cuCtxGetDevice");
  static const auto push = DriverFunction<CUresult(CUcontext)>("cuCtxPushCurrent");
  if (CUdevice current; get_device(&current) == CUDA_SUCCESS && current == device) return;
  Check(static_cast<cudaError_t>(push(PrimaryContext(device))), "select the tensors' device");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  static const auto pop = DriverFunction<CUresult(CUcontext*)>("cuCtxPopCurrent");
  if (CUcontext popped; pushed_) pop(&popped);
}

const DeviceProperties& PropertiesOf(int device) {
  thread_local std::map<int, DeviceProperties> known_gpus;
  if (auto known = known_gpus.find(device); known != known_gpus.end()) return known->second;
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, which, device), "read the device's properties");
    return value;
  };
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    throw std::runtime_error("CUDA device " + std::to_string(device) + " has compute capability " +
                             std::to_string(major) + ".x; ropewalk needs 8.0 or later");
  }
  const bool forced = PortablePathIsForced();
  return known_gpus[device] = {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                               .shared_bytes_per_block =
                                   forced ? Min(shared_bytes, ForcedSharedBytes()) : shared_bytes,
                               .l2_bytes = attribute(cudaDevAttrL2CacheSize),
                               .has_tma = !forced && major >= 9,
                               .has_clusters = !forced && attribute(cudaDevAttrClusterLaunch),
                               .has_wgmma = !forced && major == 9};
}

bool IsBatchInvariant() {
  static const bool invariant = Setting("ROPEWALK_BATCH_INVARIANT", {"1", "0"}) == "1";
  return invariant;
}

bool UsesGraphs() { return Setting("ROPEWALK_CUDA_GRAPHS", {"1", "0"}) == "1"; }

unsigned long long IdOf(Stream stream) {
  unsigned long long id = ~0ull;
  if (IsDefault(stream)) return id;
  Check(cudaStreamGetId(Handle(stream), &id), "query the stream");
  return id;
}

}  // namespace ropewalk::cuda
