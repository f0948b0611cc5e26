// What a consumer warp of the prefill does at the end of a split: it publishes a parallel one, and
// combines a serial one with the total of those before it.
#pragma once

#include "ropewalk/cuda/attention/partial.cuh"
#include "ropewalk/cuda/attention/prefill/layout.cuh"

namespace ropewalk::cuda::prefill {

// A partial of 16 rows is published in slices of 32 features, which different warps combine.
inline constexpr int kSliceColumns = 4, kSliceFeatures = 8 * kSliceColumns;
inline constexpr int kSliceWords = PartialWords::kColumnStride * kSliceColumns + 8;
using Slice = Partial<kSliceColumns, false>;

template <class Layout>
inline constexpr int kPartialWords = Layout::kValueDim / kSliceFeatures * kSliceWords;

template <class Layout>
__device__ __forceinline__ PartialWords SliceAt(const PrefillJob& launch, int partial, int slice) {
  float4* words = launch.splits.partials + partial * kPartialWords<Layout> + slice * kSliceWords;
  return {words + Lane(), words + PartialWords::kColumnStride * kSliceColumns + Lane() / 4};
}

// It lies in local memory, so serial splits need no scratch.
template <int kOutputs>
struct SerialTotal {
  float4 columns[kOutputs / 4 + 1];  // the last is the softmax
};

// Whether a split is the first or the last of its work tile.
struct SplitEnds {
  bool first, last;
};

// For the warp whose rows begin at `row` of the work tile, and whose features at `first_feature`.
// Returns true if `softmax` and `out` now hold the rows' whole result.
template <class Layout>
__device__ __forceinline__ bool EndSplit(const PrefillJob& launch, const WorkTile& work,
                                         SplitEnds ends, int row, int first_feature,
                                         SerialTotal<Layout::kThreadOutputs>& total,
                                         RowSoftmax& softmax,
                                         float (&out)[Layout::kThreadOutputs]) {
  constexpr int kColumns = Layout::kThreadOutputs / 4;
  softmax.SumLanes();
  const bool parallel = work.parallel.splits > 0;
  if (!Layout::kSplitKv || (ends.first && ends.last && !parallel)) return true;
  if (work.first_row + row >= work.end_row) return false;
  if (parallel) {
    const PartialWords words = SliceAt<Layout>(
        launch, work.parallel.first_partial + row / kPartialRows, first_feature / kSliceFeatures);
#pragma unroll
    for (int i = 0; i < kColumns / kSliceColumns; ++i) {
      Slice slice{{softmax.rows[0], softmax.rows[1]}};
#pragma unroll
      for (int j = 0; j < 4 * kSliceColumns; ++j)
        slice.values[j / 4][j % 4] = out[4 * kSliceColumns * i + j];
      if (first_feature + i * kSliceFeatures < launch.job.params.v_dim)
        slice.Publish(words + i * kSliceWords);
    }
    return false;
  }
  if (!ends.first) {
    // An index that the compiler cannot know keeps the total out of registers.
    const uint32_t zero = launch.scheduler.cluster_size >> 2;
    const RowSoftmax next = softmax;
    const float4 rows = total.columns[kColumns - zero];
    softmax = {{{rows.x, rows.y}, {rows.z, rows.w}}};
    const float scale_log2 = launch.job.scores.scale_log2;
    const Softmax::Blend blends[2] = {softmax.rows[0].Merge(next.rows[0], scale_log2),
                                      softmax.rows[1].Merge(next.rows[1], scale_log2)};
    // ptxas would start all loads at once and spill, so each waits for an earlier column's sum.
    constexpr int kAhead = Layout::kWide ? 24 : 32;
#pragma unroll
    for (int i = 0; i < Layout::kThreadOutputs; i += 4) {
      const uint32_t wait =
          i < kAhead ? zero : __float_as_uint(out[(i - kAhead) / 8 * 8 + 4]) & zero;
      const float4 word = total.columns[i / 4 + wait];
#pragma unroll
      for (int j = 0; j < 4; ++j) out[i + j] = blends[j / 2]((&word.x)[j], out[i + j]);
    }
    if (ends.last) return true;
  }
  const Softmax(&rows)[2] = softmax.rows;
  total.columns[kColumns] = {rows[0].row_max, rows[0].sum, rows[1].row_max, rows[1].sum};
#pragma unroll
  for (int i = 0; i < Layout::kThreadOutputs; i += 4)
    total.columns[i / 4] = {out[i], out[i + 1], out[i + 2], out[i + 3]};
  return false;
}

}  // namespace ropewalk::cuda::prefill
