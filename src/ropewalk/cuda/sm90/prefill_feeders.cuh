// The two warps that feed the Hopper prefill kernel.
#pragma once

#include "ropewalk/cuda/sm90/loader.cuh"
#include "ropewalk/cuda/sm90/prefill_layout.cuh"

namespace ropewalk::cuda::sm90 {

// Gives every lane of every block of the team the ticket that its first lane drew.
__device__ __forceinline__ uint32_t ShareTicket(Feed<uint32_t>& tickets, uint32_t use, uint32_t drawn, int team) {
  const uint32_t slot = use % tickets.kSlots;
  if (blockIdx.x % team == 0) {
    if (team > 1 && Lane() == 0) tickets.ready[slot].Send(1, tickets.values + slot, drawn);
    return __shfl_sync(kAllLanes, drawn, 0);
  }
  if (Lane() == 0) tickets.ready[slot].ArriveExpecting(sizeof(drawn));
  return tickets.Read(use);
}

// Finds the work, and loads Q and K. A ticket is drawn as late as its latency allows, so that it
// goes to the block that really is free first.
template <class Layout>
__device__ __forceinline__ void FeedKeys(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
  PrefillQueue<Layout::kKeys> queue(launch.job, launch.queue, launch.tile_rows, launch.team);
  const bool draws = Lane() == 0 && blockIdx.x % launch.team == 0;
  uint32_t ticket = queue.FirstTicket();
  for (uint32_t count = 0, use = 0;; ++count) {
    {
      const PrefillItem found = queue.Find(ticket);
      if (Lane() == 0) shared.items.Write(count, found);
    }
    const PrefillItem& item = shared.items.Read(count);
    if (item.key_tiles == 0) break;
    shared.queries.WaitUntilEmpty(count);
    LoadQueries(launch.job, launch.q, item, shared.Queries(count), shared.queries.Full(count));
#pragma unroll 1
    for (int tile = 0; tile < item.key_tiles; ++tile, ++use) {
      const KvLoad<Layout::kKeys> load(p, launch.k, item, item.first_key + tile * Layout::kKeys);
      if (draws && tile == item.key_tiles - 1) ticket = queue.Draw();
      shared.keys.WaitUntilEmpty(use);
      load.Start(shared.Keys(use), p.k, p.qk_dim, shared.keys.Full(use), launch.team);
    }
    ticket = ShareTicket(shared.tickets, count, ticket, launch.team);
  }
  if (draws) queue.Leave();
}

template <class Layout>
__device__ __forceinline__ void FeedValues(const PrefillJob& launch, Layout& shared) {
  const AttentionParams& p = launch.job.params;
  for (uint32_t count = 0, use = 0;; ++count) {
    const PrefillItem& item = shared.items.Read(count);
    if (item.key_tiles == 0) return;
#pragma unroll 1
    for (int tile = 0; tile < item.key_tiles; ++tile, ++use) {
      const KvLoad<Layout::kKeys> load(p, launch.v, item, item.first_key + tile * Layout::kKeys);
      shared.values.WaitUntilEmpty(use);
      load.Start(shared.Values(use), p.v, p.v_dim, shared.values.Full(use), launch.team);
    }
  }
}

}  // namespace ropewalk::cuda::sm90
