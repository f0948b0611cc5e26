// How the split kernel shares out its work, from the index arrays alone.
//
// A unit is one KV head of one entry, for one tile of packed rows. Its keys are cut into pieces by
// the entry's own sizes, and its result is always the pieces folded from first to last. All units
// lie in one line, and each block takes the pieces that begin in its stretch of that line. So the
// batch and the grid decide who computes a piece, but never the arithmetic.
#pragma once

#include "ropewalk/cuda/common/addressing.cuh"
#include "ropewalk/cuda/common/elements.cuh"

namespace ropewalk::cuda::sm80 {

inline constexpr int kSplitWarps = 4;
inline constexpr int kSplitThreads = 32 * kSplitWarps;
inline constexpr int kSplitKeys = 16 * kSplitWarps;  // in a tile
inline constexpr int kBlockRows = 8;
inline constexpr int kMinPieceTiles = 2;
// Bounds a unit's pieces times its blocks of rows, and so the scratch that a thread block needs.
inline constexpr int kMaxMailboxes = 32;

ROPEWALK_INLINE constexpr int MaxRowBlocks(int dim) { return dim > kMaxHeadDim ? 2 : 4; }

// Walks the tiles of one thread block.
template <int kTileRows>
struct SplitCursor {
  Entry entry;
  KeyRange keys;
  int tiles;  // of a unit
  int piece_tiles;
  int kv_head;
  int first_row;
  int tile;
  int piece_end;
  int64_t budget;  // tiles left in the block's stretch; a piece that was begun is finished

  __device__ __forceinline__ int FirstKey() const { return keys.begin + tile * kSplitKeys; }
  __device__ __forceinline__ bool EndsPiece() const { return tile + 1 == piece_end; }
  __device__ __forceinline__ bool EndsUnit() const { return tile + 1 == tiles; }
  __device__ __forceinline__ bool EndsBlock() const { return EndsPiece() && budget <= 1; }

  // Moves to the start of an entry, and returns its tiles over all units.
  __device__ __forceinline__ int64_t Enter(const AttentionJob& job, int index) {
    const AttentionParams& p = job.params;
    entry = EntryOf(p, index);
    if (entry.queries.size == 0 || !TakesSplitKernel(job, entry.queries.size)) return 0;
    keys = RowsRange(p, entry, 0, entry.queries.size - 1);
    tiles = max(1, CeilDiv(keys.end - keys.begin, kSplitKeys));
    const int rows = PackedRows(job, entry);
    const int max_pieces = kMaxMailboxes / min(CeilDiv(rows, kBlockRows), MaxRowBlocks(p.qk_dim));
    // Short pieces spread a lone sequence over the card; long ones leave less to fold.
    piece_tiles = max(Clamp(CeilDiv(tiles, 16), kMinPieceTiles, 8), CeilDiv(tiles, max_pieces));
    kv_head = first_row = 0;
    StartPiece(0);
    return int64_t{tiles} * p.num_kv_heads * CeilDiv(rows, kTileRows);
  }

  // Needs a whole warp, and a tile to move to.
  __device__ __forceinline__ void Advance(const AttentionJob& job) {
    --budget;
    if (EndsUnit()) return NextUnit(job);
    if (EndsPiece()) return StartPiece(tile + 1);
    ++tile;
  }

  // Moves from the start of an entry to the first piece that begins at or after `offset` tiles.
  // It may stop at the end of a unit.
  __device__ __forceinline__ void Seek(const AttentionJob& job, int64_t offset) {
    const int unit = static_cast<int>(offset / tiles);
    const int within = static_cast<int>(offset - int64_t{unit} * tiles);
    const int row_tiles = CeilDiv(PackedRows(job, entry), kTileRows);
    kv_head = unit / row_tiles;
    first_row = unit % row_tiles * kTileRows;
    StartPiece(min(CeilDiv(within, piece_tiles) * piece_tiles, tiles));
    budget -= tile - within;
  }

  __device__ __forceinline__ void NextUnit(const AttentionJob& job) {
    StartPiece(0);
    if ((first_row += kTileRows) < PackedRows(job, entry)) return;
    first_row = 0;
    if (++kv_head < job.params.num_kv_heads) return;
    const int entries = job.params.num_entries;
    for (int first = entry.index + 1; first < entries; first += 32) {
      const int tokens = first + Lane() < entries ? QueriesOf(job.params, first + Lane()).size : 0;
      if (const unsigned ours = __ballot_sync(kAllLanes, tokens > 0 && TakesSplitKernel(job, tokens))) {
        Enter(job, first + __ffs(ours) - 1);
        return;
      }
    }
  }

 private:
  __device__ __forceinline__ void StartPiece(int first_tile) {
    tile = first_tile;
    piece_end = min(first_tile + piece_tiles, tiles);
  }
};

template <int kTileRows>
struct SplitSchedule {
  int64_t warp_tiles[kSplitWarps];
  SplitCursor<kTileRows> start;
  int64_t stretch;

  // A block waits only for later stretches, and gets those that the card has started before it.
  __device__ __forceinline__ static int Rank() { return gridDim.x - 1 - blockIdx.x; }

  // Called by the whole block on shared memory. Returns false if the block has no work.
  __device__ __forceinline__ bool Begin(const AttentionJob& job, SplitCursor<kTileRows>& cursor) {
    const int share = CeilDiv(job.params.num_entries, kSplitThreads);
    const int first = threadIdx.x * share;
    const int end = min(first + share, job.params.num_entries);
    int64_t own = 0, last = 0;
#pragma unroll 1
    for (int index = first; index < end; ++index) own += last = cursor.Enter(job, index);
    int64_t through_own = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through_own, step);
      if (Lane() >= step) through_own += earlier;
    }
    if (Lane() == 31) warp_tiles[threadIdx.x / 32] = through_own;
    __syncthreads();
    int64_t total = 0;
#pragma unroll
    for (int warp = 0; warp < kSplitWarps; ++warp) {
      if (warp == threadIdx.x / 32) through_own += total;
      total += warp_tiles[warp];
    }
    const int64_t length = Max<int64_t>(CeilDiv<uint64_t>(total, gridDim.x), kMinPieceTiles);
    const int64_t begin = Rank() * length;
    if (begin >= total) return false;
    if (through_own - own <= begin && begin < through_own) {
      int64_t offset = begin - (through_own - last);
#pragma unroll 1
      for (int index = end - 2; offset < 0; --index) offset += cursor.Enter(job, index);
      cursor.budget = Min(length, total - begin);
      cursor.Seek(job, offset);
      start = cursor;
      stretch = length;
    }
    __syncthreads();
    cursor = start;
    if (cursor.budget <= 0) return false;
    if (cursor.tile == cursor.tiles) cursor.NextUnit(job);
    return true;
  }
};

}  // namespace ropewalk::cuda::sm80
