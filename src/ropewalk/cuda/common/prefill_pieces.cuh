// An entry with few rows and many keys would leave most of the card idle, so its keys are cut into
// pieces. The cut depends on the entry alone, and the result is always the pieces folded from first
// to last. The batch decides only whether several blocks share them or one takes them in turn.
#pragma once

#include "ropewalk/cuda/common/box_loader.cuh"

namespace ropewalk::cuda {

inline constexpr int kMaxPieces = 16;
// About the blocks of a card. It is a constant, so that the bits do not depend on the card's size.
inline constexpr int kMaxEntryPieces = 128;  // over all its tiles of rows and KV heads

struct Cut {
  int first_key = 0;  // of the first tile
  int tiles = 0;
  int piece_tiles = 0;
  int pieces = 1;

  __device__ __forceinline__ Cut OfLane(int lane) const {
    const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(first_key), get(tiles), get(piece_tiles), get(pieces)};
  }
};

// Every row gets every piece, so most keys must be ones that all rows see.
ROPEWALK_INLINE bool IsLongEnoughToCut(int keys, int tokens, int least_piece_keys) {
  return keys >= 2 * least_piece_keys && keys / 4 >= tokens;
}

// For an entry with rows.
template <int kTileKeys, int kLeastPieceKeys>
__device__ __forceinline__ Cut CutOf(const AttentionJob& job, const Entry& entry, int tile_rows) {
  const int begin = RowsRange(job.params, entry, 0, 0).begin;
  const int keys = entry.keys.size - begin;
  const int first_key = AlignKeyDown<kTileKeys>(entry, begin);
  const int tiles = CeilDiv<uint32_t>(entry.keys.size - first_key, kTileKeys);
  if (!IsLongEnoughToCut(keys, entry.queries.size, kLeastPieceKeys))
    return {first_key, tiles, tiles};
  const uint32_t units =
      CeilDiv<uint32_t>(PackedRows(job, entry), tile_rows) * job.params.num_kv_heads;
  const int most = Clamp<int>(kMaxEntryPieces / units, 1, min(kMaxPieces, keys / kLeastPieceKeys));
  const int piece_tiles = CeilDiv<uint32_t>(tiles, most);
  return {first_key, tiles, piece_tiles, static_cast<int>(CeilDiv<uint32_t>(tiles, piece_tiles))};
}

// Which piece an item is, and where in scratch memory its result meets the others.
struct Piece {
  int index = 0;
  int count = 1;
  // Spread pieces go to any blocks, and have a slot each from `slot` on. Otherwise one block takes
  // them in turn, and keeps the result so far in `slot`.
  bool spread = false;
  int slot = 0;

  __device__ __forceinline__ bool IsFollowed() const { return !spread && index + 1 < count; }
};

}  // namespace ropewalk::cuda
