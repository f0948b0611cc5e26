// The mask, softmax and output of 16 packed rows, as one warp of a prefill kernel holds them.
// Lane 4g + t has rows g and g + 8; its number i belongs to row i / 2 % 2 and to column
// i / 4 * 8 + 2t + i % 2.
#pragma once

#include "ropewalk/cuda/common/prefill_queue.cuh"
#include "ropewalk/cuda/common/softmax.cuh"
#include "ropewalk/cuda/common/tile.cuh"

#ifndef V_SLACK
#define V_SLACK 0
#endif

namespace ropewalk::cuda {

template <int kKeys>
class RowMask {
 public:
  // `row` counts from the item's first.
  __device__ __forceinline__ void Begin(const AttentionJob& job, const PrefillItem& item, int row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) ranges_[i] = RowRange(job.params, item.entry, TokenOf(job, item, row, i));
    clear_ = SeenByAllLanes(job.params, item.entry, {max(ranges_[0].begin, ranges_[1].begin), min(ranges_[0].end, ranges_[1].end)});
  }

  // Turns dot products into scores.
  __device__ __forceinline__ void Apply(const AttentionJob& job, const PrefillItem& item, int row, int first_key, float (&scores)[kKeys / 2]) const {
    ShapeScores(job.scores, scores);
    if (clear_.begin <= first_key && first_key + kKeys <= clear_.end) return;
    uint32_t visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      visible[i] = ColumnsBefore(ranges_[i].end - first_key) & ~ColumnsBefore(ranges_[i].begin - first_key);
    }
    if (__builtin_expect(static_cast<bool>(job.params.mask.tree_indptr), false)) {
      const Span tree = TreeOf(job.params, item.entry);
      visible[0] = visible[1] = 0;
#pragma unroll 1
      for (int bit = 0; bit < kKeys / 4; ++bit) {
        const int key = first_key + bit / 2 * 8 + Lane() % 4 * 2 + bit % 2;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          visible[i] |= uint32_t{Sees(job.params, item.entry, tree, TokenOf(job, item, row, i), ranges_[i], key)} << bit;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!(visible[i / 2 % 2] & 1u << (i / 4 * 2 + i % 2))) scores[i] = kHidden;
    }
  }

 private:
  // Rows past the entry's end take its last token's mask.
  __device__ __forceinline__ static int TokenOf(const AttentionJob& job, const PrefillItem& item, int row, int i) {
    return job.group.Quotient(min(item.first_row + row + Lane() / 4 + 8 * i, item.end_row - 1));
  }

  // One bit for each of this lane's columns.
  __device__ __forceinline__ static uint32_t ColumnsBefore(int column) {
    column = Clamp(column, 0, kKeys);
    const int count = column / 8 * 2 + Clamp(column % 8 - Lane() % 4 * 2, 0, 2);
    return __funnelshift_lc(~0u, 0, count);
  }

  KeyRange ranges_[2];
  KeyRange clear_;
};

// Each lane sums its own columns; the lanes of a row are added at the end.
struct RowSoftmax {
  Softmax rows[2];

  // Turns scores into weights, and returns what the earlier output must be multiplied by.
  template <int kCount>
  __device__ __forceinline__ float2 Take(float (&scores)[kCount], float unit) {
    float factors[2], biases[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < kCount / 2; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      float top = fmaxf(tops[0], tops[1]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      factors[row] = rows[row].Raise<V_SLACK>(top, unit);
      biases[row] = rows[row].reference == kHidden ? 0.0f : __fmul_rn(rows[row].reference, unit);
    }
    // One fused step makes an exponent, unless the bias is too large to be rounded harmlessly.
    constexpr float kLargestBias = 256.0f;
    if (__builtin_expect(__any_sync(kAllLanes, fmaxf(fabsf(biases[0]), fabsf(biases[1])) > kLargestBias), false)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool large = fabsf(biases[row]) > kLargestBias;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) scores[i / 2 * 4 + 2 * row + i % 2] -= large ? rows[row].reference : 0.0f;
        biases[row] = large ? 0.0f : biases[row];
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::Exp2(__fmaf_rn(scores[i], unit, -biases[i / 2 % 2]));
      rows[i / 2 % 2].sum += scores[i];
    }
    return {factors[0], factors[1]};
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
__device__ __forceinline__ void PackWeights(uint32_t (&packed)[kSteps][4], const float (&weights)[8 * kSteps]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) packed[i / 4][i % 4] = Pack<T>(weights[2 * i], weights[2 * i + 1]);
}

using StagingTile = Tile<16, kPanelWidth>;

// Writes the rows' features from `first_feature` on. They pass through the warp's own staging
// tile, so that they leave in whole lines.
template <class T, int kCount>
__device__ __forceinline__ void WriteRows(const AttentionJob& job, const PrefillItem& item, int row, RowSoftmax softmax,
                                          const float (&out)[kCount], StagingTile staging, int first_feature = 0) {
  const AttentionParams& p = job.params;
  const int lane = Lane();
  float factors[2];
  T* targets[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Softmax& own = softmax.rows[i];
    own.sum += __shfl_xor_sync(kAllLanes, own.sum, 1);
    own.sum += __shfl_xor_sync(kAllLanes, own.sum, 2);
    const int packed = item.first_row + row + lane / 4 + 8 * i;
    const PackedRow to = Unpack(job, item.entry, item.kv_head, packed);
    const RowResult result = FinishRow(job, own, to.head);
    factors[i] = result.factor;
    targets[i] = packed < item.end_row ? static_cast<T*>(p.out.data) + p.out.Offset(to.token, to.head) : nullptr;
    if (p.lse && targets[i] && lane % 4 == 0 && first_feature == 0) p.lse.data[p.lse.Offset(to.token, to.head)] = result.lse;
  }
  T* lines[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) lines[i] = FromLane(targets[i / 2], 16 * (i % 2) + lane / 8 * 4);
#pragma unroll
  for (int panel = 0; panel < kCount / 32; ++panel) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const float* values = out + 32 * panel + 8 * step;
      uint32_t packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) packed[i] = Pack<T>(values[2 * i] * factors[i % 2], values[2 * i + 1] * factors[i % 2]);
      ptx::StoreMatrices(staging.Chunk(lane % 16, 2 * step + lane / 16), packed);
    }
    __syncwarp();
    const int feature = first_feature + 64 * panel + lane % 8 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 chunk = ptx::Shared<uint4>(staging.Chunk(4 * i + lane / 8, lane % 8));
      if (lines[i] && feature < p.v_dim) ptx::StoreGlobal(lines[i] + feature, chunk);
    }
    __syncwarp();
  }
}

}  // namespace ropewalk::cuda
