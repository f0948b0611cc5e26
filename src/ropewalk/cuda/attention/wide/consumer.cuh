// The consumer warpgroups for wide heads, after FlashMLA. The output of 64 rows is too wide for one
// warpgroup's registers, so each holds half its features. The first also does the online softmax,
// and hands its weights to the second through shared memory.
#pragma once

#include "ropewalk/cuda/attention/prefill/gemms_sm90.cuh"
#include "ropewalk/cuda/attention/prefill/partials.cuh"

namespace ropewalk::cuda::prefill {

template <class T, class Layout, bool kLeads>
class WideConsumer {
  using Mask = RowMask<T, Layout>;

 public:
  __device__ __forceinline__ WideConsumer(const PrefillJob& launch, Layout& shared, int warp,
                                          SerialTotal<Layout::kThreadOutputs>& total)
      : launch_(launch),
        job_(launch.job),
        cluster_size_(launch.scheduler.cluster_size),
        shared_(shared),
        total_(total),
        row_(warp % 4 * 16),
        base_(DescriptorBase(ptx::SharedAddress(&shared))) {}

  __device__ __forceinline__ void Run() {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      const WorkTile& work = shared_.work_tiles.Read(count);
      if (work.key_tiles == 0) break;
      Attend(work, shared_.queries.At(count));
    }
  }

 private:
  static constexpr int kKeys = Layout::kKeys;
  static constexpr int kFeatures = Layout::kValueDim / kConsumerGroups;
  static constexpr int kFirstFeature = kLeads ? 0 : kFeatures;
  using Weights = uint32_t[kKeys / 16][4];
  using Output = float[Layout::kThreadOutputs];
  using HalfTile = Tile<Layout::kRows, 2 * kFeatures>;

  __device__ __forceinline__ void Attend(const WorkTile& work, PipelineState queries) {
    const int tiles = __shfl_sync(kAllLanes, work.key_tiles, 0);
    const int split_tiles = __shfl_sync(kAllLanes, work.split_tiles, 0);
    Mask mask;
    mask.Begin(job_, work, row_);
    shared_.queries.WaitUntilFull(queries);
#pragma unroll 1
    for (int tile = 0;;) {
      const int end = min(tile + split_tiles, tiles);
      RowSoftmax softmax;
      Output out;
      Zero(out);
#pragma unroll 1
      for (; tile < end; ++tile)
        AttendTile(work, work.first_key + tile * kKeys, mask, softmax, out);
      HandOver(softmax);
      const SplitEnds ends{end <= split_tiles, end == tiles};
      // The queries are no longer needed. Their tile stages the output, if there is any.
      const bool parallel = work.parallel.splits > 0;
      if (parallel) shared_.queries.Release(queries);
      if (EndSplit<Layout>(launch_, work, ends, row_, kFirstFeature, total_, softmax, out)) {
        const HalfTile staging =
            HalfTile{shared_.Queries(queries).address + (kLeads ? 0 : HalfTile::kBytes)}.From(row_);
        StageRows<T>(staging, out, FinishRows(job_, work, row_, softmax, kLeads));
        CopyRowsOut(job_, work, row_, staging, kFirstFeature);
        ptx::FenceAsyncProxy();
      }
      __syncwarp();
      if (!ends.last) continue;
      if (!parallel) shared_.queries.Release(queries);
      return;
    }
  }

  __device__ __forceinline__ void AttendTile(const WorkTile& work, int key, const Mask& mask,
                                             RowSoftmax& softmax, Output& out) {
    const PipelineState at = shared_.keys.At(use_++);
    const uint32_t base = Layout::kMla ? base_ : Varying(base_, use_);
    const typename Layout::KeyTile keys{base + Layout::KeyOffset(at)};
    Weights weights;
    float2 factors;
    if (kLeads || Layout::kMla) shared_.keys.WaitUntilFull(at);
    if constexpr (kLeads) {
      float scores[kKeys / 2];
      StartScores<T>(scores, typename Layout::QueryTile{Varying(base_, use_)}, keys);
      ptx::WgmmaWait<0>();
      ptx::FenceRegisters(scores);
      if (!Layout::kMla) shared_.keys.ReleaseToCluster(at, cluster_size_);
      mask.Apply(job_, work, row_, key, scores);
      factors = softmax.Take(scores, job_.scores.scale_log2);
      PackWeights<T>(weights, scores);
    }
    HandOver(weights, factors);
    Rescale(out, factors);
    ptx::FenceRegisters(out);
    if constexpr (Layout::kMla) {
      StartOutput<T>(out, weights, keys, true, kFirstFeature);
    } else {
      shared_.values.WaitUntilFull(at);
      StartOutput<T>(out, weights, typename Layout::ValueTile{base + Layout::ValueOffset(at)}, true,
                     kFirstFeature);
    }
    ptx::WgmmaWait<0>();
    ptx::FenceRegisters(out);
    (Layout::kMla ? shared_.keys : shared_.values).ReleaseToCluster(at, cluster_size_);
  }

  // From each thread of the first warpgroup to its twin in the second. `visit` calls its argument
  // with each value and its place in shared memory.
  template <class Visit>
  __device__ __forceinline__ void HandOver(Visit visit) {
    Pipeline<1>& pipeline = shared_.handed;
    const PipelineState at = pipeline.At(handed_++);
    if constexpr (kLeads) {
      pipeline.WaitUntilEmpty(at);
      visit([](const auto& value, auto& place) { place = value; });
      pipeline.Commit(at);
    } else {
      pipeline.WaitUntilFull(at);
      visit([](auto& value, const auto& place) { value = place; });
      pipeline.Release(at);
    }
  }

  __device__ __forceinline__ void HandOver(Weights& weights, float2& factors) {
    HandOver([&](auto pass) {
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        uint32_t (&four)[4] = weights[step];
        uint4 word = kLeads ? uint4{four[0], four[1], four[2], four[3]} : uint4{};
        pass(word, Twinned<uint4>(step));
        four[0] = word.x, four[1] = word.y, four[2] = word.z, four[3] = word.w;
      }
      pass(factors, shared_.factors[threadIdx.x % kGroupThreads]);
    });
  }

  __device__ __forceinline__ void HandOver(RowSoftmax& softmax) {
    HandOver([&](auto pass) { pass(softmax, Twinned<RowSoftmax>(0)); });
  }

  template <class Word>
  __device__ __forceinline__ Word& Twinned(int index) const {
    return ptx::Shared<Word>(shared_.Staging(0).address +
                             (index * kGroupThreads + threadIdx.x % kGroupThreads) * sizeof(Word));
  }

  const PrefillJob& launch_;
  const AttentionJob& job_;
  const int cluster_size_;
  Layout& shared_;
  SerialTotal<Layout::kThreadOutputs>& total_;
  const int row_;  // the warp's first
  const uint32_t base_;
  uint32_t use_ = 0;  // tiles
  uint32_t handed_ = 0;
};

}  // namespace ropewalk::cuda::prefill
