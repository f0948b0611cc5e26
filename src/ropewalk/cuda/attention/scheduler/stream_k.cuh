// The decode kernel's stream-K scheduler, which works on the GPU from the index arrays alone.
//
// A unit is one KV head of one sequence, for one tile of packed rows. Its keys are partitioned into
// splits by the sequence's own sizes, and its result is always the splits combined from first to
// last. The key tiles of all units are numbered end to end, and each worker takes the splits that
// begin in its equal range of those numbers. So the batch and the grid decide who computes a split,
// but never the arithmetic.
#pragma once

#include "ropewalk/cuda/attention/kv_loader.cuh"

namespace ropewalk::cuda::decode {

inline constexpr int kWarps = 4;  // consumers of a worker
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBandKeys = 16;  // the most that one copy brings
inline constexpr int kBlockRows = 8;
// Bounds a unit's splits times its blocks of rows, and so the scratch that a worker needs.
inline constexpr int kMaxPartialBuffers = 32;

inline constexpr int kFirstWorkerBarrier = 3;

__device__ __forceinline__ int WorkerThread() { return threadIdx.x % kThreads; }
__device__ __forceinline__ int WorkerWarp() { return WorkerThread() / 32; }

// Enough splits for one sequence to fill the GPU; more would only leave more to combine.
ROPEWALK_INLINE int MaxSplitsLog2(const AttentionParams& p, int row_blocks, int64_t tiles) {
  const bool lengthy = tiles > 128;
  if (row_blocks > 2 || (p.qk_dim > kMaxNarrowDim && !lengthy)) return 3;
  return row_blocks == 1 && lengthy && p.num_kv_heads < 8 ? 5 : 4;
}

// The splits of one unit that one worker computes.
struct Segment : KeyTiles {
  int first_row;
  int rows;
  int split_tiles;
  bool foreign;     // an earlier worker began the unit, and finishes it
  int later_tiles;  // of the unit, that later workers compute
  int overrun;      // how far into the next worker's range those begin
  int range_tiles;
  int rank;  // among the workers that have work

  // It takes a tile and a combine, and touches no global memory.
  __device__ __forceinline__ static Segment WithoutRows() {
    Segment segment{};
    segment.key_tiles = segment.split_tiles = segment.later_tiles = segment.range_tiles = 1;
    return segment;
  }
};

// Every method is for a whole warp.
//
// A few workers with one split more than the rest would keep the GPU waiting, while a few with less
// work only leave their bandwidth to the others. So the range is a multiple of the longest split,
// and long splits begin at multiples of their length.
template <int kKeys, int kTileRows, bool kLimitsKeys>
class StreamKScheduler {
 public:
  __device__ __forceinline__ explicit StreamKScheduler(const AttentionJob& job)
      : job_(job), p_(job.params) {}

  __device__ __forceinline__ void Begin(int worker, Divisor workers) {
    int64_t through = 0;
    int64_t padding = 0;
    int longest_split = 0, shortest_split = kMaxCount;
    pads_ = false;
    fingerprint_ = 0;
    ForLanesShare([&](int index) {
      through += Enter(index);
      fingerprint_ = Mix(fingerprint_, at_.sequence);
      if (at_.length == 0) return;
      padding += Padding();
      longest_split = max(longest_split, at_.split_tiles);
      shortest_split = min(shortest_split, at_.split_tiles);
    });
    end_ = 0;
    longest_split = __reduce_max_sync(kAllLanes, longest_split);
    if (longest_split == 0) return;
    // Splits of one length are in step by themselves.
    pads_ = __reduce_min_sync(kAllLanes, shortest_split) < longest_split;
    if (pads_) {
      through += padding;
      if (at_.length > 0) at_.length += Padding();
    }
#pragma unroll 1
    for (int step = 1; step < 32 && step < p_.num_sequences; step *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through, step);
      if (Lane() >= step) through += earlier;
    }
    const int64_t total = __shfl_sync(kAllLanes, through, min(p_.num_sequences, 32) - 1);
    range_tiles_ = total < kMaxCount ? workers.Quotient(static_cast<int>(total) + workers.value - 1)
                                     : total / workers.value + 1;
    range_tiles_ = RoundUp(range_tiles_, longest_split);
    // The workers that have work are spread evenly over the GPU.
    const auto busy = static_cast<int>(range_tiles_ == 1 ? total : CeilDiv(total, range_tiles_));
    rank_ = workers.Quotient(worker * busy);
    if (workers.Quotient((worker + 1) * busy) == rank_) return;
    const int64_t begin = rank_ * range_tiles_;
    end_ = Min(begin + range_tiles_, total);

    const int lane = __ffs(__ballot_sync(kAllLanes, begin < through)) - 1;
    start_ = __shfl_sync(kAllLanes, through - at_.length, lane);
    at_ = at_.OfLane(lane);
    // The index is checked because a speculative schedule reads arrays that may be changing.
#pragma unroll 1
    while (start_ > begin && at_.sequence.index > 0) start_ -= Enter(at_.sequence.index - 1);
    unit_start_ = FirstUnitStart();
    const int64_t offset = Max<int64_t>(begin - unit_start_, 0);
    const int row_tiles = RowTiles();
    const int unit =
        min(static_cast<int>(offset / at_.unit_length), p_.num_kv_heads * row_tiles - 1);
    unit_start_ += int64_t{unit} * at_.unit_length;
    kv_head_ = row_tiles == 1 ? unit : unit / row_tiles;
    first_row_ = (unit - kv_head_ * row_tiles) * kTileRows;
    tile_ = SplitFrom(begin - unit_start_);
  }

  __device__ __forceinline__ Segment Next() {
    if (end_ == 0 || (tile_ == at_.tiles && !NextUnit()) || unit_start_ + tile_ >= end_) return {};
    const int first = tile_;
    tile_ = SplitFrom(end_ - unit_start_);
    const Sequence& sequence = at_.sequence;
    return {{sequence, kv_head_, AlignKeyDown<kBandKeys>(sequence, at_.keys.begin) + first * kKeys,
             tile_ - first, at_.keys},
            first_row_,
            min(kTileRows, PackedRows(job_, sequence) - first_row_),
            at_.split_tiles,
            first > 0,
            at_.tiles - tile_,
            static_cast<int>(unit_start_ + tile_ - end_),
            static_cast<int>(Min<int64_t>(range_tiles_, kMaxCount)),
            rank_};
  }

  // Whether this lane's sequences are still those that Begin saw.
  __device__ __forceinline__ bool IsCurrent() const {
    uint64_t fingerprint = 0;
    ForLanesShare([&](int index) { fingerprint = Mix(fingerprint, SequenceOf(p_, index)); });
    return fingerprint == fingerprint_;
  }

 private:
  // Lengths count key tiles.
  struct Layout {
    Sequence sequence;
    KeyRange keys;
    int tiles;  // of a unit
    int split_tiles;
    int unit_length;  // whole splits
    int64_t length;   // 0 for a sequence of the prefill

    __device__ __forceinline__ Layout OfLane(int lane) const {
      const auto get = [lane](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      return {FromLane(sequence, lane),
              {get(keys.begin), get(keys.end)},
              get(tiles),
              get(split_tiles),
              get(unit_length),
              get(length)};
    }
  };

  template <class Count>
  __device__ __forceinline__ static Count RoundUp(Count count, int size) {
    return (size & size - 1) == 0 ? count + size - 1 & -Count{size}
                                  : CeilDiv<Count>(count, size) * size;
  }

  template <class Visit>
  __device__ __forceinline__ void ForLanesShare(Visit visit) const {
    const int share = CeilDiv<uint32_t>(p_.num_sequences, 32);
    const int end = min((Lane() + 1) * share, p_.num_sequences);
#pragma unroll 1
    for (int index = Lane() * share; index < end; ++index) visit(index);
  }

  // A change to one pair of numbers always shows; several hide each other once in 2^64.
  __device__ __forceinline__ static uint64_t Mix(uint64_t hash, const Sequence& sequence) {
    const auto add = [&hash](uint32_t high, uint32_t low) {
      hash = (hash ^ (uint64_t{high} << 32 | low)) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    };
    add(sequence.queries.begin, sequence.queries.size);
    add(sequence.keys.begin, sequence.keys.size);
    add(sequence.keys.sink_tokens, sequence.keys.gap);
    return hash;
  }

  // The room that a sequence needs to begin at a multiple of its splits' length.
  __device__ __forceinline__ int Padding() const {
    return at_.split_tiles >= 4 && at_.sequence.index > 0 ? at_.split_tiles : 0;
  }
  __device__ __forceinline__ int64_t FirstUnitStart() const {
    return Padding() ? RoundUp(start_, at_.split_tiles) : start_;
  }
  __device__ __forceinline__ int RowTiles() const {
    return CeilDiv<uint32_t>(PackedRows(job_, at_.sequence), kTileRows);
  }

  __device__ __forceinline__ bool IsOurs(const Sequence& sequence) const {
    return sequence.queries.size > 0 &&
           TakesDecodeKernel(job_, sequence.queries.size, kLimitsKeys ? sequence.keys.size : 0);
  }

  __device__ __forceinline__ int64_t Enter(int index) {
    const Sequence sequence = at_.sequence = SequenceOf(p_, index);
    at_.keys = {0, sequence.keys.size};
    const bool ours = IsOurs(sequence);
    if (p_.mask.window > 0 && ours) at_.keys.begin = RowsRange(p_, sequence, 0, 0).begin;
    at_.tiles = max(
        1,
        CeilDiv<uint32_t>(at_.keys.end - AlignKeyDown<kBandKeys>(sequence, at_.keys.begin), kKeys));
    const int blocks = CeilDiv<uint32_t>(min(PackedRows(job_, sequence), kTileRows), kBlockRows);
    at_.split_tiles = (at_.tiles - 1 >> MaxSplitsLog2(p_, blocks, at_.tiles)) + 1;
    at_.unit_length = RoundUp(at_.tiles, at_.split_tiles);
    return at_.length = ours ? int64_t{at_.unit_length} * (p_.num_kv_heads * RowTiles()) +
                                   (pads_ ? Padding() : 0)
                             : 0;
  }

  // The first split that begins at or after `tile`, or the unit's end.
  __device__ __forceinline__ int SplitFrom(int64_t tile) const {
    return min(RoundUp(static_cast<int>(Clamp<int64_t>(tile, 0, at_.tiles)), at_.split_tiles),
               at_.tiles);
  }

  __device__ __forceinline__ bool NextUnit() {
    tile_ = 0;
    unit_start_ += at_.unit_length;
    if ((first_row_ += kTileRows) < PackedRows(job_, at_.sequence)) return true;
    first_row_ = 0;
    if (++kv_head_ < p_.num_kv_heads) return true;
    kv_head_ = 0;
    if ((start_ += at_.length) >= end_) return false;
#pragma unroll 1
    for (int first = at_.sequence.index + 1; first < p_.num_sequences; first += 32) {
      const int index = first + Lane();
      if (const unsigned ours =
              __ballot_sync(kAllLanes, index < p_.num_sequences && IsOurs(SequenceOf(p_, index)))) {
        Enter(first + __ffs(ours) - 1);
        unit_start_ = FirstUnitStart();
        return true;
      }
    }
    return false;
  }

  const AttentionJob& job_;
  const AttentionParams& p_;
  Layout at_ = {};
  uint64_t fingerprint_;  // of this lane's share of the sequences
  bool pads_;
  int rank_, kv_head_, first_row_, tile_;
  int64_t range_tiles_;
  int64_t start_, unit_start_;  // first key tile of the sequence and of the unit
  int64_t end_;                 // of the range; 0 for a worker without work
};

}  // namespace ropewalk::cuda::decode
