// How the prefill kernels share out their work: blocks draw tickets, and each ticket is one tile of
// packed rows for one KV head. Within an entry the last rows, which see the most keys, go first.
#pragma once

#include "ropewalk/cuda/common/addressing.cuh"

namespace ropewalk::cuda {

struct PrefillItem {
  Entry entry;
  int kv_head;
  int first_row;
  int end_row;
  int first_key;  // of the first tile; may be negative
  int key_tiles;  // at least 1; 0 when the work has run out
  KeyRange loaded;  // keys outside are taken as zeros
};

// Key tiles begin at multiples of their size in the entry's page list, where pages begin too. Rows
// thus meet the same tiles however they are grouped, and a tile that is hidden changes no bit.
template <int kTileKeys>
class PrefillQueue {
 public:
  // `team` blocks take neighbouring row tiles and the same keys.
  __device__ __forceinline__ PrefillQueue(const AttentionJob& job, uint32_t* counters, int tile_rows, int team = 1)
      : job_(job), counters_(counters), tile_rows_(tile_rows), team_(team) {}

  __device__ __forceinline__ uint32_t FirstTicket() const { return blockIdx.x / team_; }

  // For one thread of the team.
  __device__ __forceinline__ uint32_t Draw() const { return gridDim.x / team_ + atomicAdd(counters_, 1); }

  // For the same thread, after its last ticket.
  __device__ __forceinline__ void Leave() const {
    const uint32_t others = gridDim.x / team_ - 1;
    if (atomicInc(counters_ + 1, others) == others) counters_[0] = 0;
  }

  // For a whole warp. Tickets must not fall.
  __device__ __forceinline__ PrefillItem Find(uint32_t ticket) {
    const AttentionParams& p = job_.params;
    const uint32_t wanted = ticket / p.num_kv_heads;
    const int team_rows = tile_rows_ * team_;
    for (; first_entry_ < p.num_entries; first_entry_ += 32) {
      const int index = first_entry_ + Lane();
      const int tokens = index < p.num_entries ? QueriesOf(p, index).size : 0;
      uint32_t through = TakesSplitKernel(job_, tokens) ? 0 : CeilDiv<uint32_t>(tokens * job_.group.value, team_rows);
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      through += tiles_before_;
      if (const unsigned past = __ballot_sync(kAllLanes, through > wanted)) {
        const int lane = __ffs(past) - 1;
        const int tile = __shfl_sync(kAllLanes, through, lane) - 1 - wanted;
        return Describe(EntryOf(p, first_entry_ + lane), ticket - wanted * p.num_kv_heads, tile * team_rows);
      }
      tiles_before_ = __shfl_sync(kAllLanes, through, 31);
    }
    return {};
  }

 private:
  __device__ __forceinline__ PrefillItem Describe(const Entry& entry, int kv_head, int team_row) const {
    const AttentionParams& p = job_.params;
    const int rows = PackedRows(job_, entry);
    const int last_token = job_.group.Quotient(min(team_row + tile_rows_ * team_, rows) - 1);
    const KeyRange seen = RowsRange(p, entry, job_.group.Quotient(team_row), last_token);
    const int first_key = seen.begin - static_cast<uint32_t>(seen.begin + entry.keys.gap) % kTileKeys;
    const int key_tiles = max(1, CeilDiv(seen.end - first_key, kTileKeys));
    const int first_row = team_row + blockIdx.x % team_ * tile_rows_;
    return {entry, kv_head, first_row, min(first_row + tile_rows_, rows), first_key, key_tiles,
            RowsRange(p, entry, 0, entry.queries.size - 1)};
  }

  const AttentionJob& job_;
  uint32_t* counters_;
  int tile_rows_;
  int team_;
  int first_entry_ = 0;
  uint32_t tiles_before_ = 0;
};

// No more blocks than there can be tickets.
inline int PrefillTeams(const AttentionJob& job, int team_rows, int resident_teams) {
  const AttentionParams& p = job.params;
  if (job.role == Role::kIdleFollower) resident_teams = kIdleBlocks;
  const int64_t row_tiles = CeilDiv(p.num_tokens * job.group.value, team_rows) + p.num_entries - 1;
  return static_cast<int>(Min<int64_t>(row_tiles * p.num_kv_heads, resident_teams));
}

}  // namespace ropewalk::cuda
