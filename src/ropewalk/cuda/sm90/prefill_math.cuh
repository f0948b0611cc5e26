// A warpgroup of the Hopper prefill kernel that computes 64 rows.
//
// A step starts the scores of one tile and the output of the tile before, then does the softmax
// while the tensor cores work. The steps run on across items, so the pipeline never drains, and the
// two warpgroups take turns to start theirs.
#pragma once

#include "ropewalk/cuda/ptx/wgmma.cuh"
#include "ropewalk/cuda/sm90/prefill_layout.cuh"

namespace ropewalk::cuda::sm90 {

template <class T, class Layout>
class PrefillMath {
 public:
  __device__ __forceinline__ PrefillMath(const PrefillJob& launch, Layout& shared, int warp)
      : job_(launch.job), team_(launch.team), shared_(shared), warp_(warp),
        base_(__shfl_sync(kAllLanes, ptx::SharedAddress(&shared) & 0x3ffff, 0)) {}

  __device__ __forceinline__ void Run() {
    const PrefillItem* item = &shared_.items.Read(count_);
    if (item->key_tiles == 0) return;
    Zero(out_);
    if (Group() == 1) PassTurn();
    BeginItem(*item);
    TakeTurn();
    StartScores();
    PassTurn();
    ptx::WaitProducts<0>();
    Weigh(*item);
    PackWeights<T>(weights_, scores_);
    while (true) {
#pragma unroll 1
      while (key_ != end_key_) {
        StartStep();
        const float2 factors = Weigh(*item);
        FinishOutput();
        Rescale(out_, factors);
        PackWeights<T>(weights_, scores_);
      }
      const PrefillItem* next = &shared_.items.Read(++count_);
      if (next->key_tiles == 0) break;
      const RowSoftmax finished = softmax_;
      BeginItem(*next);
      StartStep();
      Weigh(*next);
      FinishOutput();
      PackWeights<T>(weights_, scores_);
      Write(*item, finished);
      Zero(out_);
      item = next;
    }
    TakeTurn();
    ptx::BeginProducts();
    StartOutput(use_ - 1);
    if (Group() == 0) PassTurn();
    ptx::WaitProducts<0>();
    ptx::Pin(out_);
    Write(*item, softmax_);
  }

 private:
  static constexpr int kKeys = Layout::kKeys;
  static constexpr int kKeySteps = Layout::kKeyDim / 16;

  __device__ __forceinline__ int Group() const { return warp_ / 4; }
#ifdef V_NOTURN
  __device__ __forceinline__ void TakeTurn() const {}
  __device__ __forceinline__ void PassTurn() const {}
#else
  __device__ __forceinline__ void TakeTurn() const { ptx::SyncNamed(1 + Group(), 2 * kGroupThreads); }
  __device__ __forceinline__ void PassTurn() const { ptx::ArriveNamed(2 - Group(), 2 * kGroupThreads); }
#endif

  __device__ __forceinline__ void BeginItem(const PrefillItem& item) {
    key_ = __shfl_sync(kAllLanes, item.first_key, 0);
    end_key_ = key_ + __shfl_sync(kAllLanes, item.key_tiles, 0) * kKeys;
    mask_.Begin(job_, item, 16 * warp_);
    softmax_ = {};
    shared_.queries.WaitUntilFull(count_);
    if constexpr (Layout::kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        ptx::LoadMatrices(queries_[step], shared_.Queries(count_).Chunk(16 * warp_ + Lane() % 16, 2 * step + Lane() / 16));
      }
      ptx::Pin(queries_);
      __syncwarp();
      shared_.queries.Release(count_);
    }
  }

  __device__ __forceinline__ void StartStep() {
    TakeTurn();
    StartScores();
    StartOutput(use_ - 1);
    PassTurn();
    ptx::WaitProducts<1>();
  }

  template <int kStep = 0>
  __device__ __forceinline__ void MultiplyKeys(ptx::MatrixDescriptor queries, ptx::MatrixDescriptor keys) {
    const uint64_t b = keys.At(kStep / 4 * Layout::KeyTile::kPanelBytes + kStep % 4 * 32);
    if constexpr (Layout::kQueriesInRegisters) {
      ptx::Wgmma<T, kKeys, (kStep > 0), false>(scores_, queries_[kStep], b);
    } else {
      ptx::Wgmma<T, kKeys, (kStep > 0), false>(scores_, queries.At(kStep / 4 * Layout::QueryTile::kPanelBytes + kStep % 4 * 32), b);
    }
    if constexpr (kStep + 1 < kKeySteps) MultiplyKeys<kStep + 1>(queries, keys);
  }

  __device__ __forceinline__ void StartScores() {
    shared_.keys.WaitUntilFull(use_);
    ptx::Forget(scores_);
    ptx::Pin(out_);
    ptx::BeginProducts();
    MultiplyKeys(ptx::MatrixDescriptor(base_ + Layout::QueryOffset(count_) + 64 * Group() * kPanelWidth), ptx::MatrixDescriptor(base_ + Layout::KeyOffset(use_)));
    ptx::CommitProducts();
  }

  __device__ __forceinline__ void StartOutput(uint32_t use) {
    constexpr int kWidth = Min(Layout::kValueDim, 128);
    constexpr int kPanelBytes = Layout::ValueTile::kPanelBytes;
    shared_.values.WaitUntilFull(use);
    ptx::BeginProducts();
    const ptx::MatrixDescriptor values(base_ + Layout::ValueOffset(use), kPanelBytes);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int feature = 0; feature < Layout::kValueDim; feature += kWidth) {
        ptx::Wgmma<T, kWidth, true, true>(out_ + feature / 2, weights_[step], values.At(feature / 64 * kPanelBytes + step * 16 * kPanelWidth));
      }
    }
    ptx::CommitProducts();
  }

  // Turns the finished scores into weights, and moves on to the next tile.
  __device__ __forceinline__ float2 Weigh(const PrefillItem& item) {
    ptx::Pin(scores_);
    shared_.keys.ReleaseToTeam(use_++, team_);
    if (!Layout::kQueriesInRegisters && key_ + kKeys == end_key_) shared_.queries.Release(count_);
    mask_.Apply(job_, item, 16 * warp_, key_, scores_);
    key_ += kKeys;
    const float2 factors = softmax_.Take(scores_, job_.scores.unit);
    ptx::Pin(scores_);
    return factors;
  }

  __device__ __forceinline__ void FinishOutput() {
    // This barrier has passed already, but its loop stops ptxas from waiting before the softmax.
#ifndef V_NOFENCE
    shared_.values.WaitUntilFull(use_ - 2);
#endif
    ptx::WaitProducts<0>();
    ptx::Pin(out_);
    ptx::Pin(weights_);
    shared_.values.ReleaseToTeam(use_ - 2, team_);
  }

  __device__ __forceinline__ void Write(const PrefillItem& item, const RowSoftmax& softmax) {
    WriteRows<T>(job_, item, 16 * warp_, softmax, out_, {ptx::SharedAddress(shared_.staging_tiles[warp_])});
  }

  const AttentionJob& job_;
  const int team_;
  Layout& shared_;
  const int warp_;  // among the math warps
  const uint32_t base_;  // of shared memory, in a form that the compiler keeps in a uniform register
  uint32_t count_ = 0;  // items
  uint32_t use_ = 0;  // tiles
  int key_, end_key_;
  RowMask<kKeys> mask_;
  RowSoftmax softmax_;
  uint32_t queries_[kKeySteps][4];
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 16][4];
  float out_[Layout::kValueDim / 2];
};

}  // namespace ropewalk::cuda::sm90
