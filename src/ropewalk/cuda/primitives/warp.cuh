// A thread's place in its block, and hints for the compiler. It needs no header of CUDA's.
#pragma once

namespace ropewalk::cuda {

inline constexpr unsigned kAllLanes = ~0u;

__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }

// Stops the compiler from hoisting what is derived from a value out of the loops around this call,
// where it would hold registers that other code needs.
__device__ __forceinline__ int Fresh(int value) {
  asm volatile("" : "+r"(value));
  return __shfl_sync(kAllLanes, value, Lane());
}

// Puts the body of an `if` before its `else`, which __builtin_expect does not do for ptxas. Order
// matters: an H100 fetches the first 64 KiB of a kernel at its launch, and runs the rest 2 to 6
// times slower the first time.
__device__ __forceinline__ bool Likely(bool condition) {
  int opaque = condition;
  asm("" : "+r"(opaque));
  return opaque;
}

// The shuffle tells the compiler that all lanes agree.
__device__ __forceinline__ int Warp() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

}  // namespace ropewalk::cuda
