// A consumer warpgroup of the Hopper prefill, which owns 64 rows. It uses both overlaps of
// FlashAttention-3. Within a warpgroup, a step issues Q K^T for one tile and P V for the tile
// before, then does the online softmax while they run. Between the two warpgroups, a ping-pong
// barrier orders their GEMMs. The steps run on across work tiles, so the pipeline never drains.
#pragma once

#include "ropewalk/cuda/attention/prefill/gemms_sm90.cuh"
#include "ropewalk/cuda/attention/prefill/partials.cuh"

namespace ropewalk::cuda::prefill {

template <class T, class Layout>
class HopperConsumer {
 public:
  __device__ __forceinline__ HopperConsumer(const PrefillJob& launch, Layout& shared, int warp,
                                            SerialTotal<Layout::kThreadOutputs>& total)
      : launch_(launch),
        job_(launch.job),
        cluster_size_(launch.scheduler.cluster_size),
        shared_(shared),
        warp_(warp),
        total_(total),
        base_(DescriptorBase(ptx::SharedAddress(&shared))) {}

  __device__ __forceinline__ void Run() {
    if (Group() == 1) PingPongArrive();
#pragma unroll 1
    for (;;) {
      const WorkTile& work = shared_.work_tiles.Read(count_);
      if (__all_sync(kAllLanes, work.key_tiles == 0)) break;
      if (Likely(HasRows(work))) {
        AttendFrom(&work);
      } else {
        Skip(work);
      }
    }
    PingPongWait();
    if (Group() == 0) PingPongArrive();
    ptx::TmaStoreWaitRead();
  }

 private:
  static constexpr int kKeys = Layout::kKeys;
  using Value = Layout::template Value<T>;

  __device__ __forceinline__ bool HasRows(const WorkTile& work) const {
    return __all_sync(kAllLanes,
                      work.key_tiles > 0 && work.first_row + 64 * Group() < work.end_row);
  }

  // Leaves the tensor cores to the other warpgroup.
  __device__ __forceinline__ void Skip(const WorkTile& work) {
    shared_.queries.WaitUntilFull(QueryState());
#pragma unroll 1
    for (int left = __shfl_sync(kAllLanes, work.key_tiles, 0); left > 0; --left, ++use_) {
      PingPongWait();
      PingPongArrive();
      shared_.keys.WaitUntilFull(KvState(use_));
      shared_.keys.ReleaseToCluster(KvState(use_), cluster_size_);
      shared_.values.WaitUntilFull(KvState(use_));
      shared_.values.ReleaseToCluster(KvState(use_), cluster_size_);
    }
    shared_.queries.Release(QueryState());
    ++count_;
  }

  // Up to the next work tile that has no rows for this warpgroup.
  __device__ __forceinline__ void AttendFrom(const WorkTile* work) {
    first_use_ = use_;
    const WorkTile* previous = nullptr;
    RowSoftmax finished;
    Zero(out_);
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i / 4][i % 4] = 0;
    // All kinds of step share this code, which then fits the instruction cache.
#pragma unroll 1
    for (bool begins_split = true;;) {
      if (begins_split) BeginSplit(*work, work != previous);
      FenceGathers(true);
      PingPongWait();
      StartScores();
      if (use_ > first_use_) {
        StartOutput();
      } else {  // an empty group, so that the wait below holds
        ptx::WgmmaFence();
        ptx::WgmmaCommit();
      }
      PingPongArrive();
      ptx::WgmmaWait<1>();
      EndScores();
      // TryToWeigh caps as it goes, which hides the tanh, but then cannot take a mask.
      const bool tries = !begins_split && (!Layout::kAlwaysCapped || mask_.IsClear(key_));
      if (!Layout::kAlwaysCapped) mask_.Apply(job_, *work, 16 * warp_, key_, scores_);
      if (!tries || !TryToWeigh()) {
        if (Layout::kAlwaysCapped) mask_.Apply(job_, *work, 16 * warp_, key_, scores_);
        const float2 factors = softmax_.Take(scores_, job_.scores.scale_log2);
        ptx::FenceRegisters(scores_);
        FinishOutput(begins_split ? previous != nullptr : !tries);
        PackWeights<Value>(weights_, scores_);
        ptx::FenceRegisters(weights_);
        if (!begins_split) {
          Rescale(out_, factors);
        } else if (previous) {
          Finish(*previous, previous != work, finished);
        }
      }
      ++use_;
      has_output_ = !begins_split;
      begins_split = (key_ += kKeys) == end_key_;
      if (!begins_split) continue;
      previous = work;
      finished = softmax_;
      if (!ends_work_) continue;
      work = &shared_.work_tiles.Read(++count_);
      if (!HasRows(*work)) break;
    }
    FenceGathers(false);
    StartOutput();
    ptx::WgmmaWait<0>();
    ptx::FenceRegisters(out_);
    shared_.values.ReleaseToCluster(KvState(use_ - 1), cluster_size_);
    Finish(*previous, true, finished);
  }

  __device__ __forceinline__ PipelineState QueryState() const { return shared_.queries.At(count_); }
  __device__ __forceinline__ PipelineState KvState(uint32_t use) const {
    return shared_.keys.At(use);
  }
  __device__ __forceinline__ int Group() const { return warp_ / 4; }
  __device__ __forceinline__ void PingPongWait() const {
    ptx::SyncNamed(1 + Group(), 2 * kGroupThreads);
  }
  __device__ __forceinline__ void PingPongArrive() const {
    ptx::ArriveNamed(2 - Group(), 2 * kGroupThreads);
  }

  __device__ __forceinline__ void BeginSplit(const WorkTile& work, bool begins_work) {
    const int key = begins_work || !Layout::kSplitKv ? work.first_key : key_;
    const int work_end = work.first_key + work.key_tiles * kKeys;
    key_ = __shfl_sync(kAllLanes, key, 0);
    end_key_ = __shfl_sync(
        kAllLanes, Layout::kSplitKv ? min(key + work.split_tiles * kKeys, work_end) : work_end, 0);
    ends_work_ = !Layout::kSplitKv || __all_sync(kAllLanes, end_key_ == work_end);
    mask_.Begin(job_, work, 16 * warp_);
    softmax_ = {};
    shared_.queries.WaitUntilFull(QueryState());
  }

  __device__ __forceinline__ void FenceGathers(bool with_keys) {
    if (!Layout::ConsumersFence(launch_)) return;
    if (with_keys) shared_.keys.WaitUntilFull(KvState(use_));
    if (use_ > first_use_) shared_.values.WaitUntilFull(KvState(use_ - 1));
    ptx::FenceAsyncProxy();
  }

  __device__ __forceinline__ void StartScores() {
    shared_.keys.WaitUntilFull(KvState(use_));
    ptx::FenceRegisters(out_);
    const typename Layout::QueryTile queries{Varying(base_, use_) +
                                             Layout::QueryOffset(QueryState())};
    prefill::StartScores<T>(scores_, queries.From(64 * Group()),
                            typename Layout::KeyTile{base_ + Layout::KeyOffset(KvState(use_))});
  }

  __device__ __forceinline__ void StartOutput() {
    shared_.values.WaitUntilFull(KvState(use_ - 1));
    prefill::StartOutput<Value>(
        out_, weights_, typename Layout::ValueTile{base_ + Layout::ValueOffset(KvState(use_ - 1))},
        has_output_);
  }

  __device__ __forceinline__ void EndScores() {
    ptx::FenceRegisters(scores_);
    shared_.keys.ReleaseToCluster(KvState(use_), cluster_size_);
    if (key_ + kKeys == end_key_ && ends_work_) shared_.queries.Release(QueryState());
  }

  // Skips the search for the row maximum. It leaves the scores as they are, in case a weight turns
  // out too large.
  __device__ __forceinline__ bool TryToWeigh() {
    // These are weighed while the tensor cores still read the old weights.
    constexpr int kEarly = kKeys / 32;
    RowSoftmax::TileSums tile_sums = softmax_.Attempt(job_.scores.scale_log2);
    const auto weigh = [&](int i) {
      const float dot = scores_[i];
      return tile_sums.Weigh(Layout::kAlwaysCapped ? Capped<T>(dot, job_.scores.factor) : dot, i);
    };
    const auto weigh_pair = [&](int i) {
      const float low = weigh(2 * i);
      return Pack<Value>(low, weigh(2 * i + 1));
    };
    uint32_t early[kEarly][4];
#pragma unroll
    for (int i = 0; i < 4 * kEarly; ++i) early[i / 4][i % 4] = weigh_pair(i);
    ptx::FenceRegisters(early);
    FinishOutput(true);
    // ptxas would drop a plain copy, and then make the products wait for each other.
    const uint32_t zero = cluster_size_ >> 2;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights_[i / 4][i % 4] = i < 4 * kEarly ? early[i / 4][i % 4] | zero : weigh_pair(i);
    ptx::FenceRegisters(weights_);
    return softmax_.Accept(tile_sums);
  }

  __device__ __forceinline__ void FinishOutput(bool release) {
    // This barrier has passed already, but its loop stops ptxas from waiting before the softmax.
    shared_.tiles_free.Wait(0);
    ptx::WgmmaWait<0>();
    ptx::FenceRegisters(out_);
    ptx::FenceRegisters(weights_);
    if (release) shared_.values.ReleaseToCluster(KvState(use_ - 1), cluster_size_);
  }

  __device__ __forceinline__ void Finish(const WorkTile& work, bool last_split,
                                         RowSoftmax softmax) {
    const SplitEnds ends{!has_total_, last_split};
    has_total_ = !last_split;
    if (EndSplit<Layout>(launch_, work, ends, 16 * warp_, 0, total_, softmax, out_))
      Write(work, softmax);
    // Without it ptxas doubts that the lanes agree, and spills the counters of the main loop.
    __syncwarp();
  }

  __device__ __forceinline__ void Write(const WorkTile& work, const RowSoftmax& softmax) {
    const auto staging = shared_.Staging(warp_);
    const int row = 16 * warp_;
    const float2 factors = FinishRows(job_, work, row, softmax);
    const bool by_tma = launch_.out.box_rows > 0 && work.first_row + row + 16 <= work.end_row;
#pragma unroll
    for (int first = 0; first < Layout::kValueDim; first += 64 * staging.kPanels) {
      ptx::TmaStoreWaitRead();
      __syncwarp();
      ptx::FenceRegisters(out_);
      StageRows<T>(staging, out_ + first / 2, factors);
      if (!by_tma) {
        CopyRowsOut(job_, work, row, staging, first);
        continue;
      }
      ptx::FenceAsyncProxy();
      __syncwarp();
      const PackedRow to = Unpack(job_, work.sequence, work.kv_head, work.first_row + row);
      if (!ptx::ElectOne()) continue;
#pragma unroll
      for (int panel = 0; panel < staging.kPanels; ++panel) {
        ptx::TmaStore(launch_.out.map, BoxAt(job_.params, work.sequence, to, first + 64 * panel),
                      staging.address + panel * staging.kPanelBytes);
      }
    }
  }

  const PrefillJob& launch_;
  const AttentionJob& job_;
  const int cluster_size_;
  Layout& shared_;
  const int warp_;  // among the consumer warps
  SerialTotal<Layout::kThreadOutputs>& total_;
  const uint32_t base_;
  uint32_t count_ = 0;  // work tiles
  uint32_t use_ = 0;    // tiles
  uint32_t first_use_;  // since the pipeline was last drained
  int key_, end_key_;   // of the split
  bool ends_work_;
  bool has_output_ = false;  // for the split that `weights_` belong to
  bool has_total_ = false;   // of earlier splits
  RowMask<T, Layout> mask_;
  RowSoftmax softmax_;
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 16][4];
  float out_[Layout::kThreadOutputs];
};

}  // namespace ropewalk::cuda::prefill
