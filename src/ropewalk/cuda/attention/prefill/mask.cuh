// The mask of the prefill kernels, for a warp's 16 packed rows in the MMA accumulator layout. Lane
// 4g + t has rows g and g + 8; its number i belongs to row i / 2 % 2 and to column i / 4 * 8 + 2t +
// i % 2. Only tiles on a boundary are masked.
#pragma once

#include "ropewalk/cuda/attention/addressing.cuh"
#include "ropewalk/cuda/attention/scheduler/tile_scheduler.cuh"
#include "ropewalk/cuda/attention/softmax.cuh"

namespace ropewalk::cuda {

template <class T, class Layout>
class RowMask {
  static constexpr int kKeys = Layout::kKeys;
  static constexpr bool kMayBias = Layout::kMayBias, kBare = Layout::kBare;

 public:
  // `row` counts from the work tile's first.
  __device__ __forceinline__ void Begin(const AttentionJob& job, const WorkTile& work, int row) {
    const int tokens[2] = {TokenOf(job, work, row, 0), TokenOf(job, work, row, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ranges_[i] = PlainRowRange(job.params.mask, work.sequence, tokens[i]);
    if (!Layout::kOnlyPrefill && !IsPlain(job.params.mask)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ranges_[i] = AnyRowRange(job.params, work.sequence, tokens[i]);
    }
    clear_ = SeenByAllLanes(
        work.sequence, kBare ? Span{} : TreeOf(job.params, work.sequence),
        {max(ranges_[0].begin, ranges_[1].begin), min(ranges_[0].end, ranges_[1].end)});
  }

  __device__ __forceinline__ bool IsClear(int first_key) const {
    return clear_.begin <= first_key && first_key + kKeys <= clear_.end;
  }

  // Turns dot products into scores.
  __device__ __forceinline__ void Apply(const AttentionJob& job, const WorkTile& work, int row,
                                        int first_key, float (&scores)[kKeys / 2]) const {
    if constexpr (Layout::kAlwaysCapped) {
#pragma unroll
      for (float& score : scores) score = Capped<T>(score, job.scores.factor);
    }
    if (!kBare && job.scores.shaped) {
      ShapeScores<T, kMayBias>(job, work.kv_head, scores);
      if (kMayBias && job.params.bias) AddBiases(job, work, row, first_key, scores);
    }
    if (IsClear(first_key)) return;
    uint32_t visible[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      visible[i] =
          ColumnsBefore(ranges_[i].end - first_key) & ~ColumnsBefore(ranges_[i].begin - first_key);
    }
    if (!kBare && job.params.mask.tree_indptr)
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

  // From the first key of the tree on, it decides in place of the rows' ranges.
  __device__ __forceinline__ static void FindVisibleInTree(const AttentionJob& job,
                                                           const WorkTile& work, int row,
                                                           int first_key, uint32_t (&visible)[2]) {
    const AttentionParams& p = job.params;
    const Span tree = TreeOf(p, work.sequence);
    const int root = work.sequence.keys.size - tree.size - first_key;  // its column
    if (tree.size == 0 || root >= kKeys) return;
    TreeRow rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = TreeRowOf(p, work.sequence, tree, TokenOf(job, work, Fresh(row), i));
      visible[i] &= ColumnsBefore(root);
    }
#pragma unroll 1
    for (int eight = max(root, 0) / 8; 8 * eight < min(root + tree.size, kKeys); ++eight) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int node = 8 * eight + Lane() % 4 * 2 + j - root;
        const int listed = Clamp(node, 0, tree.size - 1);
        const TreeNode key = NodeAt(p.mask, tree.begin + listed);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          visible[i] |= uint32_t{node == listed && rows[i].Sees(key)} << (2 * eight + j);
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
