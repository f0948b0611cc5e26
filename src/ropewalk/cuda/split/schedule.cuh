// How the split kernel shares out its work, from the index arrays alone.
//
// A unit is one KV head of one entry, for one tile of packed rows. Its keys are cut into pieces by
// the entry's own sizes, and its result is always the pieces folded from first to last. All units
// lie in one line, and each crew of warps takes the pieces that begin in its stretch of that line.
// So the batch and the grid decide who computes a piece, but never the arithmetic.
#pragma once

#include "ropewalk/cuda/common/box_loader.cuh"

namespace ropewalk::cuda::split {

inline constexpr int kWarps = 4;  // of a crew that compute; one more feeds them
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBandKeys = 16;  // the most that one copy brings
inline constexpr int kBlockRows = 8;
// Bounds a unit's pieces times its blocks of rows, and so the scratch that a crew needs.
inline constexpr int kMaxMailboxes = 32;

inline constexpr int kFirstCrewBarrier = 3;

__device__ __forceinline__ int CrewThread() { return threadIdx.x % kThreads; }
__device__ __forceinline__ int CrewWarp() { return CrewThread() / 32; }

// Enough pieces to spread one sequence over the card; more would only leave more to fold.
ROPEWALK_INLINE int MaxPiecesLog2(const AttentionParams& p, int row_blocks, int64_t tiles) {
  const bool lengthy = tiles > 128;
  if (row_blocks > 2 || (p.qk_dim > kMaxHeadDim && !lengthy)) return 3;
  return row_blocks == 1 && lengthy && p.num_kv_heads < 8 ? 5 : 4;
}

// The pieces of one unit that one crew computes.
struct Segment : KeyStream {
  int first_row;
  int rows;
  int piece_tiles;
  bool foreign;     // an earlier crew began the unit, and finishes it
  int later_tiles;  // of the unit, that later crews compute
  int overrun;      // how far into the next crew's stretch those begin
  int stretch;
  int rank;  // of the crew, in the line
};

// Every method is for a whole warp.
//
// A few crews with one piece more than the rest would keep the card waiting, while a few with less
// work only leave their bandwidth to the others. So the stretch is a multiple of the longest piece,
// and long pieces begin at multiples of their length.
template <int kKeys, int kTileRows, bool kLimitsKeys>
class Schedule {
 public:
  __device__ __forceinline__ explicit Schedule(const AttentionJob& job)
      : job_(job), p_(job.params) {}

  __device__ __forceinline__ void Begin(int crew, Divisor crews) {
    int64_t through = 0;
    int64_t padding = 0;
    int longest_piece = 0, shortest_piece = kMaxCount;
    pads_ = false;
    fingerprint_ = 0;
    ForLanesShare([&](int index) {
      through += Enter(index);
      fingerprint_ = Mix(fingerprint_, at_.entry);
      if (at_.length == 0) return;
      padding += Padding();
      longest_piece = max(longest_piece, at_.piece_tiles);
      shortest_piece = min(shortest_piece, at_.piece_tiles);
    });
    end_ = 0;
    longest_piece = __reduce_max_sync(kAllLanes, longest_piece);
    if (longest_piece == 0) return;
    // Pieces of one length are in step by themselves.
    pads_ = __reduce_min_sync(kAllLanes, shortest_piece) < longest_piece;
    if (pads_) {
      through += padding;
      if (at_.length > 0) at_.length += Padding();
    }
#pragma unroll 1
    for (int step = 1; step < 32 && step < p_.num_entries; step *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through, step);
      if (Lane() >= step) through += earlier;
    }
    const int64_t total = __shfl_sync(kAllLanes, through, min(p_.num_entries, 32) - 1);
    stretch_ = total < kMaxCount ? crews.Quotient(static_cast<int>(total) + crews.value - 1)
                                 : total / crews.value + 1;
    stretch_ = RoundUp(stretch_, longest_piece);
    // The crews that have work are spread evenly over the card.
    const auto busy = static_cast<int>(stretch_ == 1 ? total : CeilDiv(total, stretch_));
    rank_ = crews.Quotient(crew * busy);
    if (crews.Quotient((crew + 1) * busy) == rank_) return;
    const int64_t begin = rank_ * stretch_;
    end_ = Min(begin + stretch_, total);

    const int lane = __ffs(__ballot_sync(kAllLanes, begin < through)) - 1;
    start_ = __shfl_sync(kAllLanes, through - at_.length, lane);
    at_ = at_.OfLane(lane);
    // The index is checked for a guess, whose arrays may change while it reads them.
#pragma unroll 1
    while (start_ > begin && at_.entry.index > 0) start_ -= Enter(at_.entry.index - 1);
    unit_start_ = FirstUnitStart();
    const int64_t offset = Max<int64_t>(begin - unit_start_, 0);
    const int row_tiles = RowTiles();
    const int unit =
        min(static_cast<int>(offset / at_.unit_length), p_.num_kv_heads * row_tiles - 1);
    unit_start_ += int64_t{unit} * at_.unit_length;
    kv_head_ = row_tiles == 1 ? unit : unit / row_tiles;
    first_row_ = (unit - kv_head_ * row_tiles) * kTileRows;
    tile_ = PieceFrom(begin - unit_start_);
  }

  __device__ __forceinline__ Segment Next() {
    if (end_ == 0 || (tile_ == at_.tiles && !NextUnit()) || unit_start_ + tile_ >= end_) return {};
    const int first = tile_;
    tile_ = PieceFrom(end_ - unit_start_);
    const Entry& entry = at_.entry;
    return {{entry, kv_head_, AlignKeyDown<kBandKeys>(entry, at_.keys.begin) + first * kKeys,
             tile_ - first, at_.keys},
            first_row_,
            min(kTileRows, PackedRows(job_, entry) - first_row_),
            at_.piece_tiles,
            first > 0,
            at_.tiles - tile_,
            static_cast<int>(unit_start_ + tile_ - end_),
            static_cast<int>(Min<int64_t>(stretch_, kMaxCount)),
            rank_};
  }

  // Whether this lane's entries are still those that Begin saw.
  __device__ __forceinline__ bool IsCurrent() const {
    uint64_t fingerprint = 0;
    ForLanesShare([&](int index) { fingerprint = Mix(fingerprint, EntryOf(p_, index)); });
    return fingerprint == fingerprint_;
  }

 private:
  // Lengths count tiles of the line.
  struct Layout {
    Entry entry;
    KeyRange keys;
    int tiles;  // of a unit
    int piece_tiles;
    int unit_length;  // whole pieces
    int64_t length;   // 0 for an entry of the other kernel

    __device__ __forceinline__ Layout OfLane(int lane) const {
      const auto get = [lane](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      return {FromLane(entry, lane),
              {get(keys.begin), get(keys.end)},
              get(tiles),
              get(piece_tiles),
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
    const int share = CeilDiv<uint32_t>(p_.num_entries, 32);
    const int end = min((Lane() + 1) * share, p_.num_entries);
#pragma unroll 1
    for (int index = Lane() * share; index < end; ++index) visit(index);
  }

  // A change to one pair of numbers always shows; several hide each other once in 2^64.
  __device__ __forceinline__ static uint64_t Mix(uint64_t hash, const Entry& entry) {
    const auto add = [&hash](uint32_t high, uint32_t low) {
      hash = (hash ^ (uint64_t{high} << 32 | low)) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    };
    add(entry.queries.begin, entry.queries.size);
    add(entry.keys.begin, entry.keys.size);
    add(entry.keys.sink_tokens, entry.keys.gap);
    return hash;
  }

  // The room that an entry needs to begin at a multiple of its pieces' length.
  __device__ __forceinline__ int Padding() const {
    return at_.piece_tiles >= 4 && at_.entry.index > 0 ? at_.piece_tiles : 0;
  }
  __device__ __forceinline__ int64_t FirstUnitStart() const {
    return Padding() ? RoundUp(start_, at_.piece_tiles) : start_;
  }
  __device__ __forceinline__ int RowTiles() const {
    return CeilDiv<uint32_t>(PackedRows(job_, at_.entry), kTileRows);
  }

  __device__ __forceinline__ bool IsOurs(const Entry& entry) const {
    return entry.queries.size > 0 &&
           TakesSplitKernel(job_, entry.queries.size, kLimitsKeys ? entry.keys.size : 0);
  }

  __device__ __forceinline__ int64_t Enter(int index) {
    const Entry entry = at_.entry = EntryOf(p_, index);
    at_.keys = {0, entry.keys.size};
    const bool ours = IsOurs(entry);
    if (p_.mask.window > 0 && ours) at_.keys = RowsRange(p_, entry, 0, entry.queries.size - 1);
    at_.tiles = max(
        1, CeilDiv<uint32_t>(at_.keys.end - AlignKeyDown<kBandKeys>(entry, at_.keys.begin), kKeys));
    const int blocks = CeilDiv<uint32_t>(min(PackedRows(job_, entry), kTileRows), kBlockRows);
    at_.piece_tiles = (at_.tiles - 1 >> MaxPiecesLog2(p_, blocks, at_.tiles)) + 1;
    at_.unit_length = RoundUp(at_.tiles, at_.piece_tiles);
    return at_.length = ours ? int64_t{at_.unit_length} * (p_.num_kv_heads * RowTiles()) +
                                   (pads_ ? Padding() : 0)
                             : 0;
  }

  // The first piece that begins at or after `tile`, or the unit's end.
  __device__ __forceinline__ int PieceFrom(int64_t tile) const {
    return min(RoundUp(static_cast<int>(Clamp<int64_t>(tile, 0, at_.tiles)), at_.piece_tiles),
               at_.tiles);
  }

  __device__ __forceinline__ bool NextUnit() {
    tile_ = 0;
    unit_start_ += at_.unit_length;
    if ((first_row_ += kTileRows) < PackedRows(job_, at_.entry)) return true;
    first_row_ = 0;
    if (++kv_head_ < p_.num_kv_heads) return true;
    kv_head_ = 0;
    if ((start_ += at_.length) >= end_) return false;
#pragma unroll 1
    for (int first = at_.entry.index + 1; first < p_.num_entries; first += 32) {
      const int index = first + Lane();
      if (const unsigned ours =
              __ballot_sync(kAllLanes, index < p_.num_entries && IsOurs(EntryOf(p_, index)))) {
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
  uint64_t fingerprint_;  // of this lane's share of the entries
  bool pads_;
  int rank_, kv_head_, first_row_, tile_;
  int64_t stretch_;
  int64_t start_, unit_start_;  // in the line, of the entry and of the unit
  int64_t end_;                 // of the stretch; 0 for a crew without work
};

}  // namespace ropewalk::cuda::split
