// An entry with few rows and many keys would leave most of the card idle, so its keys are cut into
// pieces. The cut depends on the entry alone, and the result is always the pieces folded from first
// to last. The batch decides only whether one block takes them in turn, or they are spread.
//
// A unit is one tile of rows for one KV head. A strip is the result of 16 of its rows for one
// piece.
#pragma once

#include "ropewalk/cuda/common/box_loader.cuh"

namespace ropewalk::cuda {

inline constexpr int kStripRows = 16;
// About the blocks of a card. It is a constant, so that the bits do not depend on the card's size.
inline constexpr int kMaxEntryPieces = 128;  // over all its units
inline constexpr int kMaxUnitPieces = 64;
// Folds slow a full batch down, which only an entry that is long enough for this many can justify.
inline constexpr int kLeastUnitPieces = 3;

// Folding a piece costs time for each of its strips, and the piece must be long enough to repay it.
struct CutRule {
  int least_keys = 0;  // of a piece; 0 where no entry is cut
  int least_keys_per_strip = 0;

  // Every row gets every piece, so most keys must be ones that all rows see.
  ROPEWALK_INLINE bool MayCut(int keys, int tokens) const {
    return least_keys > 0 && keys >= kLeastUnitPieces * least_keys && keys / 4 >= tokens;
  }
};

struct Cut {
  int first_key = 0;  // of the first tile
  int tiles = 0;
  int piece_tiles = 0;
  int pieces = 1;
  int strips = 0;  // of a piece

  __device__ __forceinline__ Cut OfLane(int lane) const {
    const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(first_key), get(tiles), get(piece_tiles), get(pieces), get(strips)};
  }
};

// For an entry with rows.
template <int kTileKeys>
__device__ __forceinline__ Cut CutOf(const AttentionJob& job, const CutRule& rule,
                                     const Entry& entry, int tile_rows) {
  const int begin = RowsRange(job.params, entry, 0, 0).begin;
  const int keys = entry.keys.size - begin;
  const int first_key = AlignKeyDown<kTileKeys>(entry, begin);
  const int tiles = CeilDiv<uint32_t>(entry.keys.size - first_key, kTileKeys);
  if (!rule.MayCut(keys, entry.queries.size)) return {first_key, tiles, tiles};
  const uint32_t rows = PackedRows(job, entry);
  const int strips = CeilDiv<uint32_t>(min(rows, tile_rows), kStripRows);
  const uint32_t units = CeilDiv<uint32_t>(rows, tile_rows) * job.params.num_kv_heads;
  const uint32_t least_keys = max(rule.least_keys, strips * rule.least_keys_per_strip);
  const uint32_t fitting = keys < kLeastUnitPieces * least_keys ? 1 : keys / least_keys;
  const uint32_t most = Clamp<uint32_t>(min(kMaxEntryPieces / units, fitting), 1, kMaxUnitPieces);
  const int piece_tiles = CeilDiv<uint32_t>(tiles, most);
  return {first_key, tiles, piece_tiles, static_cast<int>(CeilDiv<uint32_t>(tiles, piece_tiles)),
          strips};
}

// Where a spread piece leaves its result. The strips of a unit's pieces follow one another.
struct Spread {
  int pieces = 0;  // 0 for an item that is not spread
  int strips;      // of each piece
  int first_strip;
  int unit;  // its number among the spread units, in the first piece; otherwise -1
};

}  // namespace ropewalk::cuda
