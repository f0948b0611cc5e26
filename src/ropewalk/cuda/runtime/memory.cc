#include "ropewalk/cuda/runtime/memory.h"

#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "ropewalk/cuda/runtime/capture.h"

namespace ropewalk::cuda {
namespace {

std::atomic<size_t> held_bytes = 0;

void* Upload(const void* source, size_t bytes) {
  return Allocate(bytes, [=](void* target, cudaStream_t stream) {
    return cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream);
  });
}

}  // namespace

void* Allocate(size_t bytes, const std::function<cudaError_t(void*, cudaStream_t)>& fill) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  Check(cudaMalloc(&memory, bytes), "allocate ropewalk's scratch memory");
  held_bytes += bytes;
  cudaStream_t stream;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  cudaError_t status = fill(memory, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  Check(status, "prepare ropewalk's scratch memory");
  return memory;
}

void Free(void* memory, size_t bytes, Stream stream) {
  const RelaxedCapture relaxed;
  int has_pools = 0;  // a virtual GPU may not
  cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, stream.device);
  Check(has_pools ? cudaFreeAsync(memory, Handle(stream)) : cudaFree(memory),
        "free outgrown scratch memory");
  held_bytes -= bytes;
}

const double* DeviceTurns(const double* turns, int count, int device) {
  static std::mutex mutex;
  static std::map<int, std::map<std::string, const double*, std::less<>>> devices;
  const std::string_view bytes(reinterpret_cast<const char*>(turns), count * sizeof(double));
  const std::lock_guard lock(mutex);
  auto& tables = devices[device];
  if (auto known = tables.find(bytes); known != tables.end()) return known->second;
  const void* copy = Upload(turns, bytes.size());
  return tables[std::string(bytes)] = static_cast<const double*>(copy);
}

const int32_t* Iota(int32_t count, Stream stream) {
  static std::mutex mutex;
  static std::map<int, std::pair<const int32_t*, size_t>> devices;
  const std::lock_guard lock(mutex);
  auto& [numbers, size] = devices[stream.device];
  if (size >= static_cast<size_t>(count)) return numbers;
  // Doubling bounds the outgrown tables, which stay because a graph may refer to them.
  std::vector<int32_t> host(std::bit_ceil<uint32_t>(Max(count, 1 << 14)));
  std::iota(host.begin(), host.end(), 0u);
  const DeviceScope scope(stream.device);
  numbers = static_cast<const int32_t*>(Upload(host.data(), host.size() * sizeof(int32_t)));
  size = host.size();
  return numbers;
}

size_t ScratchBytes() { return held_bytes; }

}  // namespace ropewalk::cuda
