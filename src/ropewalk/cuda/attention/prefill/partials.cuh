// Partial results of split-KV: their layout in scratch memory, and the serial combine, in which a
// consumer warp merges each split into the total of those before it.
#pragma once

#include "ropewalk/cuda/attention/prefill/layout.cuh"

namespace ropewalk::cuda::prefill {

// A lane's words in a partial: its softmax, and then one column for each 8 features of the output.
// With wide heads, two warps have a part of the partial each.
template <class Layout>
class PartialView {
 public:
  static constexpr int kColumns = Layout::kThreadOutputs / 4;
  static constexpr int kParts = Layout::kValueDim / (8 * kColumns);
  static constexpr int kPartialWords = kParts * (1 + kColumns) * 32;

  __device__ __forceinline__ PartialView(float4* partials, int partial, int part)
      : words_(partials + partial * kPartialWords + part * (kPartialWords / kParts) + Lane()) {}

  __device__ __forceinline__ const float4* SoftmaxWord() const { return words_; }
  __device__ __forceinline__ const float4* Column(int column) const {
    return words_ + 32 * (1 + column);
  }
  __device__ __forceinline__ static RowSoftmax SoftmaxOf(float4 word) {
    return {{{word.x, word.y}, {word.z, word.w}}};
  }

  __device__ __forceinline__ void Store(const RowSoftmax& softmax,
                                        const float (&out)[4 * kColumns]) const {
    const Softmax(&rows)[2] = softmax.rows;
    __stcg(words_, {rows[0].row_max, rows[0].sum, rows[1].row_max, rows[1].sum});
#pragma unroll
    for (int i = 0; i < 4 * kColumns; i += 4)
      __stcg(words_ + 32 + 8 * i, {out[i], out[i + 1], out[i + 2], out[i + 3]});
  }

 private:
  float4* words_;
};

// Merges the softmax of the next split into that of the splits before it, and then joins columns.
class SplitCombiner {
 public:
  __device__ __forceinline__ SplitCombiner(RowSoftmax& total, const RowSoftmax& next,
                                           float scale_log2)
      : blends_{total.rows[0].Merge(next.rows[0], scale_log2),
                total.rows[1].Merge(next.rows[1], scale_log2)} {}

  __device__ __forceinline__ float4 operator()(float4 total, float4 next) const {
    return {blends_[0](total.x, next.x), blends_[0](total.y, next.y), blends_[1](total.z, next.z),
            blends_[1](total.w, next.w)};
  }

 private:
  const Softmax::Blend blends_[2];
};

// The first of the partials in which this block keeps the total of its serial splits.
template <class Layout>
__device__ __forceinline__ int OwnPartials(const PrefillJob& launch) {
  return launch.scheduler.parallel_partials + blockIdx.x * Layout::kPartials;
}

// The keys of a split push them out of L2. For a whole warp.
template <class Layout>
__device__ __forceinline__ void PrefetchOwnPartials(const PrefillJob& launch,
                                                    const WorkTile& work) {
  constexpr int kWords = PartialView<Layout>::kPartialWords;
  if (work.first_row + kPartialRows * Lane() >= work.end_row) return;
  if constexpr (ptx::kHopper)
    ptx::PrefetchBytes(launch.splits.partials + (OwnPartials<Layout>(launch) + Lane()) * kWords,
                       kWords * sizeof(float4));
}

// Whether a split is the first or the last of its work tile.
struct SplitEnds {
  bool first, last;
};

// For the warp whose rows begin at `row` of the work tile. Returns true if `softmax` and `out` now
// hold the rows' whole result.
template <class Layout>
__device__ __forceinline__ bool EndSplit(const PrefillJob& launch, const WorkTile& work,
                                         SplitEnds ends, int row, int part, RowSoftmax& softmax,
                                         float (&out)[Layout::kThreadOutputs]) {
  const bool parallel = work.parallel.splits > 0;
  if (!Layout::kSplitKv || (ends.first && ends.last && !parallel)) return true;
  if (work.first_row + row >= work.end_row) return false;
  const int first_partial = parallel ? work.parallel.first_partial : OwnPartials<Layout>(launch);
  const PartialView<Layout> partial(launch.splits.partials, first_partial + row / kPartialRows,
                                    part);
  if (!ends.first) {
    const RowSoftmax next = softmax;
    softmax = partial.SoftmaxOf(__ldcg(partial.SoftmaxWord()));
    const SplitCombiner combine(softmax, next, launch.job.scores.scale_log2);
    // ptxas would start all loads at once and spill, so each waits for an earlier column's sum.
    constexpr int kAhead = Layout::kWide ? 24 : 32;
    const uint32_t zero = launch.scheduler.cluster_size >> 2;
#pragma unroll
    for (int i = 0; i < Layout::kThreadOutputs; i += 4) {
      const uint32_t wait = i < kAhead ? 0 : __float_as_uint(out[(i - kAhead) / 8 * 8 + 4]) & zero;
      const float4 word = combine(__ldcg(partial.Column(i / 4) + wait),
                                  {out[i], out[i + 1], out[i + 2], out[i + 3]});
      out[i] = word.x, out[i + 1] = word.y, out[i + 2] = word.z, out[i + 3] = word.w;
    }
    if (ends.last) return true;
  }
  partial.Store(softmax, out);
  return false;
}

}  // namespace ropewalk::cuda::prefill
