// The result of some of a unit's pieces, and how it travels between crews.
//
// A mailbox holds all ones until it is written, a NaN that no arithmetic produces. So the data is
// its own signal, with no fence or counter, and the reader puts the ones back.
#pragma once

#include "ropewalk/cuda/common/elements.cuh"
#include "ropewalk/cuda/common/softmax.cuh"
#include "ropewalk/cuda/ptx/memory.cuh"
#include "ropewalk/cuda/split/schedule.cuh"

namespace ropewalk::cuda::split {

// A thread's share of one block of 8 rows. Lane 4g + t holds rows 2t and 2t + 1; `values[i]` holds
// two of the features of the warp's i-th 16, each for both rows.
template <int kFragments>
struct Partial {
  static constexpr int kValueWords = kFragments * kThreads;
  static constexpr int kMailboxWords = kValueWords + 4 * kWarps;

  Softmax rows[2];
  float values[kFragments][4] = {};

  __device__ __forceinline__ void Fold(const Partial& next, float unit) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Softmax::Blend blend = rows[row].Absorb(next.rows[row], unit);
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        float& value = values[i / 2][i % 2 * 2 + row];
        value = blend(value, next.values[i / 2][i % 2 * 2 + row]);
      }
    }
  }

  __device__ __forceinline__ void Post(float4* mailbox) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      ptx::StoreRelaxed(mailbox + ValueWord(i),
                        {values[i][0], values[i][1], values[i][2], values[i][3]});
    }
    if (Lane() < 4) {
      ptx::StoreRelaxed(mailbox + RowsWord(),
                        {rows[0].reference, rows[0].sum, rows[1].reference, rows[1].sum});
    }
  }

  __device__ __forceinline__ void Read(const float4* mailbox) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 word = ptx::LoadRelaxed(mailbox + ValueWord(i));
      values[i][0] = word.x, values[i][1] = word.y, values[i][2] = word.z, values[i][3] = word.w;
    }
    const float4 word = ptx::LoadRelaxed(mailbox + RowsWord());
    rows[0] = {word.x, word.y};
    rows[1] = {word.z, word.w};
  }

  __device__ __forceinline__ bool Arrived() const {
    uint32_t top = 0;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) top = max(top, __float_as_uint(values[i / 4][i % 4]));
#pragma unroll
    for (const Softmax& row : rows)
      top = max(top, max(__float_as_uint(row.reference), __float_as_uint(row.sum)));
    return top != ~0u;
  }

  __device__ __forceinline__ static void Empty(float4* mailbox) {
    const float ones = __uint_as_float(~0u);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      ptx::StoreRelaxed(mailbox + ValueWord(i), {ones, ones, ones, ones});
    if (Lane() < 4) ptx::StoreRelaxed(mailbox + RowsWord(), {ones, ones, ones, ones});
  }

  // Folds in `count` pieces from other crews, kBatch loads at a time. Lane i gives the mailbox of
  // piece i. Lanes whose rows do not exist only keep step.
  template <int kBatch>
  __device__ __forceinline__ void Collect(float4* mailboxes, int lane_mailbox, int count,
                                          bool has_rows, float unit) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Partial pieces[kBatch];
      uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words[i] = __shfl_sync(kAllLanes, lane_mailbox, first + i) * kMailboxWords;
      const int wanted = has_rows ? count - first : 0;
      for (bool arrived = false; !arrived; arrived = __all_sync(kAllLanes, arrived)) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i < wanted) pieces[i].Read(mailboxes + words[i]);
        }
        arrived = true;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) arrived &= pieces[i].Arrived();
      }
// Folding an empty piece changes nothing.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) Fold(pieces[i], unit);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < wanted) Empty(mailboxes + words[i]);
      }
    }
  }

 private:
  __device__ __forceinline__ static int ValueWord(int i) {
    return i * kThreads + CrewThread() % 4 * (kThreads / 4) + CrewThread() / 4;
  }
  __device__ __forceinline__ static int RowsWord() {
    return kValueWords + CrewThread() / 32 * 4 + CrewThread() % 4;
  }
};

}  // namespace ropewalk::cuda::split
