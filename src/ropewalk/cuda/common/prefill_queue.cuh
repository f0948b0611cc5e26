// How the prefill kernels share out their work: blocks draw tickets, and each ticket is one tile of
// packed rows for one KV head, or one piece of its keys. Within an entry the last rows, which see the most keys, go first.
#pragma once

#include "ropewalk/cuda/common/prefill_pieces.cuh"

namespace ropewalk::cuda {

struct PrefillItem : KeyStream {
  int first_row;
  int end_row;
  Piece piece;
};

struct QueuePlan {
  uint32_t* counters;
  int tile_rows;
  int team;  // 1 or 2 blocks, which take neighbouring row tiles and the same keys
  Divisor team_rows;
  Divisor kv_heads;
  // Slots 0 to gridDim.x are the blocks' own. Spread pieces take at most this many more.
  int spread_slots;

  static QueuePlan Of(const AttentionJob& job, uint32_t* counters, int tile_rows, int team, int spread_slots = 0) {
    return {counters, tile_rows, team, Divisor::Of(tile_rows * team),
            Divisor::Of(job.params.num_kv_heads), spread_slots};
  }
};

__device__ __forceinline__ int RankIn(int team) { return blockIdx.x & team - 1; }

// Key tiles begin at multiples of their size in the entry's page list, where pages begin too. Rows
// thus meet the same tiles however they are grouped, and a hidden tile of finite values changes no
// bit. With a kLeastPieceKeys of 0 no entry is cut.
template <int kTileKeys, int kLeastPieceKeys = 0>
class PrefillQueue {
 public:
  __device__ __forceinline__ PrefillQueue(const AttentionJob& job, const QueuePlan& plan)
      : job_(job), plan_(plan) {}

  __device__ __forceinline__ uint32_t FirstTicket() const { return blockIdx.x >> plan_.team - 1; }

  // For one thread of the team.
  __device__ __forceinline__ uint32_t Draw() const {
    return Teams() + atomicAdd(plan_.counters, 1);
  }

  // For the same thread, after its last ticket.
  __device__ __forceinline__ void Leave() const {
    if (atomicInc(plan_.counters + 1, Teams() - 1) == Teams() - 1) plan_.counters[0] = 0;
  }

  __device__ __forceinline__ void Rewind() {
    first_entry_ = tickets_before_ = slots_before_ = total_work_ = 0;
  }

  // For a whole warp. Tickets must not fall. `turn` counts the pieces that one ticket stands for.
  __device__ __forceinline__ PrefillItem Find(uint32_t ticket, int turn = 0) {
    const AttentionParams& p = job_.params;
    const uint32_t wanted = plan_.kv_heads.Quotient(ticket);
#pragma unroll 1
    for (; first_entry_ < p.num_entries; first_entry_ += 32) {
      // Reading the keys' indices here too saves waiting for them later.
      const Share own = ShareOf(first_entry_ + Lane());
      const bool may_cut =
          kCuts && __any_sync(kAllLanes, own.team_tiles > 0 &&
                                             IsLongEnoughToCut(own.entry.keys.size,
                                                               own.entry.queries.size,
                                                               kLeastPieceKeys));
      Cut cut;
      uint32_t slots = 0;
      if (may_cut) {
        cut = CutOf(own);
        slots = SpreadSlots(own, cut);
      }
      uint32_t through = own.team_tiles * (slots ? cut.pieces : 1);
      const uint32_t through_all = tickets_before_ + __reduce_add_sync(kAllLanes, through);
      if (through_all <= wanted) {
        tickets_before_ = through_all;
        if (may_cut) slots_before_ += __reduce_add_sync(kAllLanes, slots);
        continue;
      }
#pragma unroll 1
      for (int step = 1; step < 32 && step < p.num_entries; step *= 2) {
        const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      through += tickets_before_;
      const int lane = __ffs(__ballot_sync(kAllLanes, through > wanted)) - 1;
      const int kv_head = ticket - wanted * p.num_kv_heads;
      uint32_t tile = __shfl_sync(kAllLanes, through, lane) - 1 - wanted;
      Piece piece;
      if (may_cut) {
        cut = cut.OfLane(lane);
        piece = {turn, cut.pieces, __shfl_sync(kAllLanes, slots, lane) > 0,
                 static_cast<int>(blockIdx.x)};
      }
      if (piece.spread) {
        piece.index = tile % piece.count;
        tile /= piece.count;
        const int unit = (tile * plan_.team + RankIn(plan_.team)) * p.num_kv_heads + kv_head;
        piece.slot = gridDim.x + slots_before_ +
                     __reduce_add_sync(kAllLanes, Lane() < lane ? slots : 0) + unit * piece.count;
      }
      PrefillItem item = Describe(FromLane(own.entry, lane), kv_head, tile * plan_.team_rows.value);
      if (piece.count == 1) return item;
      item.piece = piece;
      item.first_key = cut.first_key + piece.index * cut.piece_tiles * kTileKeys;
      item.key_tiles = min(cut.piece_tiles, cut.tiles - piece.index * cut.piece_tiles);
      return item;
    }
    return {};
  }

 private:
  static constexpr bool kCuts = kLeastPieceKeys > 0;
  static constexpr uint32_t kHugeWork = 1 << 26;  // 32 of them fit a sum

  // An entry, and its tiles of a team's rows: none for one of the split kernel.
  struct Share {
    Entry entry;
    uint32_t team_tiles;
  };

  __device__ __forceinline__ uint32_t Teams() const { return gridDim.x >> plan_.team - 1; }

  __device__ __forceinline__ Share ShareOf(int index) const {
    const Entry entry = EntryOf(job_.params, min(index, job_.params.num_entries - 1));
    const bool ours =
        index < job_.params.num_entries && !TakesSplitKernel(job_, entry.queries.size);
    const Divisor rows = plan_.team_rows;
    return {entry, ours ? rows.Quotient(PackedRows(job_, entry) + rows.value - 1) : 0u};
  }

  __device__ __forceinline__ Cut CutOf(const Share& share) const {
    if constexpr (kCuts) {
      if (share.team_tiles > 0)
        return cuda::CutOf<kTileKeys, kLeastPieceKeys>(job_, share.entry, plan_.tile_rows);
    }
    return {};
  }

  __device__ __forceinline__ uint32_t Units(const Share& share) const {
    return share.team_tiles * plan_.team * job_.params.num_kv_heads;
  }

  // In tiles of keys for one block.
  __device__ __forceinline__ uint32_t Work(const Share& share, const Cut& cut) const {
    return Min<uint64_t>(uint64_t{Units(share)} * (cut.pieces * cut.piece_tiles), kHugeWork);
  }

  // For a whole warp. An entry is spread if it would otherwise end long after the rest. Each of its
  // pieces must also hold a slot's share of all the work, so that the slots cannot run out.
  __device__ __forceinline__ uint32_t SpreadSlots(const Share& share, const Cut& cut) {
    if (!__any_sync(kAllLanes, cut.pieces > 1)) return 0;
    if (total_work_ == 0) {
#pragma unroll 1
      for (int first = 0; first < job_.params.num_entries; first += 32) {
        const Share other = ShareOf(first + Lane());
        total_work_ =
            min(total_work_ + __reduce_add_sync(kAllLanes, Work(other, CutOf(other))), kHugeWork);
      }
    }
    const bool spread = cut.pieces > 1 && total_work_ < kHugeWork &&
                        2 * gridDim.x * cut.tiles >= 3 * total_work_ &&
                        plan_.spread_slots * cut.piece_tiles >= total_work_;
    return spread ? Units(share) * cut.pieces : 0;
  }

  __device__ __forceinline__ PrefillItem Describe(const Entry& entry, int kv_head,
                                                  int team_row) const {
    const AttentionParams& p = job_.params;
    const int rows = PackedRows(job_, entry);
    const int last_token = job_.group.Quotient(min(team_row + plan_.team_rows.value, rows) - 1);
    const KeyRange seen = RowsRange(p, entry, job_.group.Quotient(team_row), last_token);
    const int first_key = AlignKeyDown<kTileKeys>(entry, seen.begin);
    const int key_tiles = max(1, CeilDiv<uint32_t>(seen.end - first_key, kTileKeys));
    const int first_row = team_row + RankIn(plan_.team) * plan_.tile_rows;
    return {
        {entry, kv_head, first_key, key_tiles, {RowsRange(p, entry, 0, 0).begin, entry.keys.size}},
        first_row,
        min(first_row + plan_.tile_rows, rows)};
  }

  const AttentionJob& job_;
  const QueuePlan& plan_;
  int first_entry_ = 0;
  uint32_t tickets_before_ = 0;  // for each KV head
  uint32_t slots_before_ = 0;
  uint32_t total_work_ = 0;  // until it is needed
};

}  // namespace ropewalk::cuda
