// How the prefill kernels share out their work: blocks draw tickets, and each ticket is one tile of
// packed rows for one KV head. Within an entry the last rows, which see the most keys, go first.
#pragma once

#include "ropewalk/cuda/common/box_loader.cuh"

namespace ropewalk::cuda {

struct PrefillItem : KeyStream {
  int first_row;
  int end_row;
};

struct QueuePlan {
  uint32_t* counters;
  int tile_rows;
  int team;  // 1 or 2 blocks, which take neighbouring row tiles and the same keys
  Divisor team_rows;
  Divisor kv_heads;

  static QueuePlan Of(const AttentionJob& job, uint32_t* counters, int tile_rows, int team) {
    return {counters, tile_rows, team, Divisor::Of(tile_rows * team),
            Divisor::Of(job.params.num_kv_heads)};
  }
};

__device__ __forceinline__ int RankIn(int team) { return blockIdx.x & team - 1; }

// Key tiles begin at multiples of their size in the entry's page list, where pages begin too. Rows
// thus meet the same tiles however they are grouped, and a hidden tile of finite values changes no
// bit.
template <int kTileKeys>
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

  __device__ __forceinline__ void Rewind() { first_entry_ = tiles_before_ = 0; }

  // For a whole warp. Tickets must not fall.
  __device__ __forceinline__ PrefillItem Find(uint32_t ticket) {
    const AttentionParams& p = job_.params;
    const uint32_t wanted = plan_.kv_heads.Quotient(ticket);
    const Divisor team_rows = plan_.team_rows;
#pragma unroll 1
    for (; first_entry_ < p.num_entries; first_entry_ += 32) {
      // Reading the keys' indices here too saves waiting for them later.
      const Entry own = EntryOf(p, min(first_entry_ + Lane(), p.num_entries - 1));
      const bool ours =
          first_entry_ + Lane() < p.num_entries && !TakesSplitKernel(job_, own.queries.size);
      uint32_t through = ours ? team_rows.Quotient(PackedRows(job_, own) + team_rows.value - 1) : 0;
      const uint32_t through_all = tiles_before_ + __reduce_add_sync(kAllLanes, through);
      if (through_all <= wanted) {
        tiles_before_ = through_all;
        continue;
      }
#pragma unroll 1
      for (int step = 1; step < 32 && step < p.num_entries; step *= 2) {
        const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      through += tiles_before_;
      const int lane = __ffs(__ballot_sync(kAllLanes, through > wanted)) - 1;
      const int tile = __shfl_sync(kAllLanes, through, lane) - 1 - wanted;
      return Describe(FromLane(own, lane), ticket - wanted * p.num_kv_heads,
                      tile * team_rows.value);
    }
    return {};
  }

 private:
  __device__ __forceinline__ uint32_t Teams() const { return gridDim.x >> plan_.team - 1; }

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
  uint32_t tiles_before_ = 0;
};

}  // namespace ropewalk::cuda
