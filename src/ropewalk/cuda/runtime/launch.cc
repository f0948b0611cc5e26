#include "ropewalk/cuda/runtime/launch.h"

#include <chrono>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "ropewalk/cuda/runtime/capture.h"
#include "ropewalk/cuda/runtime/graph.h"

namespace ropewalk::cuda {
namespace {

// CUDA lets a stream be destroyed, or a thread end, with work pending. If that work uses PDL, and a
// new stream's does too, the GPU can hang with every block in its PDL wait (seen with driver 580).
// So beside the default stream and graphs, one stream of a device has PDL at a time, and another
// takes over only when it has long been quiet.
bool AllowsPdl(Stream stream) {
  if (IsDefault(stream) || Capture::Of(stream).graph) return true;
  using Clock = std::chrono::steady_clock;
  constexpr auto kQuiet = std::chrono::seconds(5);
  static std::mutex mutex;
  static std::map<int, std::pair<unsigned long long, Clock::time_point>> devices;
  const unsigned long long id = IdOf(stream);
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(mutex);
  auto& [holder, last_launch] = devices.try_emplace(stream.device, id, now).first->second;
  if (holder != id && now - last_launch < kQuiet) return false;
  holder = id;
  last_launch = now;
  return true;
}

}  // namespace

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
  if (pdl && built_for_hopper_ && AllowsPdl(stream_)) {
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
  RecordLaunch({const_cast<void*>(function_), config.gridDim, config.blockDim,
                static_cast<unsigned>(shared_bytes_), list},
               pdl && built_for_hopper_, cluster_size);
}

}  // namespace ropewalk::cuda
