// The mask of the prefill kernels, for a warp's 16 packed rows in the MMA accumulator layout. Lane
// 4g + t has rows g and g + 8; its number i belongs to row i / 2 % 2 and to column i / 4 * 8 + 2t +
// i % 2. Only tiles on a boundary are masked.
#pragma once

#include "ropewalk/cuda/attention/addressing.cuh"
#include "ropewalk/cuda/attention/scheduler/tile_scheduler.cuh"
#include "ropewalk/cuda/attention/softmax.cuh"

namespace ropewalk::cuda {

// kPlain promises a plain mask, no tree, and scores that need no shaping.
template <class T, int kKeys, bool kMayBias, bool kPlain = false>
class RowMask {
 public:
  // `row` counts from the work tile's first.
  __device__ __forceinline__ void Begin(const AttentionJob& job, const WorkTile& work, int row) {
    const int tokens[2] = {TokenOf(job, work, row, 0), TokenOf(job, work, row, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ranges_[i] = PlainRowRange(job.params.mask, work.sequence, tokens[i]);
    if (!kPlain && !IsPlain(job.params.mask)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ranges_[i] = AnyRowRange(job.params, work.sequence, tokens[i]);
    }
    clear_ = SeenByAllLanes(
        work.sequence, kPlain ? Span{} : TreeOf(job.params, work.sequence),
        {max(ranges_[0].begin, ranges_[1].begin), min(ranges_[0].end, ranges_[1].end)});
  }

  __device__ __forceinline__ bool IsClear(int first_key) const {
    return clear_.begin <= first_key && first_key + kKeys <= clear_.end;
  }

  // Turns dot products into scores.
  __device__ __forceinline__ void Apply(const AttentionJob& job, const WorkTile& work, int row,
                                        int first_key, float (&scores)[kKeys / 2]) const {
    if (!kPlain && job.scores.shaped) {
      ShapeScores<T>(job, work.kv_head, scores);
      if (kMayBias && job.params.bias) AddBiases(job, work, row, first_key, scores);
    }
    if (IsClear(first_key)) return;
    uint32_t visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      visible[i] =
          ColumnsBefore(ranges_[i].end - first_key) & ~ColumnsBefore(ranges_[i].begin - first_key);
    }
    if (!kPlain && job.params.mask.tree_indptr)
      FindVisibleInTree(job, work, row, first_key, visible);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!(visible[i / 2 % 2] & 1u << (i / 4 * 2 + i % 2))) scores[i] = kMasked;
    }
  }

 private:
  // Rows past the sequence's end take its last token's mask.
  __device__ __forceinline__ static int TokenOf(const AttentionJob& job, const WorkTile& work,
                                                int row, int i) {
    return job.group.Quotient(min(work.first_row + row + Lane() / 4 + 8 * i, work.end_row - 1));
  }

  __device__ __forceinline__ static void AddBiases(const AttentionJob& job, const WorkTile& work,
                                                   int row, int first_key,
                                                   float (&scores)[kKeys / 2]) {
    const int lane = Fresh(Lane());
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const PackedRow at = Unpack(job, work.sequence, work.kv_head,
                                  min(work.first_row + row + lane / 4 + 8 * i, work.end_row - 1));
      AddBias<T>(job.params.bias, work.sequence, at.token - work.sequence.queries.begin, at.head,
                 first_key + lane % 4 * 2, [&](auto visit) {
#pragma unroll
                   for (int j = 0; j < kKeys / 4; ++j)
                     visit(scores[j / 2 * 4 + 2 * i + j % 2], j / 2 * 8 + j % 2);
                 });
    }
  }

  // The warp looks at 32 keys at a time, for one token and so for all of its heads.
  __device__ __forceinline__ static void FindVisibleInTree(const AttentionJob& job,
                                                           const WorkTile& work, int row,
                                                           int first_key, uint32_t (&visible)[2]) {
    const Span tree = TreeOf(job.params, work.sequence);
    const int tokens[2] = {TokenOf(job, work, row, 0), TokenOf(job, work, row, 1)};
    const int last_token = __shfl_sync(kAllLanes, tokens[1], 31);
    const int steps = min(kKeys / 32, CeilDiv(work.sequence.keys.size - first_key, 32));
    visible[0] = visible[1] = 0;
#pragma unroll 1
    for (int token = __shfl_sync(kAllLanes, tokens[0], 0); token <= last_token; ++token) {
      const KeyRange range = AnyRowRange(job.params, work.sequence, token);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int key = first_key + 32 * step + Lane();
        const uint32_t seen =
            __ballot_sync(kAllLanes, Sees(job.params, work.sequence, tree, token, range, key)) >>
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

}  // namespace ropewalk::cuda
