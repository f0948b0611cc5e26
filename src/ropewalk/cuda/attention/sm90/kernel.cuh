// All of a batch in one persistent launch on Hopper, warp-specialised as in FlashAttention-3. A
// block has one producer warpgroup and two consumer warpgroups. They first run as decode workers
// (decode/), and then take prefill work tiles (prefill_sm90/, or wide/).
//
// In the prefill, producer warp 0 runs the tile scheduler, and warps 1 to 3 load K, Q and V by TMA.
// A cluster of two blocks multicasts K and V.
#pragma once

#include "ropewalk/cuda/attention/decode/consumer.cuh"
#include "ropewalk/cuda/attention/decode/producer.cuh"
#include "ropewalk/cuda/attention/prefill_sm90/combine.cuh"
#include "ropewalk/cuda/attention/prefill_sm90/consumer.cuh"
#include "ropewalk/cuda/attention/prefill_sm90/scheduler_warp.cuh"
#include "ropewalk/cuda/attention/wide/consumer.cuh"
#include "ropewalk/cuda/attention/wide/decode_gemms.cuh"

namespace ropewalk::cuda::sm90 {

template <class Consumer, bool kInWorker, class Layout, class Shape>
__device__ __forceinline__ void Consume(const PrefillJob& launch, Layout& shared,
                                        const decode::Worker<Shape>& worker, int warp) {
  if (!kInWorker || Layout::StartsEarly(launch.job)) {
    AwaitInputs(launch.job);
  } else if constexpr (Layout::kWide) {
    if (decode::Consume<Shape, false, Layout::kMayBias, WideGemms>(worker)) ptx::FenceAsyncProxy();
  } else if (decode::Consume<Shape, false, Layout::kMayBias>(worker)) {
    ptx::FenceAsyncProxy();
  }
  // Decode leaves here, since fetching the code below from a saturated memory takes a microsecond.
  if (launch.scheduler.cluster_size == 1 && shared.work_tiles.Read(0).key_tiles == 0 &&
      shared.ending.parallel_units == 0)
    return;
  shared.tiles_free.Arrive();
  __syncwarp();
  if (launch.scheduler.cluster_size > 1 && Lane() == 0)
    shared.tiles_free.ArriveAt(ClusterRank(2) ^ 1);
  Consumer(launch, shared, warp).Run();
  if constexpr (Layout::kSplitKv)
    CombineParallelSplits<typename Shape::T, Layout>(launch, shared, warp);
  if (launch.scheduler.cluster_size > 1) ptx::SyncCluster();
}

template <class Shape, class Layout>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    AttentionKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(1024) char hopper_shared[];
  Layout& shared = *reinterpret_cast<Layout*>(hopper_shared);
  using T = Shape::T;
  FetchParameters<kPrefillThreads / 32>(launch);
  const int warp = Warp();
  const int cluster_size = launch.scheduler.cluster_size;
  if (warp >= 4) {
    Prepare(launch.job, warp < 8 ? launch.pages : launch.decode_pages);
  } else {
    if (warp == 0) shared.Init(cluster_size);
    if (warp == 1 && launch.q.box_rows) ptx::PrefetchTensorMap(launch.q.map);
    if (warp >= 2 && warp - 2 < Layout::kWorkers) shared.workers[warp - 2].Init();
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  if (cluster_size > 1) ptx::SyncCluster();
  const auto worker = [&](int index) {
    return decode::Worker<Shape>::Of(launch.job, launch.decode, shared.workers, shared.tiles, index,
                                     Layout::kWorkers);
  };
  if (warp < 4) {
    ptx::ShrinkRegisters<88>();
    if (warp == 0) {
      ScheduleTiles(launch, shared);
    } else if (warp == 1) {
      if (!Layout::StartsEarly(launch.job)) AwaitInputs(launch.job);
      ProduceKeys(launch, shared);
    } else {
      if (warp - 2 >= Layout::kWorkers) {
        AwaitInputs(launch.job);
      } else if (!Layout::StartsEarly(launch.job)) {
        // The warp that signals must first get its registers.
        decode::Produce(worker(warp - 2), launch.decode_pages, 3 * InputSignal::kPatience);
      }
      if (warp == 2) {
        ProduceQueries(launch, shared);
      } else if constexpr (!Layout::kMla) {
        ProduceValues(launch, shared);
      }
    }
    // A block stays while its partner may still arrive at its barriers.
    if (cluster_size > 1) ptx::SyncCluster();
  } else if constexpr (!Layout::kWide) {
    ptx::GrowRegisters<208>();
    Consume<PrefillConsumer<T, Layout>, true>(launch, shared, worker(warp / 4 - 1), warp - 4);
  } else if (warp < 8) {
    ptx::GrowRegisters<240>();
    Consume<WideConsumer<T, Layout, true>, true>(launch, shared, worker(0), warp - 4);
  } else {
    ptx::GrowRegisters<176>();
    Consume<WideConsumer<T, Layout, false>, false>(launch, shared, worker(0), warp - 4);
  }
}

}  // namespace ropewalk::cuda::sm90
