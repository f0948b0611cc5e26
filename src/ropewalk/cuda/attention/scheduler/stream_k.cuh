// The decode kernel's stream-K scheduler, which works on the GPU from the index arrays alone.
//
// The key tiles of all units (kv_splits.h) are numbered end to end, and each worker takes the
// splits that begin in its equal range of those numbers. So the batch and the grid decide who
// computes a split, but never the arithmetic.
#pragma once

#include "ropewalk/cuda/attention/scheduler/key_tiles.cuh"

namespace ropewalk::cuda::decode {

inline constexpr int kWarps = 4;  // consumers of a worker
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBandKeys = 16;  // the most that one copy brings
inline constexpr int kBlockRows = 8;

inline constexpr int kFirstWorkerBarrier = 3;

__device__ __forceinline__ int WorkerThread() { return threadIdx.x % kThreads; }
__device__ __forceinline__ int WorkerWarp() { return WorkerThread() / 32; }

// The splits of one unit that one worker computes.
struct Segment : KeyTiles {
  int first_row;
  int rows;
  int split_tiles;
  int first_tile;   // of the unit; if not 0, an earlier worker began the unit and finishes it
  int later_tiles;  // of the unit, that later workers compute
  int overrun;      // how far into the next worker's range those begin
  int range_tiles;
  int rank;  // among the workers that have work

  struct Source {
    int rank, partial;  // the latter is -1 if there is none
  };

  __device__ __forceinline__ bool UnitHas(int split) const {
    return split * split_tiles < first_tile + key_tiles + later_tiles;
  }

  // Who publishes what for one of the unit's later splits.
  __device__ __forceinline__ Source SourceOf(uint32_t split) const {
    const uint32_t later = split * split_tiles - first_tile - key_tiles,
                   past_range = overrun + later;
    const uint32_t own = past_range % range_tiles / split_tiles;
    return {static_cast<int>(rank + 1 + past_range / range_tiles),
            later < later_tiles ? PartialOfSplit(split - own, split) : -1};
  }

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
template <int kKeys, int kTileRows, bool kPlain>
class StreamKScheduler {
 public:
  // For worker number `worker`, with tiles of 2^`rows_log2` rows.
  __device__ __forceinline__ StreamKScheduler(const AttentionJob& job, int worker, Divisor workers,
                                              int rows_log2)
      : job_(job), p_(job.params), worker_(worker), workers_(workers), rows_log2_(rows_log2) {
    Restart();
  }

  __device__ __forceinline__ void Restart() {
    among_ = {0, p_.num_sequences};
    start_ = 0;
  }

  __device__ __forceinline__ Segment Next() {
#pragma unroll 1
    for (;; NextUnit()) {
      if (among_.size > 0) Seek();
      if (start_ >= end_) return {};
      if (at_.length > 0 && tile_ < at_.tiles) break;
    }
    if (unit_start_ + tile_ >= end_) return {};
    const int first = tile_;
    tile_ = SplitFrom(end_ - unit_start_);
    const Sequence& sequence = at_.sequence;
    return {{sequence, kv_head_, AlignKeyDown<kBandKeys>(sequence, at_.keys.begin) + first * kKeys,
             tile_ - first, at_.keys},
            first_row_,
            min(1 << rows_log2_, PackedRows(job_, sequence) - first_row_),
            at_.split_tiles,
            first,
            at_.tiles - tile_,
            static_cast<int>(unit_start_ + tile_ - end_),
            range_tiles_,
            rank_};
  }

  // Whether this lane's sequences are still those that the first Next saw.
  __device__ __forceinline__ bool IsCurrent() const {
    uint64_t fingerprint = 0;
    ForLanesShare({0, p_.num_sequences},
                  [&](int index) { fingerprint = Mix(fingerprint, SequenceOf(p_, index)); });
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

    // The room that the sequence needs to begin at a multiple of its splits' length.
    __device__ __forceinline__ int Padding() const {
      return split_tiles >= 4 && sequence.index > 0 ? split_tiles : 0;
    }
  };

  // A 64-bit division is a long call, after which ptxas doubts that the lanes agree.
  __device__ __forceinline__ static int64_t Quotient(uint64_t count, uint32_t size) {
    int64_t quotient = static_cast<uint32_t>(count) / size;
    if (count >> 32) quotient = __shfl_sync(kAllLanes, count / size, 0);
    return quotient;
  }
  __device__ __forceinline__ static uint32_t RoundUp(uint32_t count, uint32_t size) {
    return (size & size - 1) == 0 ? count + size - 1 & -size : CeilDiv(count, size) * size;
  }

  __device__ __forceinline__ static int ShareOf(Span sequences) {
    return CeilDiv<uint32_t>(sequences.size, 32);
  }
  template <class Visit>
  __device__ __forceinline__ void ForLanesShare(Span sequences, Visit visit) const {
    const int share = ShareOf(sequences), first = sequences.begin + Lane() * share;
    const int end = min(first + share, min(sequences.begin + sequences.size, p_.num_sequences));
#pragma unroll 1
    for (int index = first; index < end; ++index) visit(index);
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

  // The workers that have work are spread evenly over the GPU.
  __device__ __forceinline__ void TakeRange(int64_t total, int longest_split) {
    begin_ = end_ = 0;
    if (longest_split == 0) return;
    range_tiles_ = RoundUp(Quotient(total + workers_.value - 1, workers_.value), longest_split);
    const int busy = Quotient(total + range_tiles_ - 1, range_tiles_);
    rank_ = workers_.Quotient(worker_ * busy);
    begin_ = int64_t{rank_} * range_tiles_;
    if (workers_.Quotient((worker_ + 1) * busy) > rank_) end_ = Min(begin_ + range_tiles_, total);
  }

  // Finds the worker's first split `among_` these sequences. The lanes share them out, and then
  // those of the lane that holds it, until one is left.
  __device__ __forceinline__ void Seek() {
#pragma unroll 1
    while (among_.size > 0) {
      Layout own{};
      int64_t length = 0, padding = 0;
      int longest = 0, shortest_split = kMaxCount;
      uint64_t fingerprint = 0;
      ForLanesShare(among_, [&](int index) {
        own = LayoutOf(index);
        fingerprint = Mix(fingerprint, own.sequence);
        if (own.length == 0) return;
        length += own.length;
        padding += own.Padding();
        longest = max(longest, own.split_tiles);
        shortest_split = min(shortest_split, own.split_tiles);
      });
      const int longest_split = __reduce_max_sync(kAllLanes, longest);
      const bool whole_batch = among_.size == p_.num_sequences;
      if (whole_batch) {
        fingerprint_ = fingerprint;
        // Splits of one length are in step by themselves.
        pads_ = __reduce_min_sync(kAllLanes, shortest_split) < longest_split;
      }
      if (pads_) length += padding;
      int64_t through = length;
#pragma unroll 1
      for (int step = 1; step < 32 && step < among_.size; step *= 2) {
        const int64_t earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      const int last = min(among_.size, 32) - 1;
      if (whole_batch) TakeRange(__shfl_sync(kAllLanes, through, last), longest_split);
      const unsigned found = __ballot_sync(kAllLanes, length > 0 && begin_ < start_ + through);
      const int lane = __ffs(found | 1u << last) - 1;
      start_ += __shfl_sync(kAllLanes, through - length, lane);
      at_ = own.OfLane(lane);
      const int share = ShareOf(among_);
      among_ = {among_.begin + lane * share, share > 1 ? share : 0};
    }
    unit_start_ = FirstUnitStart();
    tile_ = kv_head_ = first_row_ = 0;
    if (begin_ <= unit_start_) return;
    const int row_tiles = RowTiles(at_.sequence);
    const int unit =
        Min<int>(Quotient(begin_ - unit_start_, at_.unit_length), p_.num_kv_heads * row_tiles - 1);
    unit_start_ += int64_t{unit} * at_.unit_length;
    kv_head_ = row_tiles == 1 ? unit : static_cast<uint32_t>(unit) / row_tiles;
    first_row_ = unit - kv_head_ * row_tiles << rows_log2_;
    tile_ = SplitFrom(begin_ - unit_start_);
  }

  __device__ __forceinline__ int64_t FirstUnitStart() const {
    return at_.Padding() ? Quotient(start_ + at_.split_tiles - 1, at_.split_tiles) * at_.split_tiles
                         : start_;
  }
  __device__ __forceinline__ int RowTiles(const Sequence& sequence) const {
    return (PackedRows(job_, sequence) - 1 >> rows_log2_) + 1;
  }

  __device__ __forceinline__ Layout LayoutOf(int index) const {
    const Sequence sequence = SequenceOf(p_, index);
    const bool ours = sequence.queries.size > 0 &&
                      TakesDecodeKernel(job_, sequence.queries.size, sequence.keys.size);
    KeyRange keys{0, sequence.keys.size};
    if (p_.mask.window > 0 && ours) keys.begin = RowsRange<kPlain>(p_, sequence, 0, 0).begin;
    const int tiles =
        max(1, CeilDiv<uint32_t>(keys.end - AlignKeyDown<kBandKeys>(sequence, keys.begin), kKeys));
    const int splits_log2 = DecodeSplitsLog2(p_, min(PackedRows(job_, sequence), kTileRows), tiles);
    const int split_tiles = (tiles - 1 >> splits_log2) + 1;
    const int unit_length = RoundUp(tiles, split_tiles);
    const int units = ours ? p_.num_kv_heads * RowTiles(sequence) : 0;
    return {sequence, keys, tiles, split_tiles, unit_length, int64_t{unit_length} * units};
  }

  // The first split that begins at or after `tile`, or the unit's end.
  __device__ __forceinline__ int SplitFrom(int64_t tile) const {
    return Min<int>(RoundUp(Clamp<int64_t>(tile, 0, at_.tiles), at_.split_tiles), at_.tiles);
  }

  __device__ __forceinline__ void NextUnit() {
    if (at_.length > 0) {
      tile_ = 0;
      unit_start_ += at_.unit_length;
      if ((first_row_ += 1 << rows_log2_) < PackedRows(job_, at_.sequence)) return;
      first_row_ = 0;
      if (++kv_head_ < p_.num_kv_heads) return;
      start_ += at_.length + (pads_ ? at_.Padding() : 0);
    }
    // A speculative schedule reads arrays that may be changing, so the sequences may end early.
    const int next = among_.begin + 1;
    if (next >= p_.num_sequences) end_ = 0;
    if (start_ < end_) among_ = {next, min(p_.num_sequences - next, 32)};
  }

  const AttentionJob& job_;
  const AttentionParams& p_;
  const int worker_;
  const Divisor workers_;
  const int rows_log2_;
  Span among_;  // the sequences to seek in; once that is done, it is empty and begins at `at_`
  Layout at_ = {};
  uint64_t fingerprint_;  // of this lane's share of the sequences
  bool pads_;
  int rank_, range_tiles_, kv_head_, first_row_, tile_;
  int64_t start_, unit_start_;  // first key tile of the sequence and of the unit
  int64_t begin_, end_;         // of the range, which ends at 0 for a worker without work
};

}  // namespace ropewalk::cuda::decode
