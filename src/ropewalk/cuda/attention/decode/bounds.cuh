// Sizes a decode launch. The host sees no lengths, but the shapes bound them.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda::decode {

template <class Shape>
struct Bounds {
  int64_t splits;  // of all units
  bool has_long_splits;
  int buffers_per_worker;

  explicit Bounds(const AttentionJob& job) {
    const AttentionParams& p = job.params;
    const int64_t keys = Min(MostKeys(p.table, p.num_sequences), job.max_decode_keys);
    const bool overhangs = p.mask.window > 0 || p.table.window_start;
    const int64_t tiles = Max<int64_t>(1, CeilDiv<int64_t>(keys, Shape::kKeys) + overhangs);
    const int rows = Min(p.q_indptr ? p.num_tokens : 1, job.max_decode_tokens) * job.group.value;
    const int64_t unit_splits = Min<int64_t>(
        tiles + p.num_sequences - 1, int64_t{p.num_sequences} << MaxSplitsLog2(p, 1, tiles));
    splits = unit_splits * p.num_kv_heads * CeilDiv(rows, Shape::kTileRows);
    const int64_t seen = p.mask.window > 0 ? Min<int64_t>(keys, p.mask.window) : keys;
    has_long_splits = seen >= 8 * Shape::kKeys * unit_splits;
    const int blocks = CeilDiv(Min(rows, Shape::kTileRows), kBlockRows);
    const int64_t unit_buffers = Min<int64_t>(tiles, 1 << MaxSplitsLog2(p, 1, tiles)) - 1;
    buffers_per_worker = static_cast<int>(Min<int64_t>(unit_buffers * blocks, kMaxPartialBuffers));
  }

  size_t PartialBufferBytes(int workers) const {
    return sizeof(float4) * Shape::Result::kBufferWords * buffers_per_worker * workers;
  }

  static KvDescriptors Descriptors(const AttentionJob& job, const Kernel& kernel, Stream stream) {
    if (!UsesHopperPath(stream.device) || !kernel.BuiltForHopper()) return {};
    return DescribePages(job.params, Shape::kBand, Shape::KvTile::kPanels);
  }

  Plan PlanFor(const AttentionJob& job, void* partial_buffers, int workers, int stages,
               bool has_pdl) const {
    // Keys that only one unit reads should not push other data out of L2.
    const bool read_once = job.group.value <= Shape::kTileRows;
    const AttentionParams& p = job.params;
    // The other features read memory for a row that does not exist.
    const bool plain = IsPlain(p.mask) && !p.bias && !p.k_scales && !p.v_scales && !p.sinks &&
                       !p.mask.tree_indptr && p.rotation.dim == 0;
    const bool few_rows =
        int64_t{p.num_tokens} * job.group.value <= int64_t{kBlockRows} * p.num_sequences;
    return {static_cast<float4*>(partial_buffers),
            buffers_per_worker,
            Divisor::Of(workers),
            stages,
            Shape::Bytes(stages),
            read_once ? ptx::CacheHint::kEvictFirst : ptx::CacheHint::kEvictNormal,
            !Shape::kWide && plain && few_rows && p.constant_indices && has_pdl};
  }
};

}  // namespace ropewalk::cuda::decode
