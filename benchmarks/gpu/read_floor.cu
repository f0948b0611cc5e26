// Reads a buffer once and does nothing else: the floor of a decode over as many bytes.
#include <cstdint>

namespace {

constexpr int kThreads = 512;

__global__ void ReadOnce(const uint4* __restrict__ chunks, int64_t count, uint32_t* sink) {
  const int64_t threads = static_cast<int64_t>(gridDim.x) * kThreads;
  uint32_t parity = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += threads) {
    const uint4 chunk = __ldcs(chunks + i);
    parity ^= (chunk.x ^ chunk.y) ^ (chunk.z ^ chunk.w);
  }
  // A store that depends on every load, and almost never happens, keeps the loads alive.
  if (parity == 0x9e3779b9u) *sink = parity;
}

}  // namespace

extern "C" int read_floor(const void* data, int64_t bytes, void* sink, int blocks, void* stream) {
  ReadOnce<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<const uint4*>(data), bytes / sizeof(uint4), static_cast<uint32_t*>(sink));
  return cudaGetLastError();
}
