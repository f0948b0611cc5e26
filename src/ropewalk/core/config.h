// What lets one header serve the host compiler and nvcc.
#pragma once

#ifdef __CUDACC__
#define ROPEWALK_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so the linker never hands a copy built for a wide ISA to a baseline caller.
#define ROPEWALK_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define ROPEWALK_NO_UNROLL _Pragma("unroll 1")
#else
#define ROPEWALK_NO_UNROLL
#endif

namespace ropewalk {

// The standard library's versions are not callable from device code.
template <class T>
ROPEWALK_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ROPEWALK_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ROPEWALK_INLINE constexpr T Clamp(T value, T low, T high) {
  return Min(Max(value, low), high);
}

template <class T>
ROPEWALK_INLINE constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace ropewalk
