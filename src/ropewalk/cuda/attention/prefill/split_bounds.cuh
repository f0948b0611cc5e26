// The room that the parallel splits of a call may need, from its shapes alone.
#pragma once

#include "ropewalk/cuda/attention/prefill/partials.cuh"

namespace ropewalk::cuda::prefill {

template <class Layout>
inline constexpr size_t kPartialBytes = kPartialWords<Layout> * sizeof(float4);

template <class Layout>
int ParallelPartials(const AttentionJob& job, int cluster_size) {
  constexpr size_t kMostBytes = size_t{Layout::kWide ? 72 : 36} << 20;
  const AttentionParams& p = job.params;
  const int keys = MostKeys(p.table, p.num_sequences);
  // Where the shapes speak against parallel splits, their room would be held for nothing.
  const bool like_decode = HasOneTokenEach(p) && TakesDecodeKernel(job, 1, keys);
  if (!Layout::kSplitKv || job.split_rule.least_keys == 0 || like_decode || HasOnlyPrompts(p))
    return 0;
  return static_cast<int>(
      Min<int64_t>(int64_t{p.num_sequences} * cluster_size * kMaxSequenceSplits * Layout::kPartials,
                   kMostBytes / kPartialBytes<Layout>));
}

}  // namespace ropewalk::cuda::prefill
