// Activation functions, in float32.
#pragma once

#include "ropewalk/core/layer_params.h"
#include "ropewalk/cuda/ptx/math.cuh"

namespace ropewalk::cuda {

// x * sigmoid(z). A huge denominator gives 0, which is the right limit.
__device__ __forceinline__ float TimesSigmoid(float x, float z) {
  return __fmul_rn(x, ptx::Reciprocal(1.0f + ptx::Exp2(z * -1.442695041f)));
}

// The normal distribution's cumulative function, in a third of the code of `erfcf`. The polynomial
// is a least-squares fit to what remains of the tail's logarithm. Up to |x| = 3, the relative error
// is about 1e-6.
__device__ __forceinline__ float Phi(float x) {
  constexpr float kTerms[] = {0.0873060152f, -0.682415009f, 1.92079878f, -2.40079975f, 1.15706766f,
                              -0.307132244f, 0.631840169f,  1.43322921f, -2.83989501f};
  const float t = ptx::Reciprocal(fmaf(0.35f, fabsf(x), 1.0f));
  float rest = kTerms[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) rest = fmaf(rest, t, kTerms[i]);
  const float tail = __fmul_rn(t, ptx::Exp2(fmaf(__fmul_rn(x, -0.7213475204f), x, rest)));
  return x < 0.0f ? tail : 1.0f - tail;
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
      return each([](float x) { return __fmul_rn(x, Phi(x)); });
    case Activation::kGeluTanh:
      return each([](float x) {
        return TimesSigmoid(x, __fmul_rn(x, fmaf(__fmul_rn(x, x), 0.07135481627f, 1.595769122f)));
      });
  }
}

}  // namespace ropewalk::cuda
