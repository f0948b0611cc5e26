// The room that the splits of a call may need, from its shapes alone.
#pragma once

#include "ropewalk/cuda/attention/prefill/partials.cuh"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda::prefill {

template <class Layout>
struct SplitBounds {
  static constexpr size_t kPartialBytes = PartialView<Layout>::kPartialWords * sizeof(float4);
  static constexpr size_t kMostParallelBytes = size_t{Layout::kWide ? 72 : 36} << 20;

  int own_partials = 0;
  int parallel_partials = 0;

  SplitBounds(const AttentionJob& job, int blocks, int cluster_size) {
    const AttentionParams& p = job.params;
    const int keys = MostKeys(p.table, p.num_sequences);
    if (!Layout::kSplitKv || job.split_rule.least_keys == 0) return;
    own_partials = blocks * Layout::kPartials;
    // Where the shapes speak against parallel splits, their room would be held for nothing.
    const bool like_decode = p.num_tokens <= p.num_sequences && TakesDecodeKernel(job, 1, keys);
    const bool like_prompts = keys / 2 < p.num_tokens;
    if (like_decode || like_prompts) return;
    parallel_partials = static_cast<int>(Min<int64_t>(
        int64_t{p.num_sequences} * cluster_size * kMaxSequenceSplits * Layout::kPartials,
        kMostParallelBytes / kPartialBytes));
  }

  size_t Bytes() const {
    return (parallel_partials + own_partials) * kPartialBytes +
           own_partials / Layout::kPartials * sizeof(WorkTile);
  }

  SplitMemory MemoryIn(const Scratch& scratch) const {
    auto* partials = static_cast<float4*>(scratch.workspace());
    float4* end =
        partials + (parallel_partials + own_partials) * PartialView<Layout>::kPartialWords;
    return {partials, reinterpret_cast<WorkTile*>(end), scratch.header()->combine};
  }
};

}  // namespace ropewalk::cuda::prefill
