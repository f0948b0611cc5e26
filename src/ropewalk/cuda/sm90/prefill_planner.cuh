// The warp of the Hopper prefill that draws tickets and turns them into items.
#pragma once

#include "ropewalk/cuda/sm90/prefill_feeders.cuh"

namespace ropewalk::cuda::sm90 {

// Gives every lane of every block of the team the ticket that its first lane drew.
__device__ __forceinline__ uint32_t ShareTicket(Feed<uint32_t>& tickets, uint32_t use,
                                                uint32_t drawn, int team) {
  const uint32_t slot = use % tickets.kSlots;
  if (RankIn(team) == 0) {
    if (team > 1 && Lane() == 0) tickets.ready[slot].Send(1, tickets.values + slot, drawn);
    return __shfl_sync(kAllLanes, drawn, 0);
  }
  if (Lane() == 0) tickets.ready[slot].ArriveExpecting(sizeof(drawn));
  return tickets.Read(use);
}

template <class Layout>
__device__ __forceinline__ void PlanItems(const PrefillJob& launch, Layout& shared) {
  // The last team sets this bit of the ticket counter, and the card starts blocks in order.
  constexpr uint32_t kAllStarted = 1u << 31;
  const int team = launch.queue.team;
  const bool draws = Lane() == 0 && RankIn(team) == 0;
  const bool last_team = blockIdx.x + team >= gridDim.x;
  PrefillQueue<Layout::kKeys, Layout::kCuts> queue(launch.job, launch.queue);
  uint32_t ticket = queue.FirstTicket();
  bool guessing = shared.crews[0].inputs.LeavesTimeToGuess(launch.job);
#pragma unroll 1
  for (uint32_t count = 0;;) {
    const PrefillItem item = queue.Find(ticket & ~kAllStarted);
    if (guessing) {
      // The previous kernel may still run, so this only warms the caches.
      if (item.key_tiles > 0)
        ForEachQueryBox<Layout::QueryTile::kPanels>(
            launch, item, [&](int, int4 at) { ptx::PrefetchBox(launch.q.map, at); });
      queue.Rewind();
      AwaitInputs(launch.job);
      guessing = false;
      continue;
    }
    if (Lane() == 0 && item.key_tiles == 0)
      shared.ending = {queue.SpreadUnits(), last_team || ticket >= kAllStarted};
    if (Lane() == 0 && item.spread.pieces > 0 && item.spread.unit >= 0)
      launch.pieces.units[item.spread.unit] = item;
    shared.items.Write(count, item);
    if (draws && last_team && count == 0 && launch.queue.spread_strips > 0) {
      atomicOr(launch.queue.counters, kAllStarted);
      ptx::FenceAcrossBlocks();
    }
    if (item.key_tiles == 0) break;
    // A ticket is drawn as late as its latency allows, so that it goes to the block that really is
    // free first.
    if (RankIn(team) == 0) shared.ending_item.Wait(count & 1);
    if (draws) ticket = queue.Draw();
    ticket = ShareTicket(shared.tickets, count++, ticket, team);
  }
  if (draws) queue.Leave();
}

}  // namespace ropewalk::cuda::sm90
