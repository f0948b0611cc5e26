// The mask, softmax and output of 16 packed rows, as one warp of a prefill kernel holds them.
// Lane 4g + t has rows g and g + 8; its number i belongs to row i / 2 % 2 and to column
// i / 4 * 8 + 2t + i % 2.
#pragma once

#include "ropewalk/cuda/common/prefill_queue.cuh"
#include "ropewalk/cuda/common/softmax.cuh"
#include "ropewalk/cuda/common/tile.cuh"

namespace ropewalk::cuda {

template <int kKeys>
class RowMask {
 public:
  // `row` counts from the item's first.
  __device__ __forceinline__ void Begin(const AttentionJob& job, const PrefillItem& item, int row) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ranges_[i] = RowRange(job.params, item.entry, TokenOf(job, item, row, i));
    clear_ = SeenByAllLanes(
        job.params, item.entry,
        {max(ranges_[0].begin, ranges_[1].begin), min(ranges_[0].end, ranges_[1].end)});
  }

  __device__ __forceinline__ bool IsClear(int first_key) const {
    return clear_.begin <= first_key && first_key + kKeys <= clear_.end;
  }

  // Turns dot products into scores.
  __device__ __forceinline__ void Apply(const AttentionJob& job, const PrefillItem& item, int row,
                                        int first_key, float (&scores)[kKeys / 2]) const {
    ShapeScores(job.scores, scores);
    if (IsClear(first_key)) return;
    uint32_t visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      visible[i] =
          ColumnsBefore(ranges_[i].end - first_key) & ~ColumnsBefore(ranges_[i].begin - first_key);
    }
    if (__builtin_expect(static_cast<bool>(job.params.mask.tree_indptr), false))
      FindVisibleInTree(job, item, row, first_key, visible);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!(visible[i / 2 % 2] & 1u << (i / 4 * 2 + i % 2))) scores[i] = kHidden;
    }
  }

 private:
  // Rows past the entry's end take its last token's mask.
  __device__ __forceinline__ static int TokenOf(const AttentionJob& job, const PrefillItem& item,
                                                int row, int i) {
    return job.group.Quotient(min(item.first_row + row + Lane() / 4 + 8 * i, item.end_row - 1));
  }

  // The warp looks at 32 keys at a time, for one token and so for all of its heads.
  __device__ __forceinline__ static void FindVisibleInTree(const AttentionJob& job,
                                                           const PrefillItem& item, int row,
                                                           int first_key, uint32_t (&visible)[2]) {
    const Span tree = TreeOf(job.params, item.entry);
    const int tokens[2] = {TokenOf(job, item, row, 0), TokenOf(job, item, row, 1)};
    const int last_token = __shfl_sync(kAllLanes, tokens[1], 31);
    const int steps = min(kKeys / 32, CeilDiv(item.entry.keys.size - first_key, 32));
    visible[0] = visible[1] = 0;
#pragma unroll 1
    for (int token = __shfl_sync(kAllLanes, tokens[0], 0); token <= last_token; ++token) {
      const KeyRange range = RowRange(job.params, item.entry, token);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int key = first_key + 32 * step + Lane();
        const uint32_t seen =
            __ballot_sync(kAllLanes, Sees(job.params, item.entry, tree, token, range, key)) >>
            Lane() % 4 * 2;
        const uint32_t own = seen & 0x03 | seen >> 6 & 0x0c | seen >> 12 & 0x30 | seen >> 18 & 0xc0;
#pragma unroll
        for (int i = 0; i < 2; ++i) visible[i] |= tokens[i] == token ? own << 8 * step : 0;
      }
    }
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

// Each lane sums its own columns; the lanes of a row are added at the end. A row's reference rises
// only when a weight would pass 2^kSlack, so most tiles need no search for their top score.
struct RowSoftmax {
  static constexpr int kSlack = 8;
  // One fused step makes an exponent, unless the bias is too large to be rounded harmlessly.
  static constexpr float kLargestBias = 256.0f;

  Softmax rows[2];

  // Turns scores into weights, and returns what the earlier output must be multiplied by.
  template <int kCount>
  __device__ __forceinline__ float2 Take(float (&scores)[kCount], float unit) {
    float factors[2], biases[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[4];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float score = scores[i / 2 * 4 + 2 * row + i % 2];
        tops[i % 4] = i < 4 ? score : fmaxf(tops[i % 4], score);
      }
      float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      factors[row] = rows[row].Raise<kSlack>(top, unit);
      biases[row] = rows[row].reference == kHidden ? 0.0f : __fmul_rn(rows[row].reference, unit);
    }
    if (__builtin_expect(
            __any_sync(kAllLanes, fmaxf(fabsf(biases[0]), fabsf(biases[1])) > kLargestBias),
            false)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool large = fabsf(biases[row]) > kLargestBias;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i)
          scores[i / 2 * 4 + 2 * row + i % 2] -= large ? rows[row].reference : 0.0f;
        biases[row] = large ? 0.0f : biases[row];
      }
    }
    Tally tally{{biases[0], biases[1]}, unit};
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = tally.Weigh(scores[i], i);
    Add(tally);
    return {factors[0], factors[1]};
  }

  struct Tally {
    float biases[2];
    float unit;
    float sums[2];

    __device__ __forceinline__ float Weigh(float score, int i) {
      const int row = i / 2 % 2;
      const float weight = ptx::Exp2(__fmaf_rn(score, unit, -biases[row]));
      sums[row] = i == 2 * row ? weight : sums[row] + weight;
      return weight;
    }
  };

  // For weighing a tile against the present references. If Accept agrees, the weights have the
  // bits that Take would give.
  __device__ __forceinline__ Tally Attempt(float unit) const {
    return {{__fmul_rn(rows[0].reference, unit), __fmul_rn(rows[1].reference, unit)}, unit};
  }

  __device__ __forceinline__ bool Accept(const Tally& tally) {
    const bool too_heavy = fmaxf(tally.sums[0], tally.sums[1]) > 1 << (kSlack - 1);
    if (__any_sync(kAllLanes, too_heavy || fmaxf(fabsf(tally.biases[0]), fabsf(tally.biases[1])) >
                                               kLargestBias))
      return false;
    Add(tally);
    return true;
  }

 private:
  __device__ __forceinline__ void Add(const Tally& tally) {
    rows[0].sum += tally.sums[0];
    rows[1].sum += tally.sums[1];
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

// Writes the rows' LSE, and returns what their output must be multiplied by.
__device__ __forceinline__ float2 FinishRows(const AttentionJob& job, const PrefillItem& item,
                                             int row, RowSoftmax softmax, bool writes_lse = true) {
  const AttentionParams& p = job.params;
  RowResult results[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Softmax& own = softmax.rows[i];
    own.sum += __shfl_xor_sync(kAllLanes, own.sum, 1);
    own.sum += __shfl_xor_sync(kAllLanes, own.sum, 2);
  }
  const int packed = item.first_row + row + Lane() / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i)
    results[i] = FinishRow(job, softmax.rows[i], [&] {
      return Unpack(job, item.entry, item.kv_head, packed + 8 * i).head;
    });
  // Two of a row pair's four lanes write one row each.
  if (const int i = Lane() % 4; p.lse && writes_lse && i < 2 && packed + 8 * i < item.end_row) {
    const PackedRow to = Unpack(job, item.entry, item.kv_head, packed + 8 * i);
    p.lse.data[p.lse.Offset(to.token, to.head)] = i ? results[1].lse : results[0].lse;
  }
  return {results[0].factor, results[1].factor};
}

// The output passes through the warp's own staging tile, so that it leaves in whole lines.
template <class T, class Staging>
__device__ __forceinline__ void StageRows(Staging staging, const float* out, float2 factors) {
#pragma unroll
  for (int step = 0; step < 4 * staging.kPanels; ++step) {
    uint32_t packed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? factors.y : factors.x;
      packed[i] = Pack<T>(out[8 * step + 2 * i] * factor, out[8 * step + 2 * i + 1] * factor);
    }
    ptx::StoreMatrices(staging.Chunk(Lane() % 16, 2 * step + Lane() / 16), packed);
  }
}

template <class Staging>
__device__ __forceinline__ void CopyRowsOut(const AttentionJob& job, const PrefillItem& item,
                                            int row, Staging staging, int first_feature) {
  const AttentionParams& p = job.params;
  const int feature = first_feature + Lane() % 8 * 8;
  __syncwarp();
#pragma unroll 2
  for (int i = Lane() / 8; i < 16; i += 4) {
    const int packed = item.first_row + row + i;
    const PackedRow to = Unpack(job, item.entry, item.kv_head, packed);
    uint16_t* line = static_cast<uint16_t*>(p.out.data) + p.out.Offset(to.token, to.head) + feature;
    const int features = packed < item.end_row ? p.v_dim - feature : 0;
#pragma unroll
    for (int panel = 0; panel < staging.kPanels; ++panel) {
      ptx::StoreIf(64 * panel < features, line + 64 * panel,
                   ptx::Shared<uint4>(staging.Chunk(i, 8 * panel + Lane() % 8)));
    }
  }
  __syncwarp();
}

}  // namespace ropewalk::cuda
