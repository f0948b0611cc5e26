// A consumer warp of the portable prefill, after FlashAttention-2. It owns 16 rows and runs both
// GEMMs on `mma.sync`. The warps meet only at the pipeline's barriers, so one's softmax overlaps
// another's GEMMs. On Hopper it serves what must pass through registers: inline RoPE, and a bias
// with FP8 pages.
#pragma once

#include "ropewalk/cuda/attention/prefill/partials.cuh"
#include "ropewalk/cuda/primitives/tile_rotator.cuh"

namespace ropewalk::cuda::prefill {

template <class T, class Layout>
class PortableConsumer {
 public:
  __device__ __forceinline__ PortableConsumer(const PrefillJob& launch, Layout& shared, int warp,
                                              SerialTotal<Layout::kThreadOutputs>& total)
      : launch_(launch),
        job_(launch.job),
        p_(job_.params),
        shared_(shared),
        total_(total),
        row_(16 * warp) {}

  __device__ __forceinline__ void Run() {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      const WorkTile& work = shared_.work_tiles.Read(count);
      if (work.key_tiles == 0) break;
      const PipelineState at = shared_.queries.At(count);
      shared_.queries.WaitUntilFull(at);
      Attend(work, shared_.Queries(at));
      shared_.queries.Release(at);
    }
  }

 private:
  static constexpr int kKeys = Layout::kKeys, kDim = Layout::kKeyDim;
  using Output = float[Layout::kThreadOutputs];
  using Queries = Layout::QueryTile;

  __device__ __forceinline__ void Attend(const WorkTile& work, Queries queries) {
    const bool has_rows = work.first_row + row_ < work.end_row;
    RowMask<T, Layout> mask;
    mask.Begin(job_, work, row_);
#pragma unroll 1
    for (int tile = 0; tile < work.key_tiles;) {
      const int end = min(tile + work.split_tiles, work.key_tiles);
      RowSoftmax softmax;
      Output out;
      Zero(out);
#pragma unroll 1
      for (; tile < end; ++tile, ++use_) {
        const PipelineState at = shared_.keys.At(use_);
        const int key = work.first_key + tile * kKeys;
        shared_.keys.WaitUntilFull(at);
        if (!Layout::kFp8 && p_.rotation.dim > 0) Rotate(work, queries, shared_.Keys(at), key);
        float scores[kKeys / 2] = {};
        if (has_rows) Score(scores, queries.From(row_), shared_.Keys(at));
        shared_.keys.Release(at);
        uint32_t weights[kKeys / 16][4];
        if (has_rows) {
          mask.Apply(job_, work, row_, key, scores);
          Rescale(out, softmax.Take(scores, job_.scores.scale_log2));
          PackWeights<T>(weights, scores);
          shared_.values.WaitUntilFull(at);
          Accumulate(out, weights, shared_.Values(at));
        } else {
          shared_.values.WaitUntilFull(at);
        }
        shared_.values.Release(at);
      }
      const SplitEnds ends{end <= work.split_tiles, end == work.key_tiles};
      if (!has_rows || !EndSplit<Layout>(launch_, work, ends, row_, 0, total_, softmax, out))
        continue;
      // The warp's own query rows are no longer needed.
      StageRows<T>(queries.From(row_), out, FinishRows(job_, work, row_, softmax));
      CopyRowsOut(job_, work, row_, queries.From(row_), 0);
    }
  }

  // Each warpgroup turns half the keys.
  __device__ __forceinline__ void Rotate(const WorkTile& work, Queries queries,
                                         Layout::KeyTile keys, int key) const {
    const int group = row_ / 64, first = group * kKeys / 2;
    WithTileRotator<T>(p_.rotation, [&](const auto& rotator) {
      if (key == work.first_key) {
        const int rows = min(work.end_row - work.first_row, 64 * group + 64);
        rotator.RotateEach(queries, 64 * group, rows, [&](int row) {
          return QueryPosition(p_, work.sequence, job_.group.Quotient(work.first_row + row));
        });
      }
      rotator.RotateRun(keys.From(first), kKeys / 2,
                        FirstKeyPosition(p_, work.sequence) + key + first);
    });
    ptx::SyncNamed(kConsumerBarrier, 32 * kConsumerWarps);
  }

  __device__ __forceinline__ static void Score(float (&scores)[kKeys / 2], Queries queries,
                                               Layout::KeyTile keys) {
    const int lane = Lane();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t a[4];
      ptx::LoadMatrices(a, queries.Chunk(lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        ptx::LoadMatrices(b,
                          keys.From(key).Chunk(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
        MultiplySixteen(scores + key / 2, a, b);
      }
    }
  }

  __device__ __forceinline__ static void Accumulate(Output& out,
                                                    const uint32_t (&weights)[kKeys / 16][4],
                                                    Layout::ValueTile values) {
    const int lane = Lane();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int feature = 0; feature < kDim; feature += 16) {
        uint32_t b[4];
        ptx::LoadMatricesTransposed(
            b, values.From(16 * step).Chunk(lane % 16, feature / 8 + lane / 16));
        MultiplySixteen(out + feature / 2, weights[step], b);
      }
    }
  }

  __device__ __forceinline__ static void MultiplySixteen(float* d, const uint32_t (&a)[4],
                                                         const uint32_t (&b)[4]) {
    ptx::Mma<T>(d, a, b[0], b[1]);
    ptx::Mma<T>(d + 4, a, b[2], b[3]);
  }

  const PrefillJob& launch_;
  const AttentionJob& job_;
  const AttentionParams& p_;
  Layout& shared_;
  SerialTotal<Layout::kThreadOutputs>& total_;
  const int row_;     // the warp's first
  uint32_t use_ = 0;  // tiles
};

}  // namespace ropewalk::cuda::prefill
