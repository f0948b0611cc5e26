// The rotation of a head's feature pairs.
#pragma once

#include "ropewalk/core/rotation.h"
#include "ropewalk/cuda/primitives/elements.cuh"

namespace ropewalk::cuda {

// A frequency as a 64-bit fraction of a circle. Multiplying by a position then drops whole
// circles exactly, which a float angle cannot do.
__device__ __forceinline__ uint64_t PhaseStep(double turns) {
  return __double2ull_rz((turns - floor(turns)) * 0x1p64);
}

struct Turn {
  float cos, sin;

  __device__ __forceinline__ static Turn At(uint64_t step, int64_t position, float magnitude) {
    const auto phase = static_cast<int32_t>(step * static_cast<uint64_t>(position) >> 32);
    const float angle = static_cast<float>(phase) * (6.283185307179586f * 0x1p-32f);
    return {__cosf(angle) * magnitude, __sinf(angle) * magnitude};
  }

  __device__ __forceinline__ void Advance(const Turn& by) { by.Apply(cos, sin); }

  template <class T>
  __device__ __forceinline__ void Apply(T& x, T& y) const {
    const auto a = static_cast<float>(x), b = static_cast<float>(y);
    x = static_cast<T>(__fmaf_rn(a, cos, -__fmul_rn(b, sin)));
    y = static_cast<T>(__fmaf_rn(b, cos, __fmul_rn(a, sin)));
  }
};

// Pairs `block * kWidth` onward fill two vectors of kWidth features, which start here.
struct BlockFeatures {
  int first, second;
};

template <int kWidth>
__device__ __forceinline__ BlockFeatures FeaturesOfBlock(const Rotation& rotation, int block) {
  if (rotation.interleaved || 2 * kWidth * block >= rotation.dim) {
    return {2 * kWidth * block, 2 * kWidth * block + kWidth};
  }
  return {kWidth * block, kWidth * block + rotation.dim / 2};
}

template <class T, int kWidth>
__device__ __forceinline__ void RotateBlock(Vector<T, kWidth>& first, Vector<T, kWidth>& second,
                                            const Turn (&turns)[kWidth], bool interleaved) {
  if (kWidth > 1 && interleaved) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      turns[i].Apply(first[2 * i], first[2 * i + 1]);
      turns[kWidth / 2 + i].Apply(second[2 * i], second[2 * i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) turns[i].Apply(first[i], second[i]);
  }
}

}  // namespace ropewalk::cuda
