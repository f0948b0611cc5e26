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

  // Starts copying a buffer to this thread's words of a stage in shared memory.
  __device__ __forceinline__ static void Fetch(uint32_t stage, const float4* buffer, bool wanted) {
#pragma unroll
    for (int i = 0; i <= kFragments; ++i)
      ptx::CopyAsync<16>(StageWord(stage, i), buffer + (i < kFragments ? ValueWord(i) : RowsWord()),
                         true, wanted);
  }

  __device__ __forceinline__ void Read(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 word = ptx::Shared<float4>(StageWord(stage, i));
      values[i][0] = word.x, values[i][1] = word.y, values[i][2] = word.z, values[i][3] = word.w;
    }
    const float4 word = ptx::Shared<float4>(StageWord(stage, kFragments));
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

  __device__ __forceinline__ static void Empty(float4* buffer, bool wanted) {
    if (!wanted) return;
    const float ones = __uint_as_float(~0u);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      ptx::StoreRelaxed(buffer + ValueWord(i), {ones, ones, ones, ones});
    if (Lane() < 4) ptx::StoreRelaxed(buffer + RowsWord(), {ones, ones, ones, ones});
  }

  // Merges `count` splits from other workers, through a `cp.async` pipeline in kBytes of shared
  // memory. It starts again from a split that had not arrived. Lane i gives the buffer of split i.
  // Lanes whose rows do not exist only keep step.
  template <int kBytes, int kMostAtOnce>
  __device__ __forceinline__ void CombineOthers(float4* partial_buffers, int lane_buffer, int count,
                                                bool has_rows, uint32_t stages, float scale_log2) {
    // A lone warp is slow at instructions that wait for each other, so it takes several at a time.
    constexpr int kBatch = Clamp(kBytes / kStageBytes / 2, 1, kMostAtOnce);
    constexpr int kStages = Min(kBytes / kStageBytes / kBatch, 4) * kBatch;
    const auto buffer = [&](int split) {
      return partial_buffers + __shfl_sync(kAllLanes, lane_buffer, split) * kBufferWords;
    };
    const auto stage = [&](uint32_t first, int i) {
      return stages + (first % kStages + i) * kStageBytes;
    };
    const int wanted = has_rows ? count : 0;
#pragma unroll 1
    for (int first = 0, ahead = 0; first < count;) {
#pragma unroll 1
      for (; ahead < first + kStages; ahead += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          Fetch(stage(ahead, i), buffer(ahead + i), ahead + i < wanted);
        ptx::CommitCopies();
      }
      ptx::WaitCopies<kStages / kBatch - 1>();
      Partial splits[kBatch];
      bool arrived = true;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < wanted) splits[i].Read(stage(first, i));
        arrived &= splits[i].Arrived();
      }
      if (!__all_sync(kAllLanes, arrived)) {
        ptx::WaitCopies<0>();
        ahead = first;
        continue;
      }
// Merging an empty split changes nothing.
#pragma unroll
      for (int i = 0; i < kBatch; ++i) Combine(splits[i], scale_log2);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) Empty(buffer(first + i), first + i < wanted);
      first += kBatch;
    }
  }

 private:
  static constexpr int kStageBytes = (kFragments + 1) * kThreads * sizeof(float4);

  __device__ __forceinline__ static uint32_t StageWord(uint32_t stage, int i) {
    return stage + (i * kThreads + WorkerThread()) * sizeof(float4);
  }
  __device__ __forceinline__ static int ValueWord(int i) {
    return i * kThreads + WorkerThread() % 4 * (kThreads / 4) + WorkerThread() / 4;
  }
  __device__ __forceinline__ static int RowsWord() {
    return kValueWords + WorkerThread() / 32 * 4 + WorkerThread() % 4;
  }
};

}  // namespace ropewalk::cuda::decode
