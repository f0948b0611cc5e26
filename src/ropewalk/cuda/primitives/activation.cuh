// Activation functions, in float32.
#pragma once

#include "ropewalk/core/layer_params.h"
#include "ropewalk/cuda/ptx/math.cuh"

namespace ropewalk::cuda {

// x * sigmoid(z). A huge denominator gives 0, which is the right limit.
__device__ __forceinline__ float TimesSigmoid(float x, float z) {
  return __fmul_rn(x, ptx::Reciprocal(1.0f + ptx::Exp2(z * -1.442695041f)));
}

template <int kCount>
__device__ __forceinline__ void Activate(Activation activation, float (&values)[kCount]) {
  const auto each = [&](auto function) {
#pragma unroll
    for (float& x : values) x = function(x);
  };
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return each([](float x) { return x < 0.0f ? 0.0f : x; });
    case Activation::kSilu:
      return each([](float x) { return TimesSigmoid(x, x); });
    case Activation::kGelu:
      return each([](float x) { return __fmul_rn(0.5f * x, erfcf(x * -0.70710678f)); });
    case Activation::kGeluTanh:
      return each([](float x) {
        return TimesSigmoid(x, __fmul_rn(x, fmaf(__fmul_rn(x, x), 0.07135481627f, 1.595769122f)));
      });
  }
}

}  // namespace ropewalk::cuda
