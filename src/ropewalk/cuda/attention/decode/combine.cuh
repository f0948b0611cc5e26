// The split-KV combine of the decode kernel. Workers publish partial results to partial buffers in
// scratch memory, and the worker that has a unit's first split merges them in order.
//
// A buffer holds all ones until it is written, a NaN that no arithmetic produces. So the data is
// its own signal, with no fence or counter, and the reader puts the ones back.
#pragma once

#include "ropewalk/cuda/attention/scheduler/stream_k.cuh"
#include "ropewalk/cuda/attention/softmax.cuh"
#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/memory.cuh"

namespace ropewalk::cuda::decode {

// A thread's share of one block of 8 rows. Lane 4g + t holds rows 2t and 2t + 1; `values[i]` holds
// two of the features of the warp's i-th 16, each for both rows.
template <int kFragments>
struct Partial {
  static constexpr int kValueWords = kFragments * kThreads;
  static constexpr int kBufferWords = kValueWords + 4 * kWarps;

  Softmax rows[2];
  float values[kFragments][4] = {};

  __device__ __forceinline__ void Combine(const Partial& next, float scale_log2) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Softmax::Blend blend = rows[row].Merge(next.rows[row], scale_log2);
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        float& value = values[i / 2][i % 2 * 2 + row];
        value = blend(value, next.values[i / 2][i % 2 * 2 + row]);
      }
    }
  }

  __device__ __forceinline__ void Publish(float4* buffer) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      ptx::StoreRelaxed(buffer + ValueWord(i),
                        {values[i][0], values[i][1], values[i][2], values[i][3]});
    }
    if (Lane() < 4) {
      ptx::StoreRelaxed(buffer + RowsWord(),
                        {rows[0].row_max, rows[0].sum, rows[1].row_max, rows[1].sum});
    }
  }

  __device__ __forceinline__ void Read(const float4* buffer) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 word = ptx::LoadRelaxed(buffer + ValueWord(i));
      values[i][0] = word.x, values[i][1] = word.y, values[i][2] = word.z, values[i][3] = word.w;
    }
    const float4 word = ptx::LoadRelaxed(buffer + RowsWord());
    rows[0] = {word.x, word.y};
    rows[1] = {word.z, word.w};
  }

  __device__ __forceinline__ bool Arrived() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      largest = max(largest, __float_as_uint(values[i / 4][i % 4]));
#pragma unroll
    for (const Softmax& row : rows)
      largest = max(largest, max(__float_as_uint(row.row_max), __float_as_uint(row.sum)));
    return largest != ~0u;
  }

  __device__ __forceinline__ static void Empty(float4* buffer) {
    const float ones = __uint_as_float(~0u);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      ptx::StoreRelaxed(buffer + ValueWord(i), {ones, ones, ones, ones});
    if (Lane() < 4) ptx::StoreRelaxed(buffer + RowsWord(), {ones, ones, ones, ones});
  }

  // Merges `count` splits from other workers, kBatch loads at a time. Lane i gives the buffer of
  // split i. Lanes whose rows do not exist only keep step.
  template <int kBatch>
  __device__ __forceinline__ void CombineOthers(float4* partial_buffers, int lane_buffer, int count,
                                                bool has_rows, float scale_log2) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Partial splits[kBatch];
      uint32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words[i] = __shfl_sync(kAllLanes, lane_buffer, first + i) * kBufferWords;
      const int wanted = has_rows ? count - first : 0;
      for (bool arrived = false; !arrived; arrived = __all_sync(kAllLanes, arrived)) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i < wanted) splits[i].Read(partial_buffers + words[i]);
        }
        arrived = true;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) arrived &= splits[i].Arrived();
      }
// Merging an empty split changes nothing.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) Combine(splits[i], scale_log2);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < wanted) Empty(partial_buffers + words[i]);
      }
    }
  }

 private:
  __device__ __forceinline__ static int ValueWord(int i) {
    return i * kThreads + WorkerThread() % 4 * (kThreads / 4) + WorkerThread() / 4;
  }
  __device__ __forceinline__ static int RowsWord() {
    return kValueWords + WorkerThread() / 32 * 4 + WorkerThread() % 4;
  }
};

}  // namespace ropewalk::cuda::decode
