// Element types on the device, and conversions between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "ropewalk/core/dtype.h"
#include "ropewalk/cuda/primitives/fp8_format.h"
#include "ropewalk/cuda/primitives/warp.cuh"

namespace ropewalk::cuda {

template <DType kType>
using Element = std::conditional_t<kType == DType::kFloat32, float,
                                   std::conditional_t<kType == DType::kFloat16, half, nv_bfloat16>>;

// Calls `visit` with a value of the type that `dtype` names.
template <class Visit>
void VisitElement(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat16) return visit(half{});
  visit(nv_bfloat16{});
}

__device__ __forceinline__ float LoadAsFloat(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                  : __uint_as_float(bits << 16);
}

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T items[kCount];
  __device__ __forceinline__ T& operator[](int i) { return items[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return items[i]; }
};

// An initialiser would do this in a loop, which moves a member array out of registers.
template <int kCount>
__device__ __forceinline__ void Zero(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = 0.0f;
}

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

template <class T>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// Widens two FP8 bytes of a word, exactly. What is not finite becomes NaN, as infinity times 0.
template <class T, int kLow, int kHigh>
__device__ __forceinline__ uint32_t WidenBytes(uint32_t word, const Fp8Format& format) {
  const auto pair = [](uint32_t bits) { return reinterpret_cast<const Pair<T>&>(bits); };
  uint32_t extended;  // each byte with its sign, to 16 bits
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(extended)
      : "r"(word), "n"(0x8080 | 0x11 * kLow | 0x1100 * kHigh));
  const Pair<T> value = __hmul2(pair(extended * format.shift & format.mask), pair(format.rebias));
  const Pair<T> checked = __hfma2(__hmul2(value, pair(format.overflow)), pair(0), value);
  return reinterpret_cast<const uint32_t&>(checked);
}

// Calls `use` with a function that widens two bytes. From sm_89 on the GPU converts e4m3
// itself, in fewer instructions than WidenBytes.
template <class T, class Use>
__device__ __forceinline__ void WithWidener(const Fp8Format& format, Use use) {
#if __CUDA_ARCH__ >= 890
  if (Likely(!format.is_e5m2)) {
    return use([](uint16_t bytes) {
      const half2 pair = __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
      if constexpr (std::is_same_v<T, half>) return reinterpret_cast<const uint32_t&>(pair);
      return Pack<T>(__low2float(pair), __high2float(pair));
    });
  }
#endif
  use([&](uint16_t bytes) { return WidenBytes<T, 0, 1>(bytes, format); });
}

__device__ __forceinline__ uint32_t LowHalves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ uint32_t HighHalves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

}  // namespace ropewalk::cuda
