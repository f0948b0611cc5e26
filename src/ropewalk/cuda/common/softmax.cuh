// The softmax of one query row, taken a tile of keys at a time.
#pragma once

#include <cmath>

#include "ropewalk/cuda/common/attention_job.h"
#include "ropewalk/cuda/ptx/math.cuh"

namespace ropewalk::cuda {

// The score of a key that a row does not see.
inline constexpr float kHidden = -INFINITY;

// Turns dot products into scores. The hardware's tanh has too few bits for caps near 50.
template <int kCount>
__device__ __forceinline__ void ShapeScores(const ScoreRule& rule, float (&dots)[kCount]) {
  if (__builtin_expect(!rule.shaped, true)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) dots[i] = __fmul_rn(dots[i], rule.factor);
  if (rule.cap == 0.0f) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    dots[i] = __fmaf_rn(-2.0f * rule.cap, ptx::Reciprocal(ptx::Exp2(dots[i]) + 1.0f), rule.cap);
  }
}

// The weight of `score` when `reference` weighs 1. Hidden scores weigh 0 against any reference.
__device__ __forceinline__ float Weight(float score, float reference, float unit) {
  return ptx::Exp2(__fmul_rn(score - (reference == kHidden ? 0.0f : reference), unit));
}

// Roundings are spelled out, so that the compiler cannot fuse two copies of this differently.
struct Softmax {
  float reference = kHidden;  // a score that weighs 1
  float sum = 0.0f;

  // Lets the reference follow the scores, and returns what earlier weights must be multiplied by.
  // Until a weight would pass 2^kSlack the reference stays, and the factor is exactly 1.
  template <int kSlack = 0>
  __device__ __forceinline__ float Raise(float top_score, float unit) {
    const bool raise = __fmul_rn(top_score - reference, unit) > kSlack;
    const float factor = raise ? ptx::Exp2(__fmul_rn(reference - top_score, unit)) : 1.0f;
    reference = raise ? top_score : reference;
    sum = __fmul_rn(sum, factor);
    return factor;
  }

  struct Blend {
    float own, other;
    __device__ __forceinline__ float operator()(float a, float b) const {
      return __fmaf_rn(a, own, __fmul_rn(b, other));
    }
  };

  // Takes in the softmax of other keys, and returns how to join the two weighted sums of values.
  __device__ __forceinline__ Blend Absorb(const Softmax& other, float unit) {
    const float top = fmaxf(reference, other.reference);
    const Blend blend{Weight(reference, top, unit), Weight(other.reference, top, unit)};
    reference = top;
    sum = blend(sum, other.sum);
    return blend;
  }

  __device__ __forceinline__ float Lse(float unit) const {
    return sum == 0.0f ? kHidden : __fmaf_rn(reference, unit, ptx::Log2(sum));
  }
};

struct RowResult {
  float factor;  // for the weighted sum of values
  float lse;
};

template <class HeadOf>
__device__ __forceinline__ RowResult FinishRow(const AttentionJob& job, Softmax row,
                                               HeadOf head_of) {
  float factor = job.params.v_scale;
  float unit = job.scores.unit;
  if (__builtin_expect(job.params.sinks != nullptr, false)) {
    row.reference = __fmul_rn(row.reference, unit);
    unit = 1.0f;
    factor *= row.Absorb({__fmul_rn(job.params.sinks[head_of()], kLog2E), 1.0f}, unit).own;
  }
  return {row.sum == 0.0f ? 0.0f : factor * ptx::Reciprocal(row.sum), row.Lse(unit)};
}

}  // namespace ropewalk::cuda
