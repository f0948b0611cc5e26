// All of a batch in one persistent launch, warp-specialised as in FlashAttention-3. A block has one
// producer warpgroup and two consumer warpgroups. They first run as decode workers (decode/), and
// then take prefill work tiles. Only the consumers differ between Hopper, its wide heads (wide/)
// and other GPUs.
//
// In the prefill, producer warp 0 runs the tile scheduler, and warps 1 to 3 load K, Q and V. On
// Hopper they use TMA, and a cluster of two blocks multicasts K and V.
//
// Only a kernel's first 64 KiB start fast (see Likely). So most instances begin with a short copy
// of the prefill alone, which serves the batches that need nothing else.
#pragma once

#include "ropewalk/cuda/attention/decode/consumer.cuh"
#include "ropewalk/cuda/attention/decode/producer.cuh"
#include "ropewalk/cuda/attention/prefill/consumer_sm80.cuh"
#include "ropewalk/cuda/attention/prefill/consumer_sm90.cuh"
#include "ropewalk/cuda/attention/prefill/scheduler_warp.cuh"
#include "ropewalk/cuda/attention/wide/consumer.cuh"
#include "ropewalk/cuda/attention/wide/decode_gemms.cuh"

namespace ropewalk::cuda::prefill {

// Whether the short copy can serve the batch. Unless the host knows that it is all prefill, this
// waits for the inputs and looks. For a whole warp.
template <class Layout>
__device__ __forceinline__ bool HasOnlyPrefill(const PrefillJob& launch) {
  const AttentionJob& job = launch.job;
  const AttentionParams& p = job.params;
  if (!launch.fits_prefill_copy) return false;
  if (Layout::StartsEarly(job)) return true;
  if (!p.constant_indices) AwaitInputs();
  bool decodes = false;
#pragma unroll 1
  for (int first = 0; first < p.num_sequences; first += 32) {
    const int index = min(first + Lane(), p.num_sequences - 1), tokens = QueriesOf(p, index).size;
    if (tokens > 0 && tokens <= job.max_decode_tokens)
      decodes |= !Layout::kSplitKv || TakesDecodeKernel(job, tokens, KeysOf(p.table, index).size);
  }
  return !__any_sync(kAllLanes, decodes);
}

template <class Consumer, class Layout, class Shape>
__device__ __forceinline__ void Consume(const PrefillJob& launch, Layout& shared, bool in_worker,
                                        const decode::Worker<Shape>& worker, int warp,
                                        SerialTotal<Layout::kThreadOutputs>& total) {
  const int cluster_size = Layout::ClusterSize(launch);
  if (Layout::StartsEarly(launch.job)) {
    AwaitInputs();
  } else if constexpr (!Layout::kOnlyPrefill) {
    constexpr bool kMayRotate = !Layout::kHopper && !Layout::kFp8;
    if constexpr (Layout::kWide) {
      if (in_worker) decode::Consume<Shape, false, false, Layout::kMayBias, WideGemms>(worker);
    } else {
      if (in_worker) decode::Consume<Shape, false, kMayRotate, Layout::kMayBias>(worker);
    }
    ptx::FenceAsyncProxy();
  }
  // Decode leaves here, since fetching the code below from a saturated memory takes a microsecond.
  if (!Layout::kOnlyPrefill && cluster_size == 1 && shared.work_tiles.Read(0).key_tiles == 0 &&
      shared.parallel_units == 0)
    return;
  shared.tiles_free.Arrive();
  __syncwarp();
  if (cluster_size > 1 && Lane() == 0) shared.tiles_free.ArriveAt(ClusterRank(2) ^ 1);
  Consumer(launch, shared, warp, total).Run();
  if constexpr (Layout::kSplitKv)
    CombineParallelSplits<typename Shape::T, Layout>(launch, shared, warp);
  if (cluster_size > 1) ptx::SyncCluster();
}

template <class Shape, class Layout>
__device__ __forceinline__ void TakeRole(const PrefillJob& launch, Layout& shared, char* tiles,
                                         int warp, SerialTotal<Layout::kThreadOutputs>& total) {
  using T = Shape::T;
  const int workers = Layout::kHopper ? Layout::kWorkers : launch.workers;
  const bool decodes = !Layout::kOnlyPrefill && !Layout::StartsEarly(launch.job);
  const auto worker = [&](int index) {
    return decode::Worker<Shape>::Of(launch.job, launch.decode, shared.workers, tiles, index,
                                     workers);
  };
  if (Layout::kMostlyDecode ? !Likely(warp >= 4) : Likely(warp < 4)) {
    if constexpr (Layout::kHopper) ptx::ShrinkRegisters<88>();
    if (Likely(warp == 0)) {
      if (decodes) AwaitInputs();
      ScheduleTiles<T>(launch, shared);
    } else if (Likely(warp >= 2)) {
      if constexpr (!Layout::kOnlyPrefill) {
        if (decodes && warp - 2 < workers)
          decode::Produce<false>(worker(warp - 2), launch.decode_pages);
      }
      if (warp == 2) {
        ProduceQueries<T>(launch, shared);
      } else if constexpr (!Layout::kMla) {
        ProduceTiles<T, true>(launch, shared);
      }
    } else {
      ProduceTiles<T, false>(launch, shared);
    }
    // A block stays while its partner may still arrive at its barriers.
    if (Layout::ClusterSize(launch) > 1) ptx::SyncCluster();
  } else if constexpr (!Layout::kHopper) {
    Consume<PortableConsumer<T, Layout>>(launch, shared, warp / 4 <= workers, worker(warp / 4 - 1),
                                         warp - 4, total);
  } else if constexpr (!Layout::kWide) {
    ptx::GrowRegisters<208>();
    Consume<HopperConsumer<T, Layout>>(launch, shared, true, worker(warp / 4 - 1), warp - 4, total);
  } else if (Likely(warp < 8)) {
    ptx::GrowRegisters<240>();
    Consume<WideConsumer<T, Layout, true>>(launch, shared, true, worker(0), warp - 4, total);
  } else {
    ptx::GrowRegisters<176>();
    Consume<WideConsumer<T, Layout, false>>(launch, shared, false, worker(0), warp - 4, total);
  }
}

template <class Shape, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    AttentionKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char prefill_shared[];
  Layout& shared =
      *reinterpret_cast<Layout*>(prefill_shared + (Layout::kHopper ? 0 : launch.layout_start));
  const int warp = Warp();
  const int cluster_size = Layout::ClusterSize(launch);
  // One warp looks at the lengths while the others set up the barriers.
  bool may_copy = Layout::kHasPrefillCopy;
  if (warp == 8) {
    if (cluster_size > 1) ptx::ArriveClusterAfterInit();
    PrefetchLengths(launch.job.params);
    if constexpr (Layout::kHasPrefillCopy) may_copy = HasOnlyPrefill<Layout>(launch);
  } else {
    shared.Init(warp, cluster_size);
    ptx::FenceAsyncProxy();
    if (cluster_size > 1) ptx::ArriveClusterAfterInit();
    if (warp >= 4 && !Layout::kHasPrefillCopy)
      Prepare(launch.job, warp < 8 ? launch.pages : launch.decode_pages);
    if (Layout::kHopper && warp == 1 && launch.q.box_rows) ptx::PrefetchTensorMap(launch.q.map);
  }
  const bool only_prefill = __syncthreads_and(may_copy);
  // Here the consumers have time, and do not hold up the scheduler.
  if (Layout::kHasPrefillCopy && warp >= 4 && (warp < 8 || !only_prefill))
    Prepare(launch.job, warp < 8 ? launch.pages : launch.decode_pages);
  if (cluster_size > 1) ptx::WaitCluster();
  SerialTotal<Layout::kThreadOutputs> total;
  if constexpr (Layout::kHasPrefillCopy) {
    if (Likely(only_prefill))
      return TakeRole<Shape>(launch, reinterpret_cast<Layout::PrefillCopy&>(shared), prefill_shared,
                             warp, total);
  }
  TakeRole<Shape>(launch, shared, prefill_shared, warp, total);
}

}  // namespace ropewalk::cuda::prefill
