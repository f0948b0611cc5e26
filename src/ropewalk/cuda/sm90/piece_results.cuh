// How the results of an entry's pieces become one. Each math warp does this for its own part of the
// output, and none waits for another: the warp that stores the last of them folds them all.
#pragma once

#include "ropewalk/cuda/sm90/prefill_layout.cuh"

namespace ropewalk::cuda::sm90 {

// kCount is a thread's share of the output.
template <int kCount>
class PieceResults {
  static constexpr int kWarpWords = 32 * (kCount / 4 + 1);

 public:
  static constexpr size_t kSlotBytes = kMathWarps * kWarpWords * sizeof(float4);

  __device__ __forceinline__ PieceResults(const PrefillJob& launch, int warp, RowSoftmax& softmax,
                                          float (&out)[kCount])
      : launch_(launch), warp_(warp), softmax_(softmax), out_(out) {}

  // Takes a piece's result. Returns true if it has been replaced with that of the whole entry.
  __device__ __forceinline__ bool Join(Piece piece) {
    int stored = piece.index > 0;
    if (piece.spread) {
      Store(piece.slot + piece.index);
      if (!ArrivesLast(piece)) return false;
      stored = piece.count;
      // Folding into this leaves every bit of the first piece, even the sign of a zero.
      softmax_ = {};
#pragma unroll
      for (float& value : out_) value = -0.0f;
    }
#pragma unroll 1
    for (int i = 0; i < stored; ++i) Fold(piece.slot + i);
    if (!piece.IsFollowed()) return true;
    Store(piece.slot);
    return false;
  }

 private:
  __device__ __forceinline__ float4* Words(int slot) const {
    return launch_.piece_slots + (slot * kMathWarps + warp_) * kWarpWords + Lane();
  }

  __device__ __forceinline__ void Store(int slot) const {
    float4* words = Words(slot);
    const Softmax(&rows)[2] = softmax_.rows;
    __stcg(words, {rows[0].reference, rows[0].sum, rows[1].reference, rows[1].sum});
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      __stcg(words + 32 + 8 * i, {out_[i], out_[i + 1], out_[i + 2], out_[i + 3]});
  }

  // The count ends at zero again.
  __device__ __forceinline__ bool ArrivesLast(Piece piece) const {
    const uint32_t others = piece.count - 1;
    uint32_t before = 0;
    ptx::FenceAcrossBlocks();
    __syncwarp();
    if (Lane() == 0) before = atomicInc(launch_.arrivals + piece.slot * kMathWarps + warp_, others);
    if (__shfl_sync(kAllLanes, before, 0) != others) return false;
    ptx::FenceAcrossBlocks();
    return true;
  }

  // The registers may hold the earlier result or the later, so this gives the same bits both ways.
  __device__ __forceinline__ void Fold(int slot) {
    const float4* words = Words(slot);
    const float4 state = __ldcg(words);
    const Softmax stored[2] = {{state.x, state.y}, {state.z, state.w}};
    Softmax::Blend blends[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Softmax& own = softmax_.rows[row];
      const float sum = own.sum;
      blends[row] = own.Absorb(stored[row], launch_.job.scores.unit);
      own.sum = blends[row].Unfused(sum, stored[row].sum);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 word = __ldcg(words + 32 + 8 * i);
      const float values[4] = {word.x, word.y, word.z, word.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) out_[i + j] = blends[j / 2].Unfused(out_[i + j], values[j]);
    }
  }

  const PrefillJob& launch_;
  const int warp_;  // among the math warps
  RowSoftmax& softmax_;
  float (&out_)[kCount];
};

// Whether the warp, whose rows begin at `row` of the item, now holds a result to write.
template <int kCount>
__device__ __forceinline__ bool CompleteRows(const PrefillJob& launch, const PrefillItem& item,
                                             int warp, int row, RowSoftmax& softmax,
                                             float (&out)[kCount]) {
  if (__builtin_expect(item.piece.count == 1, true)) return true;
  return item.first_row + row < item.end_row &&
         PieceResults<kCount>(launch, warp, softmax, out).Join(item.piece);
}

}  // namespace ropewalk::cuda::sm90
