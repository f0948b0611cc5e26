// The warpgroups that compute MLA. The output of 64 rows is too wide for one warpgroup's registers,
// so each holds half its features. The first also does the softmax, and hands over its weights.
#pragma once

#include "ropewalk/cuda/sm90/prefill_layout.cuh"
#include "ropewalk/cuda/sm90/products.cuh"

namespace ropewalk::cuda::sm90 {

template <class T, class Layout, bool kLeads>
class LatentMath {
 public:
  __device__ __forceinline__ LatentMath(const PrefillJob& launch, Layout& shared, int warp)
      : job_(launch.job),
        team_(launch.queue.team),
        shared_(shared),
        row_(warp % 4 * 16),
        base_(DescriptorBase(&shared)) {}

  __device__ __forceinline__ void Run() {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      const PrefillItem& item = shared_.items.Read(count);
      if (item.key_tiles == 0) break;
      Attend(item, shared_.queries.At(count));
    }
  }

 private:
  static constexpr int kKeys = Layout::kKeys;
  static constexpr int kFeatures = Layout::kValueDim / kMathGroups;
  static constexpr int kFirstFeature = kLeads ? 0 : kFeatures;
  using Weights = uint32_t[kKeys / 16][4];
  using HalfTile = Tile<Layout::kRows, 2 * kFeatures>;

  __device__ __forceinline__ void Attend(const PrefillItem& item, RingPlace queries) {
    const int first_key = item.first_key;
    const int tiles = __shfl_sync(kAllLanes, item.key_tiles, 0);
    RowMask<kKeys> mask;
    mask.Begin(job_, item, row_);
    RowSoftmax softmax;
    Weights weights;
    float out[kFeatures / 2];
    Zero(out);
    shared_.queries.WaitUntilFull(queries);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const RingPlace at = shared_.keys.At(use_++);
      const uint32_t keys = base_ + Layout::KeyOffset(at);
      float2 factors;
      shared_.keys.WaitUntilFull(at);
      if constexpr (kLeads) {
        float scores[kKeys / 2];
        StartScores<T>(scores, typename Layout::QueryTile{Varying(base_, use_)},
                       typename Layout::KeyTile{keys});
        ptx::WaitProducts<0>();
        ptx::Pin(scores);
        mask.Apply(job_, item, row_, first_key + tile * kKeys, scores);
        factors = softmax.Take(scores, job_.scores.unit);
        PackWeights<T>(weights, scores);
      }
      HandOver(weights, factors);
      Rescale(out, factors);
      ptx::Pin(out);
      StartOutput<T>(out, weights, typename Layout::KeyTile{keys}, true, kFirstFeature);
      ptx::WaitProducts<0>();
      ptx::Pin(out);
      shared_.keys.ReleaseToTeam(at, team_);
    }
    float2 factors;
    if (kLeads) factors = FinishRows(job_, item, row_, softmax);
    HandOver(weights, factors);
    // The queries are no longer needed.
    const HalfTile staging =
        HalfTile{shared_.Queries(queries).address + (kLeads ? 0 : HalfTile::kBytes)}.From(row_);
    StageRows<T>(staging, out, factors);
    CopyRowsOut(job_, item, row_, staging, kFirstFeature);
    ptx::FenceAsyncProxy();
    shared_.queries.Release(queries);
  }

  __device__ __forceinline__ static void Sync() { ptx::SyncNamed(1, kMathGroups * kGroupThreads); }

  // From each thread of the first warpgroup to its twin in the second.
  __device__ __forceinline__ void HandOver(Weights& weights, float2& factors) {
    const int thread = threadIdx.x % kGroupThreads;
    const uint32_t words = shared_.Staging(0).address + thread * sizeof(uint4);
    const auto word = [words](int step) -> uint4& {
      return ptx::Shared<uint4>(words + step * kGroupThreads * sizeof(uint4));
    };
    Sync();  // the last ones have been read
    if constexpr (kLeads) {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step)
        word(step) = {weights[step][0], weights[step][1], weights[step][2], weights[step][3]};
      shared_.factors[thread] = factors;
    }
    Sync();
    if constexpr (!kLeads) {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        const uint4 four = word(step);
        weights[step][0] = four.x, weights[step][1] = four.y, weights[step][2] = four.z,
        weights[step][3] = four.w;
      }
      factors = shared_.factors[thread];
    }
  }

  const AttentionJob& job_;
  const int team_;
  Layout& shared_;
  const int row_;  // the warp's first

  const uint32_t base_;
  uint32_t use_ = 0;  // tiles
};

}  // namespace ropewalk::cuda::sm90
