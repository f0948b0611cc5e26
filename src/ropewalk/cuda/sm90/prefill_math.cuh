// A warpgroup of the Hopper prefill kernel that computes 64 rows.
//
// A step starts the scores of one tile and the output of the tile before, then does the softmax
// while the tensor cores work. The steps run on across items, so the pipeline never drains, and the
// two warpgroups take turns to start theirs.
#pragma once

#include "ropewalk/cuda/sm90/piece_results.cuh"
#include "ropewalk/cuda/sm90/products.cuh"

namespace ropewalk::cuda::sm90 {

template <class T, class Layout>
class PrefillMath {
 public:
  __device__ __forceinline__ PrefillMath(const PrefillJob& launch, Layout& shared, int warp)
      : launch_(launch),
        job_(launch.job),
        team_(launch.queue.team),
        shared_(shared),
        warp_(warp),
        base_(DescriptorBase(ptx::SharedAddress(&shared))) {}

  __device__ __forceinline__ void Run() {
    const PrefillItem* item = &shared_.items.Read(count_);
    if (item->key_tiles == 0) return;
    if (Group() == 1) PassTurn();
    const PrefillItem* previous = nullptr;
    RowSoftmax finished;
    Zero(out_);
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i / 4][i % 4] = 0;
    // All kinds of step share this code, which then fits the instruction cache.
#pragma unroll 1
    for (bool begins_piece = true;;) {
      if (begins_piece) BeginPiece(*item, item != previous);
      TakeTurn();
      StartScores();
      if (use_ > 0) {
        StartOutput();
      } else {  // an empty group, so that the wait below holds
        ptx::BeginProducts();
        ptx::CommitProducts();
      }
      PassTurn();
      ptx::WaitProducts<1>();
      EndScores();
      mask_.Apply(job_, *item, 16 * warp_, key_, scores_);
      if (begins_piece || !TryToWeigh()) {
        const float2 factors = softmax_.Take(scores_, job_.scores.unit);
        ptx::Pin(scores_);
        FinishOutput(begins_piece && previous);
        PackWeights<T>(weights_, scores_);
        ptx::Pin(weights_);
        if (!begins_piece) {
          Rescale(out_, factors);
        } else if (previous) {
          Finish(*previous, previous != item, finished);
        }
      }
      ++use_;
      has_output_ = !begins_piece;
      begins_piece = (key_ += kKeys) == end_key_;
      if (!begins_piece) continue;
      previous = item;
      finished = softmax_;
      if (!ends_item_) continue;
      item = &shared_.items.Read(++count_);
      if (item->key_tiles == 0) break;
    }
    TakeTurn();
    StartOutput();
    if (Group() == 0) PassTurn();
    ptx::WaitProducts<0>();
    ptx::Pin(out_);
    Finish(*previous, true, finished);
    ptx::WaitBoxesRead();
  }

 private:
  static constexpr int kKeys = Layout::kKeys;

  __device__ __forceinline__ RingPlace QueryPlace() const { return shared_.queries.At(count_); }
  __device__ __forceinline__ RingPlace KvPlace(uint32_t use) const { return shared_.keys.At(use); }
  __device__ __forceinline__ int Group() const { return warp_ / 4; }
  __device__ __forceinline__ void TakeTurn() const {
    ptx::SyncNamed(1 + Group(), 2 * kGroupThreads);
  }
  __device__ __forceinline__ void PassTurn() const {
    ptx::ArriveNamed(2 - Group(), 2 * kGroupThreads);
  }

  __device__ __forceinline__ void BeginPiece(const PrefillItem& item, bool begins_item) {
    const int key = begins_item || !Layout::kCuts ? item.first_key : key_;
    const int item_end = item.first_key + item.key_tiles * kKeys;
    key_ = __shfl_sync(kAllLanes, key, 0);
    end_key_ = __shfl_sync(
        kAllLanes, Layout::kCuts ? min(key + item.piece_tiles * kKeys, item_end) : item_end, 0);
    ends_item_ = !Layout::kCuts || __all_sync(kAllLanes, end_key_ == item_end);
    mask_.Begin(job_, item, 16 * warp_);
    softmax_ = {};
    shared_.queries.WaitUntilFull(QueryPlace());
  }

  __device__ __forceinline__ void StartScores() {
    shared_.keys.WaitUntilFull(KvPlace(use_));
    ptx::Pin(out_);
    const typename Layout::QueryTile queries{Varying(base_, use_) +
                                             Layout::QueryOffset(QueryPlace())};
    sm90::StartScores<T>(scores_, queries.From(64 * Group()),
                         typename Layout::KeyTile{base_ + Layout::KeyOffset(KvPlace(use_))});
  }

  __device__ __forceinline__ void StartOutput() {
    shared_.values.WaitUntilFull(KvPlace(use_ - 1));
    sm90::StartOutput<T>(out_, weights_,
                         typename Layout::ValueTile{base_ + Layout::ValueOffset(KvPlace(use_ - 1))},
                         has_output_);
  }

  __device__ __forceinline__ void EndScores() {
    ptx::Pin(scores_);
    shared_.keys.ReleaseToTeam(KvPlace(use_), team_);
    if (key_ + kKeys == end_key_ && ends_item_) shared_.queries.Release(QueryPlace());
  }

  // The short way, with no search for the top score. It leaves the scores as they are, in case it
  // fails.
  __device__ __forceinline__ bool TryToWeigh() {
    // These are weighed while the tensor cores still read the old weights.
    constexpr int kEarly = kKeys / 32;
    RowSoftmax::Tally tally = softmax_.Attempt(job_.scores.unit);
    const auto weigh_pair = [&](int i) {
      const float low = tally.Weigh(scores_[2 * i], 2 * i);
      return Pack<T>(low, tally.Weigh(scores_[2 * i + 1], 2 * i + 1));
    };
    uint32_t early[kEarly][4];
#pragma unroll
    for (int i = 0; i < 4 * kEarly; ++i) early[i / 4][i % 4] = weigh_pair(i);
    ptx::Pin(early);
    FinishOutput(true);
    // ptxas would drop a plain copy, and then make the products wait for each other.
    const uint32_t zero = team_ >> 2;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights_[i / 4][i % 4] = i < 4 * kEarly ? early[i / 4][i % 4] | zero : weigh_pair(i);
    ptx::Pin(weights_);
    return softmax_.Accept(tally);
  }

  __device__ __forceinline__ void FinishOutput(bool release) {
    // This barrier has passed already, but its loop stops ptxas from waiting before the softmax.
    shared_.tiles_free.Wait(0);
    ptx::WaitProducts<0>();
    ptx::Pin(out_);
    ptx::Pin(weights_);
    if (release) shared_.values.ReleaseToTeam(KvPlace(use_ - 1), team_);
  }

  __device__ __forceinline__ void Finish(const PrefillItem& item, bool last_piece,
                                         RowSoftmax softmax) {
    const PieceEnds ends{!has_total_, last_piece};
    has_total_ = !last_piece;
    if (EndPiece<Layout>(launch_, item, ends, 16 * warp_, 0, softmax, out_)) Write(item, softmax);
    // Without it ptxas doubts that the lanes agree, and spills the counters of the main loop.
    __syncwarp();
  }

  __device__ __forceinline__ void Write(const PrefillItem& item, const RowSoftmax& softmax) {
    const auto staging = shared_.Staging(warp_);
    const int row = 16 * warp_;
    const float2 factors = FinishRows(job_, item, row, softmax);
    const bool boxed = launch_.out.box_rows > 0 && item.first_row + row + 16 <= item.end_row;
#pragma unroll
    for (int first = 0; first < Layout::kValueDim; first += 64 * staging.kPanels) {
      ptx::WaitBoxesRead();
      __syncwarp();
      ptx::Pin(out_);
      StageRows<T>(staging, out_ + first / 2, factors);
      if (!boxed) {
        CopyRowsOut(job_, item, row, staging, first);
        continue;
      }
      ptx::FenceAsyncProxy();
      __syncwarp();
      const PackedRow to = Unpack(job_, item.entry, item.kv_head, item.first_row + row);
      if (!ptx::ElectOne()) continue;
#pragma unroll
      for (int panel = 0; panel < staging.kPanels; ++panel) {
        ptx::StoreBox(launch_.out.map, {first + 64 * panel, to.head, to.token, 0},
                      staging.address + panel * staging.kPanelBytes);
      }
    }
  }

  const PrefillJob& launch_;
  const AttentionJob& job_;
  const int team_;
  Layout& shared_;
  const int warp_;  // among the math warps
  const uint32_t base_;
  uint32_t count_ = 0;  // items
  uint32_t use_ = 0;    // tiles
  int key_, end_key_;   // of the piece
  bool ends_item_;
  bool has_output_ = false;  // for the piece that `weights_` belong to
  bool has_total_ = false;   // of earlier pieces, in the block's strips
  RowMask<kKeys> mask_;
  RowSoftmax softmax_;
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 16][4];
  float out_[Layout::kThreadOutputs];
};

}  // namespace ropewalk::cuda::sm90
