// The RoPE kernel with everything that the plain one leaves out for speed: the heads' norm, several
// axes, a query scale, a magnitude that only the device knows, e5m2 and scales for each head.
//
// A head belongs to a power of two of neighbouring lanes, which add up its squares by shuffles.
// With single elements a lane may take several blocks, of which only the first stays in registers.
#pragma once

#include "ropewalk/cuda/rope/blocks.cuh"

namespace ropewalk::cuda::rope {

template <class T, int kWidth>
__device__ __forceinline__ void FindBlockTurns(const Job& job, int token, const TokenPlace& place,
                                               int block, Turn (&turns)[kWidth]) {
  const RopeParams& p = job.params;
  const float magnitude = job.magnitude ? *job.magnitude : p.rotation.magnitude;
  if (p.sections.axes == 1)
    return FindTurns<T>(p, place.position, block * kWidth, magnitude, turns);
  const int64_t second = p.later_axes[0][token];
  const int64_t third = p.sections.axes > 2 ? p.later_axes[1][token] : 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const int pair = block * kWidth + i, axis = p.sections.AxisOf(pair);
    Turn turn[1];
    FindTurns<T>(p, axis == 0 ? place.position : axis == 1 ? second : third, pair, magnitude, turn);
    turns[i] = turn[0];
  }
}

template <class T, int kWidth>
__device__ __forceinline__ float SumOfSquares(const Block<T, kWidth>& x, bool has_second) {
  float first = 0.0f, second = 0.0f;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    first = fmaf(static_cast<float>(x.first[i]), static_cast<float>(x.first[i]), first);
    second = fmaf(static_cast<float>(x.second[i]), static_cast<float>(x.second[i]), second);
  }
  return has_second ? first + second : first;
}

// The other groups of the warp may be at other heads, or have left.
__device__ __forceinline__ float SumOverGroup(float value, int lanes) {
  const unsigned group = kAllLanes >> (32 - lanes) << (Lane() & -lanes);
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(group, value, step);
  return value;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) GeneralKernel(const __grid_constant__ Job job) {
  using Values = Block<T, kWidth>;
  const RopeParams& p = job.params;
  const Work work = WorkOf(job);
  const int token = work.token, lanes = job.threads_per_head.value, dim = p.head_dim;
  // A lane beyond the head's blocks only takes part in the shuffles.
  const bool idle = work.block >= job.blocks_per_head;
  const BlockFeatures own = FeaturesOfBlock<kWidth>(p.rotation, idle ? 0 : work.block);

  const auto weight_of = [&](int head) {
    return static_cast<const T*>(head < job.q_end   ? p.norm.q_weight
                                 : head < job.k_end ? p.norm.k_weight
                                                    : nullptr);
  };
  const auto load_weights = [&](int head, BlockFeatures at) {
    return weight_of(head) ? LoadBlock<kWidth>(weight_of(head), at, dim) : Values{};
  };

  if (p.cache.k) ptx::PdlTrigger();
  if (token >= job.end_token) return;
  Values next, own_weights;
  const auto begin = [&] {
    ptx::PdlWaitAndTrigger();
    next = LoadBlock<kWidth>(SourceOf<T>(job, token, work.first_head), own, dim);
    own_weights = load_weights(work.first_head, own);
  };
  if (!p.constant_indices) begin();
  const TokenPlace place = PlaceOf(p, token);
  const auto is_turning = [&](int head, int block) {
    return place.rotated && head < job.k_end && 2 * kWidth * block < p.rotation.dim;
  };
  Turn own_turns[kWidth];
  if (is_turning(work.first_head, work.block))
    FindBlockTurns<T>(job, token, place, work.block, own_turns);
  const float query_scale = p.query_scale.At(place.position);
  if (p.constant_indices) begin();

#pragma unroll 1
  for (int head = work.first_head; head < work.end_head; ++head) {
    const Values own_values = next;
    const T* source = SourceOf<T>(job, token, head);
    if (head + 1 < work.end_head)
      next = LoadBlock<kWidth>(SourceOf<T>(job, token, head + 1), own, dim);
    const bool normed = head < job.k_end ? p.norm.enabled : p.norm.with_values;
    float scale = head < job.q_end ? query_scale : 1.0f;
    if (normed) {
      float sum = idle ? 0.0f : SumOfSquares(own_values, own.second < dim);
#pragma unroll 1
      for (int block = work.block + lanes; kWidth == 1 && block < job.blocks_per_head;
           block += lanes) {
        const BlockFeatures at = FeaturesOfBlock<kWidth>(p.rotation, block);
        sum += SumOfSquares(LoadBlock<kWidth>(source, at, dim), at.second < dim);
      }
      scale *= rsqrtf(SumOverGroup(sum, lanes) / static_cast<float>(dim) + p.norm.eps);
    }

    const float offset = weight_of(head) ? p.norm.weight_offset : 1.0f;
    const auto finish = [&](int block, BlockFeatures at, Values values, const Values& weights,
                            const Turn(&turns)[kWidth]) {
      const bool turning = is_turning(head, block), changed = turning || normed || scale != 1.0f;
      if (changed) {
        Block<float, kWidth> wide;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          wide.first[i] = static_cast<float>(values.first[i]) * scale *
                          (static_cast<float>(weights.first[i]) + offset);
          wide.second[i] = static_cast<float>(values.second[i]) * scale *
                           (static_cast<float>(weights.second[i]) + offset);
        }
        if (turning) RotateBlock(wide.first, wide.second, turns, p.rotation.interleaved);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          values.first[i] = static_cast<T>(wide.first[i]);
          values.second[i] = static_cast<T>(wide.second[i]);
        }
      }
      StoreBlock<true, false>(job, token, head, place, at, values, changed ? nullptr : source);
    };
    if (!idle) finish(work.block, own, own_values, own_weights, own_turns);
#pragma unroll 1
    for (int block = work.block + lanes; kWidth == 1 && block < job.blocks_per_head;
         block += lanes) {
      const BlockFeatures at = FeaturesOfBlock<kWidth>(p.rotation, block);
      Turn turns[kWidth];
      if (is_turning(head, block)) FindBlockTurns<T>(job, token, place, block, turns);
      finish(block, at, LoadBlock<kWidth>(source, at, dim), load_weights(head, at), turns);
    }
    if (head + 1 < work.end_head && weight_of(head + 1) != weight_of(head))
      own_weights = load_weights(head + 1, own);
  }
}

}  // namespace ropewalk::cuda::rope
