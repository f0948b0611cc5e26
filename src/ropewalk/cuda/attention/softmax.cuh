// Online softmax (Milakov and Gimelshein), as FlashAttention uses it. A row keeps a running maximum
// and sum, and rescales its output when the maximum rises; in prefill, only once a weight would
// pass 2^8. Two such states merge, which is all that a split-KV combine needs.
#pragma once

#include <cmath>

#include "ropewalk/cuda/attention/job.h"
#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/math.cuh"

namespace ropewalk::cuda {

// The score of a key that a row does not see.
inline constexpr float kMasked = -INFINITY;

// The hardware's tanh is right to 16 bits, which is too few where T, the type of q, is float.
template <class T>
__device__ __forceinline__ float Capped(float dot, float factor) {
  const float x = __fmul_rn(dot, factor);
  return std::is_same_v<T, float> ? tanhf(x) : ptx::Tanh(x);
}

// Turns dot products into scores, where the rule is `shaped`.
template <class T, bool kMayBias = true, int kCount>
__device__ __forceinline__ void ShapeScores(const AttentionJob& job, int kv_head,
                                            float (&dots)[kCount]) {
  const ScoreRule& rule = job.scores;
  const float factor = __fmul_rn(rule.factor, job.params.k_scales[kv_head]);
  if (rule.cap == 0.0f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) dots[i] = __fmul_rn(dots[i], factor);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) dots[i] = Capped<T>(dots[i], factor);
  if (kMayBias && rule.cap != 1.0f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) dots[i] = __fmul_rn(rule.cap, dots[i]);
  }
}

// Adds ALiBi and the bias to shaped scores of one row. `for_each(visit)` calls `visit(score, step)`
// for each, whose key is `first_key + step` and lies in slot 0 or later. A boolean bias masks by
// selection, as the mask does. T is the type of q.
template <class T, class ForEach>
__device__ __forceinline__ void AddBias(const Bias& bias, const Sequence& sequence, int row,
                                        int head, int first_key, ForEach for_each) {
  const int64_t offset = bias.Offset(sequence.index, head, row);
  const bool broadcast = bias.data && bias.num_slots == 1;
  if (bias.slopes || broadcast) {
    const float slope = bias.slopes ? bias.Slope(sequence.index, head) : 0.0f;
    const auto distance = static_cast<float>(OwnKey(sequence, row) - first_key);
    const float shift = !broadcast      ? 0.0f
                        : !bias.is_bool ? LoadAsFloat(bias.data, bias.dtype, offset)
                        : static_cast<const uint8_t*>(bias.data)[offset] ? 0.0f
                                                                         : kMasked;
    for_each([&](float& score, int step) {
      score = __fadd_rn(score, __fmaf_rn(-slope, fabsf(distance - step), shift));
    });
  }
  if (!bias.data || broadcast) return;
  const int first_slot = first_key + sequence.keys.gap, slots_left = bias.num_slots - first_slot;
  const auto add = [&]<class Item>(const Item* items, auto join) {
    items += offset + first_slot;
    for_each([&](float& score, int step) {
      score = join(score, step < slots_left ? items[step] : Item{});
    });
  };
  if (bias.is_bool) {
    add(static_cast<const uint8_t*>(bias.data),
        [](float score, uint8_t seen) { return seen ? score : kMasked; });
  } else if (bias.dtype == DType::kFloat32) {
    add(static_cast<const float*>(bias.data),
        [](float score, float item) { return __fadd_rn(score, item); });
  } else {
    add(static_cast<const T*>(bias.data),
        [](float score, T item) { return __fadd_rn(score, static_cast<float>(item)); });
  }
}

// The weight of `score` when `row_max` weighs 1. Masked scores weigh 0 against any maximum.
__device__ __forceinline__ float Weight(float score, float row_max, float scale_log2) {
  return ptx::Exp2(__fmul_rn(score - (row_max == kMasked ? 0.0f : row_max), scale_log2));
}

// Roundings are spelled out, so that the compiler cannot fuse two copies of this differently.
struct Softmax {
  float row_max = kMasked;  // weighs 1; may lag behind the true maximum
  float sum = 0.0f;

  // Returns what earlier weights must be multiplied by. Conditional rescaling, as in
  // FlashAttention-4: until a weight would pass 2^kSlack the maximum stays, and the factor is
  // exactly 1.
  template <int kSlack = 0>
  __device__ __forceinline__ float UpdateMax(float tile_max, float scale_log2) {
    const bool raise = __fmul_rn(tile_max - row_max, scale_log2) > kSlack;
    const float factor = raise ? ptx::Exp2(__fmul_rn(row_max - tile_max, scale_log2)) : 1.0f;
    row_max = raise ? tile_max : row_max;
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
  __device__ __forceinline__ Blend Merge(const Softmax& other, float scale_log2) {
    const float maximum = fmaxf(row_max, other.row_max);
    const Blend blend{Weight(row_max, maximum, scale_log2),
                      Weight(other.row_max, maximum, scale_log2)};
    row_max = maximum;
    sum = blend(sum, other.sum);
    return blend;
  }

  __device__ __forceinline__ float Lse(float scale_log2) const {
    return sum == 0.0f ? kMasked : __fmaf_rn(row_max, scale_log2, ptx::Log2(sum));
  }
};

// The online softmax of a lane's two rows in the MMA accumulator layout. Each lane sums its own
// columns; the lanes of a row are added at the end. A row's maximum rises only when a weight would
// pass 2^kSlack, so most tiles need no search for their largest score.
struct RowSoftmax {
  static constexpr int kSlack = 8;
  // One fused step makes an exponent, unless the scaled maximum is too large to be rounded
  // harmlessly.
  static constexpr float kLargestScaledMax = 256.0f;

  Softmax rows[2];

  // Turns scores into weights, and returns what the earlier output must be multiplied by.
  template <int kCount>
  __device__ __forceinline__ float2 Take(float (&scores)[kCount], float scale_log2) {
    float factors[2], scaled_maxima[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float maxima[4];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float score = scores[i / 2 * 4 + 2 * row + i % 2];
        maxima[i % 4] = i < 4 ? score : fmaxf(maxima[i % 4], score);
      }
      float maximum = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
      factors[row] = rows[row].UpdateMax<kSlack>(maximum, scale_log2);
      scaled_maxima[row] =
          rows[row].row_max == kMasked ? 0.0f : __fmul_rn(rows[row].row_max, scale_log2);
    }
    if (__builtin_expect(__any_sync(kAllLanes, fmaxf(fabsf(scaled_maxima[0]),
                                                     fabsf(scaled_maxima[1])) > kLargestScaledMax),
                         false)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool large = fabsf(scaled_maxima[row]) > kLargestScaledMax;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i)
          scores[i / 2 * 4 + 2 * row + i % 2] -= large ? rows[row].row_max : 0.0f;
        scaled_maxima[row] = large ? 0.0f : scaled_maxima[row];
      }
    }
    TileSums tile_sums{{scaled_maxima[0], scaled_maxima[1]}, scale_log2};
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = tile_sums.Weigh(scores[i], i);
    Add(tile_sums);
    return {factors[0], factors[1]};
  }

  struct TileSums {
    float scaled_maxima[2];
    float scale_log2;
    float sums[2];

    __device__ __forceinline__ float Weigh(float score, int i) {
      const int row = i / 2 % 2;
      const float weight = ptx::Exp2(__fmaf_rn(score, scale_log2, -scaled_maxima[row]));
      sums[row] = i == 2 * row ? weight : sums[row] + weight;
      return weight;
    }
  };

  // For weighing a tile against the present maxima. If Accept agrees, the weights have the bits
  // that Take would give.
  __device__ __forceinline__ TileSums Attempt(float scale_log2) const {
    return {{__fmul_rn(rows[0].row_max, scale_log2), __fmul_rn(rows[1].row_max, scale_log2)},
            scale_log2};
  }

  __device__ __forceinline__ bool Accept(const TileSums& tile_sums) {
    const bool too_heavy = fmaxf(tile_sums.sums[0], tile_sums.sums[1]) > 1 << (kSlack - 1);
    if (__any_sync(kAllLanes,
                   too_heavy || fmaxf(fabsf(tile_sums.scaled_maxima[0]),
                                      fabsf(tile_sums.scaled_maxima[1])) > kLargestScaledMax))
      return false;
    Add(tile_sums);
    return true;
  }

  // After a split's last tile.
  __device__ __forceinline__ void SumLanes() {
#pragma unroll
    for (Softmax& row : rows) {
      row.sum += __shfl_xor_sync(kAllLanes, row.sum, 1);
      row.sum += __shfl_xor_sync(kAllLanes, row.sum, 2);
    }
  }

 private:
  __device__ __forceinline__ void Add(const TileSums& tile_sums) {
    rows[0].sum += tile_sums.sums[0];
    rows[1].sum += tile_sums.sums[1];
  }
};

template <int kCount>
__device__ __forceinline__ void Rescale(float (&out)[kCount], float2 factors) {
  if (__all_sync(kAllLanes, factors.x == 1.0f && factors.y == 1.0f)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) out[i] *= i / 2 % 2 ? factors.y : factors.x;
}

// The weights of each 16 keys, as the left operand of a product.
template <class T, int kSteps>
__device__ __forceinline__ void PackWeights(uint32_t (&packed)[kSteps][4],
                                            const float (&weights)[8 * kSteps]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i)
    packed[i / 4][i % 4] = Pack<T>(weights[2 * i], weights[2 * i + 1]);
}

struct RowResult {
  float factor;  // for the weighted sum of values
  float lse;
};

template <class HeadOf>
__device__ __forceinline__ RowResult FinishRow(const AttentionJob& job, Softmax row,
                                               HeadOf head_of) {
  float factor = job.params.v_scale;
  float scale_log2 = job.scores.scale_log2;
  if (__builtin_expect(!!job.params.v_scales | !!job.params.sinks, false)) {
    const int head = head_of();
    factor *= job.params.v_scales[job.group.Quotient(head)];
    if (job.params.sinks) {
      row.row_max = __fmul_rn(row.row_max, scale_log2);
      scale_log2 = 1.0f;
      factor *= row.Merge({__fmul_rn(job.params.sinks[head], kLog2E), 1.0f}, scale_log2).own;
    }
  }
  return {row.sum == 0.0f ? 0.0f : factor * ptx::Reciprocal(row.sum), row.Lse(scale_log2)};
}

}  // namespace ropewalk::cuda
