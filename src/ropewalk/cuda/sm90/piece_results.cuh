// What a math warp does with the result of a piece, and how a strip holds it.
#pragma once

#include "ropewalk/cuda/sm90/prefill_layout.cuh"

namespace ropewalk::cuda::sm90 {

// A lane's words in a strip: its softmax, and then one column for each 8 features of the output.
// The warps of MLA have a part of the strip each.
template <class Layout>
class StripPart {
 public:
  static constexpr int kColumns = Layout::kThreadOutputs / 4;
  static constexpr int kParts = Layout::kValueDim / (8 * kColumns);
  static constexpr int kStripWords = kParts * (1 + kColumns) * 32;

  __device__ __forceinline__ StripPart(float4* strips, int strip, int part)
      : words_(strips + strip * kStripWords + part * (kStripWords / kParts) + Lane()) {}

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
    __stcg(words_, {rows[0].reference, rows[0].sum, rows[1].reference, rows[1].sum});
#pragma unroll
    for (int i = 0; i < 4 * kColumns; i += 4)
      __stcg(words_ + 32 + 8 * i, {out[i], out[i + 1], out[i + 2], out[i + 3]});
  }

 private:
  float4* words_;
};

// Takes the softmax of the next piece into that of the pieces before it, and then joins columns.
class PieceFold {
 public:
  __device__ __forceinline__ PieceFold(RowSoftmax& total, const RowSoftmax& next, float unit)
      : blends_{total.rows[0].Absorb(next.rows[0], unit),
                total.rows[1].Absorb(next.rows[1], unit)} {}

  __device__ __forceinline__ float4 operator()(float4 total, float4 next) const {
    return {blends_[0](total.x, next.x), blends_[0](total.y, next.y), blends_[1](total.z, next.z),
            blends_[1](total.w, next.w)};
  }

 private:
  const Softmax::Blend blends_[2];
};

// The first of the strips in which this block keeps the pieces that it has taken in turn.
template <class Layout>
__device__ __forceinline__ int OwnStrips(const PrefillJob& launch) {
  return launch.queue.spread_strips + blockIdx.x * Layout::kStrips;
}

// The keys of a piece push them out of L2. For a whole warp.
template <class Layout>
__device__ __forceinline__ void PrefetchOwnStrips(const PrefillJob& launch,
                                                  const PrefillItem& item) {
  constexpr int kWords = StripPart<Layout>::kStripWords;
  if (item.first_row + kStripRows * Lane() >= item.end_row) return;
  ptx::PrefetchBytes(launch.pieces.strips + (OwnStrips<Layout>(launch) + Lane()) * kWords,
                     kWords * sizeof(float4));
}

// Whether a piece is the first or the last of its item.
struct PieceEnds {
  bool first, last;
};

// For the warp whose rows begin at `row` of the item. Returns true if `softmax` and `out` now hold
// the rows' whole result.
template <class Layout>
__device__ __forceinline__ bool EndPiece(const PrefillJob& launch, const PrefillItem& item,
                                         PieceEnds ends, int row, int part, RowSoftmax& softmax,
                                         float (&out)[Layout::kThreadOutputs]) {
  const bool spread = item.spread.pieces > 0;
  if (!Layout::kCuts || __builtin_expect(ends.first && ends.last && !spread, true)) return true;
  if (item.first_row + row >= item.end_row) return false;
  const int first_strip = spread ? item.spread.first_strip : OwnStrips<Layout>(launch);
  const StripPart<Layout> strip(launch.pieces.strips, first_strip + row / kStripRows, part);
  if (!ends.first) {
    const RowSoftmax next = softmax;
    softmax = strip.SoftmaxOf(__ldcg(strip.SoftmaxWord()));
    const PieceFold fold(softmax, next, launch.job.scores.unit);
    // ptxas would start all loads at once and spill, so each waits for an earlier column's sum.
    constexpr int kAhead = Layout::kLatent ? 24 : 32;
    const uint32_t zero = launch.queue.team >> 2;
#pragma unroll
    for (int i = 0; i < Layout::kThreadOutputs; i += 4) {
      const uint32_t wait = i < kAhead ? 0 : __float_as_uint(out[(i - kAhead) / 8 * 8 + 4]) & zero;
      const float4 word =
          fold(__ldcg(strip.Column(i / 4) + wait), {out[i], out[i + 1], out[i + 2], out[i + 3]});
      out[i] = word.x, out[i + 1] = word.y, out[i + 2] = word.z, out[i + 3] = word.w;
    }
    if (ends.last) return true;
  }
  strip.Store(softmax, out);
  return false;
}

}  // namespace ropewalk::cuda::sm90
