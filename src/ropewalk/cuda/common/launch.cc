#include "ropewalk/cuda/common/launch.h"

#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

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

const Card& CardOf(int device) {
  thread_local std::map<int, Card> cards;
  if (auto known = cards.find(device); known != cards.end()) return known->second;
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, which, device), "read the device's properties");
    return value;
  };
  const Card card{attribute(cudaDevAttrComputeCapabilityMajor),
                  attribute(cudaDevAttrMultiProcessorCount),
                  PortablePathIsForced() ? kLeastSharedBytes
                                         : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                  attribute(cudaDevAttrL2CacheSize)};
  if (card.major < 8) {
    throw std::runtime_error("CUDA device " + std::to_string(device) + " has compute capability " +
                             std::to_string(card.major) + ".x; ropewalk needs 8.0 or later");
  }
  return cards[device] = card;
}

bool UsesHopperPath(int device) { return !PortablePathIsForced() && CardOf(device).major == 9; }

Kernel::Kernel(const void* entry, Stream stream, int threads, int shared_bytes)
    : entry_(entry), stream_(stream), threads_(threads), shared_bytes_(shared_bytes) {
  thread_local std::map<std::pair<const void*, int>, std::pair<int, bool>> ready;
  auto known = ready.find({entry, stream.device});
  if (known == ready.end()) {
    const Card& card = CardOf(stream.device);
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, entry), "load a kernel");
    Check(cudaFuncSetAttribute(
              entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
              card.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes)),
          "reserve shared memory");
    int blocks = 0;
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, entry, threads, shared_bytes),
          "size a launch");
    // Code built for an older card has no wait in it, whichever card runs it.
    known = ready.insert({{entry, stream.device}, {blocks, attributes.ptxVersion >= 90}}).first;
  }
  std::tie(blocks_per_multiprocessor_, built_for_hopper_) = known->second;
}

void Kernel::Launch(int blocks, const void* arguments, bool overlap, int cluster_size) const {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (overlap && built_for_hopper_) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config{
      dim3(blocks),    dim3(threads_), static_cast<size_t>(shared_bytes_),
      Handle(stream_), attributes,     count};
  void* list[] = {const_cast<void*>(arguments)};
  Check(cudaLaunchKernelExC(&config, entry_, list), "launch a kernel");
}

}  // namespace ropewalk::cuda
