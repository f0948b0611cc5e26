// The partial results of split-KV, and how they travel between blocks. Every kernel publishes them
// to scratch memory and combines them with this code, inside its one launch.
//
// A word of scratch holds all ones until it is written, a NaN that no arithmetic produces. So the
// data is its own signal, with no fence or counter, and the reader puts the ones back.
#pragma once

#include "ropewalk/cuda/attention/softmax.cuh"
#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/memory.cuh"

namespace ropewalk::cuda {

// A lane's words of a published partial. The lanes of one warp that hold the same rows share the
// words of their softmax. A warp must write whole sectors of 32 bytes, or L2 would first read them.
struct PartialWords {
  static constexpr int kColumnStride = 32;

  float4* columns;
  float4* softmax;

  __device__ __forceinline__ PartialWords operator+(int words) const {
    return {columns + words, softmax + words};
  }
};

// A lane's share: two rows, and of each two features in every column. The order within a column is
// that of the MMA accumulators, which are kTransposed in decode.
template <int kColumns, bool kTransposed>
struct Partial {
  static constexpr int kStageBytes = (kColumns + 1) * 32 * sizeof(float4);  // for a warp

  Softmax rows[2];
  float values[kColumns][4] = {};

  __device__ __forceinline__ void Combine(const Partial& next, float scale_log2) {
    const Softmax::Blend blends[2] = {rows[0].Merge(next.rows[0], scale_log2),
                                      rows[1].Merge(next.rows[1], scale_log2)};
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i) {
      float& value = values[i / 4][i % 4];
      value = blends[kTransposed ? i % 2 : i / 2 % 2](value, next.values[i / 4][i % 4]);
    }
  }

  __device__ __forceinline__ void Publish(PartialWords to) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      ptx::StoreRelaxed(to.columns + i * to.kColumnStride,
                        {values[i][0], values[i][1], values[i][2], values[i][3]});
    }
    if (kTransposed ? Lane() < 8 : Lane() % 4 == 0)
      ptx::StoreRelaxed(to.softmax, {rows[0].row_max, rows[0].sum, rows[1].row_max, rows[1].sum});
  }

  // Combines in order what was published for the splits from `first` to `end`, through a `cp.async`
  // pipeline in kBytes of the warp's shared memory. It starts again from a split that had not
  // arrived. `offset_of(split)` counts words from `base`, and is negative where there is nothing to
  // read. Each group of kGroup splits replaces this partial, and ends in `end_group()`. From
  // `first_whole` on, which needs kMostAtOnce to be 1, each number stands for a whole group.
  template <int kBytes, int kMostAtOnce, int kGroup, class OffsetOf, class EndGroup>
  __device__ __forceinline__ void CombinePublished(PartialWords base, int first, int end,
                                                   int first_whole, uint32_t stages,
                                                   float scale_log2, OffsetOf offset_of,
                                                   EndGroup end_group) {
    // A lone warp is slow at instructions that wait for each other, so it takes several at a time.
    constexpr int kFit = kBytes / kStageBytes;
    constexpr int kBatch = Min(kFit >= 8 ? 4 : kFit >= 4 ? 2 : 1, kMostAtOnce);
    constexpr int kStages = Min(kFit / kBatch, 4) * kBatch;
    const auto stage = [&](uint32_t first, int i) {
      return stages + (first % kStages + i) * kStageBytes + Lane() * sizeof(float4);
    };
    bool begins_group = first % kGroup == 0;
    first &= -kBatch;
#pragma unroll 1
    for (int ahead = first; first < end;) {
#pragma unroll 1
      for (; ahead < first + kStages; ahead += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int offset = offset_of(ahead + i);
          Fetch(stage(ahead, i), base + offset, offset >= 0 && ahead + i < end);
        }
        ptx::CommitCopies();
      }
      ptx::WaitCopies<kStages / kBatch - 1>();
      Partial splits[kBatch];
      int offsets[kBatch];
      bool arrived = true;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        offsets[i] = offset_of(first + i);
        if (first + i >= end) offsets[i] = -1;
        if (offsets[i] >= 0) splits[i].Read(stage(first, i));
        arrived &= splits[i].Arrived();
      }
      if (!__all_sync(kAllLanes, arrived)) {
        ptx::WaitCopies<0>();
        ahead = first;
        continue;
      }
      if (begins_group) {
        *this = splits[0];
      } else if constexpr (kBatch < kGroup) {  // or else that split lies before `first`
        Combine(splits[0], scale_log2);
      }
// Merging an empty split changes nothing.
#pragma unroll
      for (int i = 1; i < kBatch; ++i) Combine(splits[i], scale_log2);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) Empty(base + offsets[i], offsets[i] >= 0);
      first += kBatch;
      begins_group = kBatch == kGroup || first % kGroup == 0 || first >= first_whole;
      if (begins_group || first >= end) end_group();
    }
  }

 private:
  __device__ __forceinline__ static void Fetch(uint32_t stage, PartialWords from, bool wanted) {
#pragma unroll
    for (int i = 0; i <= kColumns; ++i)
      ptx::CopyAsync<16>(stage + i * 32 * sizeof(float4),
                         i < kColumns ? from.columns + i * from.kColumnStride : from.softmax, true,
                         wanted);
  }

  __device__ __forceinline__ void Read(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float4 word = ptx::Shared<float4>(stage + i * 32 * sizeof(float4));
      values[i][0] = word.x, values[i][1] = word.y, values[i][2] = word.z, values[i][3] = word.w;
    }
    const float4 word = ptx::Shared<float4>(stage + kColumns * 32 * sizeof(float4));
    rows[0] = {word.x, word.y};
    rows[1] = {word.z, word.w};
  }

  __device__ __forceinline__ bool Arrived() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i)
      largest = max(largest, __float_as_uint(values[i / 4][i % 4]));
#pragma unroll
    for (const Softmax& row : rows)
      largest = max(largest, max(__float_as_uint(row.row_max), __float_as_uint(row.sum)));
    return largest != ~0u;
  }

  __device__ __forceinline__ static void Empty(PartialWords words, bool wanted) {
    if (!wanted) return;
    const float ones = __uint_as_float(~0u);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      ptx::StoreRelaxed(words.columns + i * words.kColumnStride, {ones, ones, ones, ones});
    ptx::StoreRelaxed(words.softmax, {ones, ones, ones, ones});
  }
};

}  // namespace ropewalk::cuda
