// How the prefill kernels share out their work: blocks draw tickets, and each ticket is one tile of
// packed rows for one KV head, or one piece of its keys. Within an entry the last rows, which see
// the most keys, go first.
#pragma once

#include "ropewalk/cuda/common/prefill_pieces.cuh"

namespace ropewalk::cuda {

struct alignas(16) PrefillItem : KeyStream {
  int first_row;
  int end_row;
  int piece_tiles;  // fewer than `key_tiles` if the item is several pieces, taken in turn
  Spread spread;
};

struct QueuePlan {
  uint32_t* counters;
  int tile_rows;
  int team;  // 1 or 2 blocks, which take neighbouring row tiles and the same keys
  Divisor team_rows;
  Divisor kv_heads;
  CutRule cuts;
  int spread_strips;  // the room for spread pieces

  static QueuePlan Of(const AttentionJob& job, uint32_t* counters, int tile_rows, int team,
                      CutRule cuts = {}, int spread_strips = 0) {
    return {counters,
            tile_rows,
            team,
            Divisor::Of(tile_rows * team),
            Divisor::Of(job.params.num_kv_heads),
            cuts,
            spread_strips};
  }
};

__device__ __forceinline__ int RankIn(int team) { return blockIdx.x & team - 1; }

// Key tiles begin at multiples of their size in the entry's page list, where pages begin too. Rows
// thus meet the same tiles however they are grouped, and a hidden tile of finite values changes no
// bit.
template <int kTileKeys, bool kCuts>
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

  // Forgets what it has read.
  __device__ __forceinline__ void Rewind() {
    next_entry_ = total_work_ = 0;
    through_all_ = {};
  }

  // Of the whole batch, once Find has run out. They are fewer than the blocks.
  __device__ __forceinline__ int SpreadUnits() const { return through_all_.units; }

  // For a whole warp. Tickets must not fall.
  __device__ __forceinline__ PrefillItem Find(uint32_t ticket) {
#pragma unroll 1
    while (!Holds(ticket)) {
      if (next_entry_ >= job_.params.num_entries) return {};
      ReadEntries();
    }
    return ItemOf(ticket);
  }

  // The same for a warp that needs its registers between tickets.
  __device__ __forceinline__ PrefillItem FindAndForget(uint32_t ticket) {
    Counts before;
#pragma unroll 1
    do {
      if (next_entry_ >= job_.params.num_entries) return {};
      before = through_all_;
      ReadEntries();
    } while (!Holds(ticket));
    next_entry_ -= 32;
    through_all_ = before;
    return ItemOf(ticket);
  }

 private:
  static constexpr uint32_t kHugeWork = 1 << 26;  // 32 of them fit a sum

  // An entry, and its tiles of a team's rows: none for one of the split kernel.
  struct Share {
    Entry entry;
    uint32_t team_tiles;
  };

  // Sums over the entries up to one.
  struct Counts {
    uint32_t tickets = 0;       // for each KV head
    int units = 0, strips = 0;  // that are spread
  };

  __device__ __forceinline__ bool Holds(uint32_t ticket) const {
    return static_cast<uint32_t>(plan_.kv_heads.Quotient(ticket)) < through_all_.tickets;
  }

  __device__ __forceinline__ PrefillItem ItemOf(uint32_t ticket) const {
    const AttentionParams& p = job_.params;
    const uint32_t wanted = plan_.kv_heads.Quotient(ticket);
    const int lane = __ffs(__ballot_sync(kAllLanes, through_.tickets > wanted)) - 1;
    const auto get = [lane](auto value) { return __shfl_sync(kAllLanes, value, lane); };
    const int kv_head = ticket - wanted * p.num_kv_heads;
    uint32_t tile = get(through_.tickets) - 1 - wanted;
    const bool is_cut = kCuts && get(cut_.pieces) > 1;
    Cut cut;
    Spread spread;
    int first_tile = 0;
    if (__builtin_expect(is_cut, false)) {
      cut = cut_.OfLane(lane);
      if (const int units = get(spread_units_)) {
        const int piece = tile % cut.pieces;
        tile /= cut.pieces;
        // Both count back from the entry's end.
        const int unit =
            (tile * plan_.team + RankIn(plan_.team)) * p.num_kv_heads + kv_head - units;
        spread = {cut.pieces, cut.strips,
                  get(through_.strips) + (unit * cut.pieces + piece) * cut.strips,
                  piece == 0 ? get(through_.units) + unit : -1};
        first_tile = piece * cut.piece_tiles;
      }
    }
    PrefillItem item = Describe(FromLane(own_.entry, lane), kv_head, tile * plan_.team_rows.value);
    if (!is_cut) return item;
    item.first_key = cut.first_key + first_tile * kTileKeys;
    item.key_tiles = spread.pieces ? min(cut.piece_tiles, cut.tiles - first_tile) : cut.tiles;
    item.piece_tiles = cut.piece_tiles;
    item.spread = spread;
    return item;
  }

  // Adds to `total` the lanes' values, and returns it as it stands after this lane's.
  template <class Count>
  __device__ __forceinline__ Count Accumulate(Count& total, Count value) const {
    const Count before = total;
    total += __reduce_add_sync(kAllLanes, value);
#pragma unroll 1
    for (int step = 1; step < 32 && step < job_.params.num_entries; step *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, value, step);
      if (Lane() >= step) value += earlier;
    }
    return before + value;
  }

  // Takes the next 32, one in each lane.
  __device__ __forceinline__ void ReadEntries() {
    own_ = ShareOf(next_entry_ + Lane());
    cut_ = {};
    spread_units_ = 0;
    const bool may_cut = kCuts && own_.team_tiles > 0 &&
                         plan_.cuts.MayCut(own_.entry.keys.size, own_.entry.queries.size);
    if (__builtin_expect(kCuts && __any_sync(kAllLanes, may_cut), false)) {
      cut_ = CutOf(own_);
      if (IsSpread()) spread_units_ = Units(own_);
      if (__any_sync(kAllLanes, spread_units_ > 0)) {
        through_.units = Accumulate(through_all_.units, spread_units_);
        through_.strips =
            Accumulate(through_all_.strips, spread_units_ * cut_.pieces * cut_.strips);
      }
    }
    through_.tickets =
        Accumulate(through_all_.tickets, own_.team_tiles * (spread_units_ ? cut_.pieces : 1));
    next_entry_ += 32;
  }

  __device__ __forceinline__ uint32_t Teams() const { return gridDim.x >> plan_.team - 1; }

  __device__ __forceinline__ Share ShareOf(int index) const {
    const Entry entry = EntryOf(job_.params, min(index, job_.params.num_entries - 1));
    const bool ours = index < job_.params.num_entries &&
                      !TakesSplitKernel(job_, entry.queries.size, entry.keys.size);
    const Divisor rows = plan_.team_rows;
    return {entry, ours ? rows.Quotient(PackedRows(job_, entry) + rows.value - 1) : 0u};
  }

  __device__ __forceinline__ Cut CutOf(const Share& share) const {
    if (share.team_tiles == 0) return {};
    return cuda::CutOf<kTileKeys>(job_, plan_.cuts, share.entry, plan_.tile_rows);
  }

  __device__ __forceinline__ uint32_t Units(const Share& share) const {
    return share.team_tiles * plan_.team * job_.params.num_kv_heads;
  }

  // The tiles of keys of all units of these entries, one in each lane.
  __device__ __forceinline__ uint32_t Work(const Share& share, const Cut& cut) const {
    const uint64_t own = uint64_t{Units(share)} * (cut.pieces * cut.piece_tiles);
    return __reduce_add_sync(kAllLanes, static_cast<uint32_t>(Min<uint64_t>(own, kHugeWork)));
  }

  // For a whole warp. An entry is spread if it would otherwise end well after the rest. Each of its
  // strips must also stand for a full share of all the work, so that the room cannot run out.
  __device__ __forceinline__ bool IsSpread() {
    if (plan_.spread_strips == 0 || !__any_sync(kAllLanes, cut_.pieces > 1)) return false;
    if (total_work_ == 0) {
      total_work_ = Work(own_, cut_);
#pragma unroll 1
      for (int first = 0; first < job_.params.num_entries; first += 32) {
        if (first == next_entry_) continue;
        const Share other = ShareOf(first + Lane());
        total_work_ = min(total_work_, kHugeWork) + min(Work(other, CutOf(other)), kHugeWork);
      }
    }
    return cut_.pieces > 1 && total_work_ < kHugeWork &&
           uint64_t{5 * gridDim.x} * cut_.tiles >= 6 * total_work_ &&
           int64_t{plan_.spread_strips} * cut_.piece_tiles >= total_work_ * cut_.strips;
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
        min(first_row + plan_.tile_rows, rows),
        key_tiles};
  }

  const AttentionJob& job_;
  const QueuePlan& plan_;
  int next_entry_ = 0;
  uint32_t total_work_ = 0;  // until it is needed
  Counts through_all_;       // the entries read so far
  // Of this lane's entry.
  Share own_;
  Cut cut_;
  int spread_units_;
  Counts through_;
};

}  // namespace ropewalk::cuda
