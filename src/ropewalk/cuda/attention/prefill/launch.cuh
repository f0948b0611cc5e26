// The host side of the kernel for all sequences: tile and cluster sizes, TMA descriptors and
// scratch.
#pragma once

#include "ropewalk/cuda/attention/decode/bounds.cuh"
#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/attention/prefill/kernel.cuh"
#include "ropewalk/cuda/attention/prefill/split_bounds.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda::prefill {

// With `caps`, for the instance that always has a soft cap.
inline bool NeedsExtras(const AttentionJob& job, bool caps = false) {
  const AttentionParams& p = job.params;
  const bool shaped = caps ? job.scores.cap == 0 || p.k_scales : job.scores.shaped;
  return p.mask.tree_indptr || shaped || p.table.sink_tokens ||
         (!p.table.IsOnePageEach() && p.table.page_size % 8 != 0);
}

template <DType kType, int kDim, int kFeatures>
void Launch(const AttentionJob& job, Stream stream) {
  using Layout = PrefillLayout<kDim, kFeatures>;
  using Shape = decode::Shape<Element<kType>, Layout::kFp8, kDim == 192 ? 256 : kDim>;
  static_assert(sizeof(Layout) <= (Layout::kHopper ? 227 * 1024 : kLeastSharedBytes));
  const AttentionParams& p = job.params;
  const DeviceProperties& gpu = PropertiesOf(stream.device);
  const int group = job.group.value;
  const int mean_rows = p.num_tokens * group / p.num_sequences;
  const auto whole_tokens = [group](int rows) {
    return group <= rows ? rows / group * group : rows;
  };
  const auto waves = [&](int rows, int cluster_size) {
    return CeilDiv<int64_t>(
        int64_t{CeilDiv(mean_rows, rows * cluster_size)} * p.num_sequences * p.num_kv_heads,
        gpu.multiprocessors / cluster_size);
  };
  // Where blocks would idle, each takes the rows of one warpgroup, unless KV splits depend on that.
  const bool spreads = Layout::kHopper && job.split_rule.least_keys == 0 && group <= 64 &&
                       waves(whole_tokens(64), 1) <= 1;
  const int tile_rows = whole_tokens(spreads ? 64 : Layout::kRows);
  const KvDescriptors pages = !Layout::kHopper ? KvDescriptors{}
                              : Layout::kWide  ? DescribePages(p, 8, Layout::KeyTile::kPanels)
                                               : DescribePages(p, 64, 1);
  // Two blocks that share their keys halve the reads from L2, unless one is often left without
  // rows, or that makes one more of a few waves.
  const bool pairs =
      !spreads &&
      (mean_rows >= 8 * tile_rows || (mean_rows > 0 && mean_rows % (2 * tile_rows) == 0)) &&
      (waves(tile_rows, 2) == waves(tile_rows, 1) || waves(tile_rows, 1) > 8);
  const int cluster_size = Layout::kHopper && kDim > 64 && pairs && pages.k.box_rows ? 2 : 1;
  const int layout_start =
      Layout::kHopper ? 0 : (gpu.shared_bytes_per_block - sizeof(Layout)) / 1024 * 1024;
  const int tile_bytes = layout_start + Layout::kTileBytes;
  const int workers =
      Layout::kHopper || Shape::StagesWithin(tile_bytes / 2) >= 2 ? Layout::kWorkers : 1;
  const Kernel kernel(AttentionKernel<Shape, Layout>, stream, kPrefillThreads,
                      layout_start + sizeof(Layout));
  // Idle blocks slow a short prompt's start. Only many keys could give them decodes or splits.
  const int cluster_rows = tile_rows * cluster_size;
  const int64_t most_tiles =
      (int64_t{p.num_tokens} * group + int64_t{p.num_sequences} * (cluster_rows - 1)) /
      cluster_rows * p.num_kv_heads;
  const bool few_keys = HasOnlyPrompts(p) && !Layout::kMostlyDecode;
  const int blocks =
      Min<int64_t>(gpu.multiprocessors / cluster_size, few_keys ? most_tiles : kMaxCount) *
      cluster_size;
  const decode::Bounds<Shape> bounds(job, gpu);
  const int partials = ParallelPartials<Layout>(job, cluster_size);
  const size_t decode_bytes = bounds.PartialBytes(blocks * workers);
  const Scratch scratch(stream, {decode_bytes + partials * kPartialBytes<Layout>,
                                 partials > 0 ? blocks * sizeof(WorkTile) : 0});
  PrefillJob launch{
      .pages = pages,
      .decode_pages = bounds.Descriptors(job, Layout::kHopper),
      .job = job,
      .scheduler =
          SchedulerParams::Of(job, scratch.header()->scheduler, tile_rows, cluster_size, partials),
      .decode = bounds.PlanFor(job, scratch.partials(), blocks * workers,
                               Shape::StagesWithin(tile_bytes / workers), kernel.BuiltForHopper()),
      .splits = {scratch.partials() + decode_bytes / sizeof(float4),
                 static_cast<WorkTile*>(scratch.workspace()), scratch.header()->combine},
      .workers = workers,
      .layout_start = layout_start};
  if (Layout::kHopper) launch.q = DescribeRows(p, p.q, p.padding.q_gap, p.qk_dim, tile_rows);
  if (Layout::kHopper && tile_rows % 16 == 0)
    launch.out = DescribeRows(p, {p.out.data, p.out.token_stride, p.out.head_stride},
                              p.padding.out_gap, p.v_dim, 16);
  launch.fits_prefill_copy =
      IsPlain(p.mask) && (Layout::kHasExtras || (!NeedsExtras(job, kFeatures & kSoftCap) &&
                                                 pages.k.box_rows && launch.q.box_rows));
  kernel.Launch(blocks, &launch, true, cluster_size);
}

}  // namespace ropewalk::cuda::prefill

namespace ropewalk::cuda {

template <DType kType, int kDim>
void sm80::Launch(const AttentionJob& job, Stream stream) {
  using enum prefill::Features;
  if (IsFp8(job.params.kv_dtype))
    return prefill::Launch<kType, kDim, kSplits | kBias | kFp8Pages>(job, stream);
  prefill::Launch<kType, kDim, kSplits | kBias>(job, stream);
}

// Prompts are up to 8% faster in a kernel without split-KV, and the code for a bias would make the
// others spill. The instances of 192 and for MLA take no bias. A batch of few tokens is probably
// all decode.
template <DType kType, int kDim>
void sm90::Launch(const AttentionJob& job, Stream stream) {
  using enum prefill::Features;
  const AttentionParams& p = job.params;
  const bool like_decode = TakesDecodeKernel(job, CeilDiv(p.num_tokens, p.num_sequences),
                                             MostKeys(p.table, p.num_sequences) / p.num_sequences);
  constexpr int kUsual = kWgmma | kSplits;
  if constexpr (kDim <= kMaxNarrowDim && kDim != 192) {
    if (p.bias) return prefill::Launch<kType, kDim, kWgmma | kBias>(job, stream);
    if (IsFp8(p.kv_dtype)) {
      if (like_decode)
        return prefill::Launch<kType, kDim, kUsual | kFp8Pages | kDecodeFirst>(job, stream);
      if (!prefill::NeedsExtras(job))
        return prefill::Launch<kType, kDim, kUsual | kFp8Pages>(job, stream);
      return prefill::Launch<kType, kDim, kUsual | kFp8Pages | kExtras>(job, stream);
    }
    if constexpr (kDim > 64) {
      if (!like_decode && !prefill::NeedsExtras(job, true))
        return prefill::Launch<kType, kDim, kUsual | kSoftCap>(job, stream);
    }
    if (!like_decode && prefill::NeedsExtras(job))
      return prefill::Launch<kType, kDim, kUsual | kExtras>(job, stream);
  }
  if constexpr (kDim != 192 && kDim != kMaxHeadDim) {
    if (like_decode) return prefill::Launch<kType, kDim, kUsual | kDecodeFirst>(job, stream);
  }
  if constexpr (kDim <= kMaxNarrowDim) {
    if (job.split_rule.least_keys == 0) return prefill::Launch<kType, kDim, kWgmma>(job, stream);
  }
  prefill::Launch<kType, kDim, kUsual | (kDim == kMaxHeadDim ? kBias : 0)>(job, stream);
}

}  // namespace ropewalk::cuda
