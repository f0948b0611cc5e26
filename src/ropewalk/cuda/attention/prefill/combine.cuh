// Who combines the prefill's parallel splits. When the work tiles have run out, the blocks that
// may wait for the others share out the slices of the partials, one to a consumer warp.
#pragma once

#include "ropewalk/cuda/attention/prefill/partials.cuh"

namespace ropewalk::cuda::prefill {

// For one thread of every block, while its consumers still work. A block that waited while another
// had yet to start could keep it off the GPU for good, so it may only leave.
__device__ __forceinline__ Combiners MeetOtherBlocks(uint32_t* counters, bool may_wait) {
  constexpr uint32_t kWaiting = 1 << 16;  // the low half counts the blocks that have arrived
  ptx::FenceAcrossBlocks();
  uint32_t word = atomicAdd(counters, may_wait ? kWaiting + 1 : 1);
  if (!may_wait) return {};
  const uint32_t rank = word / kWaiting;
  for (word += kWaiting + 1; word % kWaiting < gridDim.x;) word = ptx::LoadRelaxed(counters);
  ptx::FenceAcrossBlocks();
  return {word / kWaiting, rank};
}

// For the same thread. The last to come clears the count.
__device__ __forceinline__ void LeaveMeeting(uint32_t* counters, Combiners combiners) {
  if (combiners.count > 0 && atomicInc(counters + 1, combiners.count - 1) == combiners.count - 1)
    counters[0] = 0;
}

template <class T, class Layout>
__device__ __forceinline__ void CombineSlice(const PrefillJob& launch, const WorkTile& work,
                                             int partial, int slice, uint32_t stages) {
  const AttentionJob& job = launch.job;
  const AttentionParams& p = job.params;
  const ParallelSplit& parallel = work.parallel;
  const PartialWords words = SliceAt<Layout>(launch, parallel.first_partial + partial, slice);
  const int stride = parallel.partials * kPartialWords<Layout>;
  Slice total;
  total.CombinePublished<Layout::kTileBytes / kConsumerWarps, 2, kMaxUnitSplits>(
      words, 0, parallel.splits, kMaxCount, stages, job.scores.scale_log2,
      [stride](int split) { return split * stride; }, [] {});
  const int row = kPartialRows * partial;
  const float2 factors = FinishRows(job, work, row, {{total.rows[0], total.rows[1]}}, slice == 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int packed = work.first_row + row + Lane() / 4 + 8 * half;
    const PackedRow to = Unpack(job, work.sequence, work.kv_head, packed);
    T* line = static_cast<T*>(p.out.data) + p.OutOffset(work.sequence.index, to.token, to.head) +
              Lane() % 4 * 2;
    const float factor = half ? factors.y : factors.x;
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) {
      const int feature = kSliceFeatures * slice + 8 * i;
      const float* pair = total.values[i] + 2 * half;
      if (packed < work.end_row && feature < p.v_dim)
        *reinterpret_cast<uint32_t*>(line + feature) = Pack<T>(pair[0] * factor, pair[1] * factor);
    }
  }
}

template <class T, class Layout>
__device__ __forceinline__ void CombineParallelSplits(const PrefillJob& launch, Layout& shared,
                                                      int warp) {
  constexpr uint32_t kSlices = Layout::kValueDim / kSliceFeatures;
  const int units = shared.parallel_units;
  if (units == 0) return;
  // The tiles' memory stages the slices.
  ptx::SyncNamed(kConsumerBarrier, 32 * kConsumerWarps);
  shared.met.Wait(0);
  const Combiners combiners = shared.combiners;
  if (combiners.count == 0) return;
  const uint32_t stages =
      ptx::SharedAddress(shared.tiles) + warp * (Layout::kTileBytes / kConsumerWarps);
#pragma unroll 1
  for (uint32_t task = warp * combiners.count + combiners.rank;
       task < units * Layout::kPartials * kSlices; task += kConsumerWarps * combiners.count) {
    const int partial = task / kSlices / units, slice = task % kSlices;
    const WorkTile work = launch.splits.units[task / kSlices % units];
    if (work.first_row + kPartialRows * partial < work.end_row &&
        kSliceFeatures * slice < launch.job.params.v_dim)
      CombineSlice<T, Layout>(launch, work, partial, slice, stages);
  }
}

}  // namespace ropewalk::cuda::prefill
