// The split-KV combine for parallel splits, inside the same launch. When the work tiles run out,
// all blocks meet at a grid-wide counter. Each consumer warp then merges a few columns of
// one partial through all the splits, in order.
#pragma once

#include "ropewalk/cuda/attention/prefill/partials.cuh"

namespace ropewalk::cuda::prefill {

inline constexpr int kCombineColumns = 4;

// The splits pass through a `cp.async` pipeline, which keeps many loads in flight in a short loop.
template <class T, class Layout>
__device__ __forceinline__ void CombineColumns(const PrefillJob& launch, const WorkTile& work,
                                               int partial, int first_column, uint32_t stages) {
  constexpr int kStages = Layout::kHopper ? 8 : 4;
  constexpr int kWordBytes = 32 * sizeof(float4), kSplitBytes = (1 + kCombineColumns) * kWordBytes;
  static_assert(kStages * kSplitBytes <= Layout::kTileBytes / kConsumerWarps);
  using Part = PartialView<Layout>;
  const AttentionJob& job = launch.job;
  const AttentionParams& p = job.params;
  const ParallelSplit& parallel = work.parallel;
  const auto place = [stages](uint32_t split, int word) {
    return stages + split % kStages * kSplitBytes + word * kWordBytes + Lane() * sizeof(float4);
  };
  RowSoftmax softmax;
  float4 totals[kCombineColumns];
#pragma unroll 1
  for (int split = 1 - kStages; split < parallel.splits; ++split) {
    if (const int ahead = split + kStages - 1; ahead < parallel.splits) {
      const Part part(launch.splits.partials,
                      parallel.first_partial + ahead * parallel.partials + partial,
                      first_column / Part::kColumns);
      ptx::CopyAsync<16>(place(ahead, kCombineColumns), part.SoftmaxWord());
#pragma unroll
      for (int i = 0; i < kCombineColumns; ++i)
        ptx::CopyAsync<16>(place(ahead, i), part.Column(first_column % Part::kColumns + i));
    }
    ptx::CommitCopies();
    if (split < 0) continue;
    ptx::WaitCopies<kStages - 1>();
    const RowSoftmax next = Part::SoftmaxOf(ptx::Shared<float4>(place(split, kCombineColumns)));
    const SplitCombiner combine(softmax, next, job.scores.scale_log2);
    if (split == 0) softmax = next;
#pragma unroll
    for (int i = 0; i < kCombineColumns; ++i) {
      const float4 word = ptx::Shared<float4>(place(split, i));
      totals[i] = split == 0 ? word : combine(totals[i], word);
    }
  }
  const int row = kPartialRows * partial;
  const float2 factors = FinishRows(job, work, row, softmax, first_column == 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int packed = work.first_row + row + Lane() / 4 + 8 * half;
    const PackedRow to = Unpack(job, work.sequence, work.kv_head, packed);
    T* line = static_cast<T*>(p.out.data) + p.OutOffset(work.sequence.index, to.token, to.head) +
              Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCombineColumns; ++i) {
      const int feature = 8 * (first_column + i);
      const float4 total = totals[i];
      if (packed < work.end_row && feature < p.v_dim) {
        *reinterpret_cast<uint32_t*>(line + feature) =
            half ? Pack<T>(total.z * factors.y, total.w * factors.y)
                 : Pack<T>(total.x * factors.x, total.y * factors.x);
      }
    }
  }
}

// For one thread of every block. A block that waited while another had yet to start could keep it
// off the GPU for good, so it may only leave; then the count is 0.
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

template <class T, class Layout>
__device__ __forceinline__ void CombineParallelSplits(const PrefillJob& launch, Layout& shared,
                                                      int warp) {
  constexpr uint32_t kPartialTasks = Layout::kValueDim / 8 / kCombineColumns;
  const Ending ending = shared.ending;
  if (ending.parallel_units == 0) return;
  uint32_t* counters = launch.splits.counters;
  const bool leads = warp == 0 && Lane() == 0;
  ptx::SyncNamed(kConsumerBarrier, 32 * kConsumerWarps);
  if (leads) shared.combiners = MeetOtherBlocks(counters, ending.may_wait);
  __syncwarp();
  ptx::SyncNamed(kConsumerBarrier, 32 * kConsumerWarps);
  const Combiners combiners = shared.combiners;
  if (combiners.count == 0) return;
  const uint32_t passed = leads ? atomicInc(counters + 1, combiners.count - 1) : 0;
  const uint32_t stages =
      ptx::SharedAddress(shared.tiles) + warp * (Layout::kTileBytes / kConsumerWarps);
  const uint32_t tasks = ending.parallel_units * Layout::kPartials * kPartialTasks;
#pragma unroll 1
  for (uint32_t task = warp * combiners.count + combiners.rank; task < tasks;
       task += kConsumerWarps * combiners.count) {
    const uint32_t partials = task / kPartialTasks, column = task % kPartialTasks * kCombineColumns;
    const int partial = partials / ending.parallel_units;
    const WorkTile work = launch.splits.units[partials % ending.parallel_units];
    if (work.first_row + kPartialRows * partial < work.end_row &&
        8 * column < launch.job.params.v_dim)
      CombineColumns<T, Layout>(launch, work, partial, column, stages);
  }
  if (leads && passed == combiners.count - 1) counters[0] = 0;
}

}  // namespace ropewalk::cuda::prefill
