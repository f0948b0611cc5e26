// All of a batch in one persistent launch, warp-specialised as in FlashAttention-3. A block has one
// producer warpgroup and two consumer warpgroups. They first run as decode workers (decode/), and
// then take prefill work tiles. Only the consumers differ between Hopper, its wide heads (wide/)
// and other GPUs.
//
// In the prefill, producer warp 0 runs the tile scheduler, and warps 1 to 3 load K, Q and V. On
// Hopper they use TMA, and a cluster of two blocks multicasts K and V.
#pragma once

#include "ropewalk/cuda/attention/decode/consumer.cuh"
#include "ropewalk/cuda/attention/decode/producer.cuh"
#include "ropewalk/cuda/attention/prefill/combine.cuh"
#include "ropewalk/cuda/attention/prefill/consumer_sm80.cuh"
#include "ropewalk/cuda/attention/prefill/consumer_sm90.cuh"
#include "ropewalk/cuda/attention/prefill/scheduler_warp.cuh"
#include "ropewalk/cuda/attention/wide/consumer.cuh"
#include "ropewalk/cuda/attention/wide/decode_gemms.cuh"

namespace ropewalk::cuda::prefill {

template <class Consumer, class Layout, class Shape>
__device__ __forceinline__ void Consume(const PrefillJob& launch, Layout& shared, bool in_worker,
                                        const decode::Worker<Shape>& worker, int warp) {
  const int cluster_size = Layout::ClusterSize(launch);
  if (Layout::StartsEarly(launch.job)) {
    AwaitInputs();
  } else if (in_worker) {
    bool worked;
    if constexpr (Layout::kWide) {
      worked = decode::Consume<Shape, false, Layout::kMayBias, WideGemms>(worker);
    } else {
      worked = decode::Consume < Shape, !Layout::kHopper && !Layout::kFp8,
      Layout::kMayBias > (worker);
    }
    if (worked) ptx::FenceAsyncProxy();
  }
  // Decode leaves here, since fetching the code below from a saturated memory takes a microsecond.
  if (cluster_size == 1 && shared.work_tiles.Read(0).key_tiles == 0 &&
      shared.ending.parallel_units == 0)
    return;
  shared.tiles_free.Arrive();
  __syncwarp();
  if (cluster_size > 1 && Lane() == 0) shared.tiles_free.ArriveAt(ClusterRank(2) ^ 1);
  Consumer(launch, shared, warp).Run();
  if constexpr (Layout::kSplitKv)
    CombineParallelSplits<typename Shape::T, Layout>(launch, shared, warp);
  if (cluster_size > 1) ptx::SyncCluster();
}

template <class Shape, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    AttentionKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char prefill_shared[];
  Layout& shared =
      *reinterpret_cast<Layout*>(prefill_shared + (Layout::kHopper ? 0 : launch.layout_start));
  using T = Shape::T;
  FetchParameters<kPrefillThreads / 32>(launch);
  const int warp = Warp();
  const int cluster_size = Layout::ClusterSize(launch);
  const int workers = Layout::kHopper ? Layout::kWorkers : launch.workers;
  if (warp >= 4) Prepare(launch.job, warp < 8 ? launch.pages : launch.decode_pages);
  if (Layout::kHopper && warp == 1 && launch.q.box_rows) ptx::PrefetchTensorMap(launch.q.map);
  shared.Init(warp, cluster_size);
  ptx::FenceAsyncProxy();
  __syncthreads();
  if (cluster_size > 1) ptx::SyncCluster();
  const auto worker = [&](int index) {
    return decode::Worker<Shape>::Of(launch.job, launch.decode, shared.workers, prefill_shared,
                                     index, workers);
  };
  if (warp < 4) {
    if constexpr (Layout::kHopper) ptx::ShrinkRegisters<88>();
    if (warp == 0) {
      ScheduleTiles(launch, shared);
    } else if (warp == 1) {
      ProduceTiles<T, false>(launch, shared);
    } else {
      if (warp - 2 < workers && !Layout::StartsEarly(launch.job))
        decode::Produce<Layout::kHopper ? 8 : 32>(worker(warp - 2), launch.decode_pages);
      if (warp == 2) {
        ProduceQueries(launch, shared);
      } else if constexpr (!Layout::kMla) {
        ProduceTiles<T, true>(launch, shared);
      }
    }
    // A block stays while its partner may still arrive at its barriers.
    if (cluster_size > 1) ptx::SyncCluster();
  } else if constexpr (!Layout::kHopper) {
    Consume<PortableConsumer<T, Layout>>(launch, shared, warp / 4 <= workers, worker(warp / 4 - 1),
                                         warp - 4);
  } else if constexpr (!Layout::kWide) {
    ptx::GrowRegisters<208>();
    Consume<HopperConsumer<T, Layout>>(launch, shared, true, worker(warp / 4 - 1), warp - 4);
  } else if (warp < 8) {
    ptx::GrowRegisters<240>();
    Consume<WideConsumer<T, Layout, true>>(launch, shared, true, worker(0), warp - 4);
  } else {
    ptx::GrowRegisters<176>();
    Consume<WideConsumer<T, Layout, false>>(launch, shared, false, worker(0), warp - 4);
  }
}

}  // namespace ropewalk::cuda::prefill
