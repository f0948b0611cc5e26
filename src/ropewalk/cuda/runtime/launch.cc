#include "ropewalk/cuda/runtime/launch.h"

#include <map>
#include <tuple>
#include <utility>

namespace ropewalk::cuda {

Kernel::Kernel(const void* function, Stream stream, int threads, int shared_bytes)
    : function_(function), stream_(stream), threads_(threads), shared_bytes_(shared_bytes) {
  thread_local std::map<std::pair<const void*, int>, std::pair<int, bool>> ready;
  auto known = ready.find({function, stream.device});
  if (known == ready.end()) {
    const DeviceProperties& gpu = PropertiesOf(stream.device);
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, function), "load a kernel");
    Check(cudaFuncSetAttribute(
              function, cudaFuncAttributeMaxDynamicSharedMemorySize,
              gpu.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes)),
          "reserve shared memory");
    int blocks = 0;
    Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, threads, shared_bytes),
          "size a launch");
    // Code built for an older GPU has no wait in it, whichever GPU runs it.
    known = ready.insert({{function, stream.device}, {blocks, attributes.ptxVersion >= 90}}).first;
  }
  std::tie(blocks_per_multiprocessor_, built_for_hopper_) = known->second;
}

void Kernel::Launch(int blocks, const void* arguments, bool pdl, int cluster_size) const {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (pdl && built_for_hopper_) {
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
  Check(cudaLaunchKernelExC(&config, function_, list), "launch a kernel");
}

}  // namespace ropewalk::cuda
