// The host side of the Hopper kernel: tile and cluster sizes, TMA descriptors and scratch.
#pragma once

#include "ropewalk/cuda/attention/decode/bounds.cuh"
#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/attention/prefill_sm90/split_bounds.cuh"
#include "ropewalk/cuda/attention/sm90/kernel.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda::sm90 {

template <DType kType, class Layout>
void LaunchLayout(const AttentionJob& job, Stream stream) {
  constexpr int kDim = Layout::kKeyDim;
  using Shape = decode::Shape<Element<kType>, false, kDim == 192 ? 256 : kDim>;
  static_assert(sizeof(Layout) <= 227 * 1024);
  const AttentionParams& p = job.params;
  const int group = job.group.value;
  const int tile_rows = group <= Layout::kRows ? Layout::kRows / group * group : Layout::kRows;
  // Two blocks that share their keys halve the reads from L2, unless one is often left without
  // rows.
  const int mean_rows = p.num_tokens * group / p.num_sequences;
  const int cluster_size = kDim > 64 && (mean_rows >= 8 * tile_rows ||
                                         (mean_rows > 0 && mean_rows % (2 * tile_rows) == 0))
                               ? 2
                               : 1;
  const Kernel kernel(AttentionKernel<Shape, Layout>, stream, kPrefillThreads, sizeof(Layout));
  const int blocks = PropertiesOf(stream.device).multiprocessors / cluster_size * cluster_size;
  const decode::Bounds<Shape> bounds(job);
  const int workers = blocks * Layout::kWorkers;
  const SplitBounds<Layout> splits(job, blocks, cluster_size);
  const Scratch scratch(stream, {bounds.PartialBufferBytes(workers), splits.Bytes()});
  const PrefillJob launch{
      DescribeRows(p, p.q, p.padding.q_gap, p.qk_dim, tile_rows),
      tile_rows % 16 == 0 ? DescribeRows(p, {p.out.data, p.out.token_stride, p.out.head_stride},
                                         p.padding.out_gap, p.v_dim, 16)
                          : TmaDescriptor{},
      Layout::kWide ? DescribePages(p, 8, Layout::KeyTile::kPanels) : DescribePages(p, 64, 1),
      bounds.Descriptors(job),
      job,
      SchedulerParams::Of(job, scratch.header()->scheduler, tile_rows, cluster_size, splits.rule,
                          splits.parallel_partials),
      bounds.PlanFor(job, scratch.partial_buffers(), workers,
                     Shape::StagesWithin(kTileBytes / Layout::kWorkers)),
      splits.MemoryIn(scratch)};
  kernel.Launch(blocks, &launch, true, cluster_size);
}

// Prompts are up to 8% faster in a kernel without split-KV, and the code for a bias would make the
// others spill. The instances of 192 and for MLA take no bias.
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  if constexpr (kDim <= kMaxNarrowDim) {
    if constexpr (kDim != 192) {
      if (job.params.bias)
        return LaunchLayout<kType, PrefillLayout<kDim, false, true>>(job, stream);
    }
    if (!MaySplit<kDim>(job.params))
      return LaunchLayout<kType, PrefillLayout<kDim, false, false>>(job, stream);
  }
  LaunchLayout<kType, PrefillLayout<kDim, true, kDim == kMaxHeadDim>>(job, stream);
}

}  // namespace ropewalk::cuda::sm90
