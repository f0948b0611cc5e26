// Sizes a decode launch. The host sees no lengths, but the shapes bound them.
#pragma once

#include <bit>

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda::decode {

template <class Shape>
struct Bounds {
  static constexpr int64_t kLeastPrefetchedBytes = 24 << 20;

  int64_t splits;  // of all units
  int64_t bytes;   // of all keys and values that rows see
  int tile_rows;
  bool has_long_splits;
  int worker_words = 0;

  Bounds(const AttentionJob& job, const DeviceProperties& gpu) {
    const AttentionParams& p = job.params;
    const int64_t own_keys = job.max_long_decode_tokens > 0 ? kMaxCount : job.max_decode_keys;
    const int64_t keys =
        Min<int64_t>(MostKeys(p.table, p.num_sequences), own_keys * p.num_sequences);
    const bool overhangs = p.mask.window > 0 || p.table.window_start;
    const int64_t tiles = Max<int64_t>(1, CeilDiv<int64_t>(keys, Shape::kKeys) + overhangs);
    const int rows = Min(p.q_indptr ? p.num_tokens : 1, job.max_decode_tokens) * job.group.value;
    const auto most_splits = [&](int rows) {
      return int64_t{1} << DecodeSplitsLog2(p, rows, tiles);
    };
    const int64_t unit_splits = Min(tiles + p.num_sequences - 1, p.num_sequences * most_splits(1));
    const int64_t seen =
        p.mask.window > 0 ? Min(keys, int64_t{p.mask.window} * p.num_sequences) : keys;
    bytes = seen * p.num_kv_heads * (p.qk_dim + p.v_dim) * Shape::kElementBytes;
    // Where workers would idle, each block of rows takes one of its own, and L2 serves the keys to
    // all. With wide heads that repeats much work, so each worker must have one split or few tiles.
    const int64_t head_splits = unit_splits * p.num_kv_heads;
    const int64_t mean_blocks =
        CeilDiv<int64_t>(int64_t{p.num_tokens} * job.group.value, kBlockRows * p.num_sequences);
    const bool spreads =
        Shape::kWide
            ? Min(head_splits, tiles * p.num_kv_heads / 8) * mean_blocks <= gpu.multiprocessors
            : head_splits <= 4 * gpu.multiprocessors;
    tile_rows = spreads ? kBlockRows : Shape::kTileRows;
    // A graph keeps its scratch, so a decode takes room for the rows of one token.
    if (HasOneTokenEach(p))
      tile_rows = Min<int>(tile_rows, std::bit_ceil<uint32_t>(Max(job.group.value, 4)));
    splits = head_splits * CeilDiv(rows, tile_rows);
    has_long_splits = seen >= 8 * Shape::kKeys * unit_splits;
    for (int pairs = 1; pairs <= CeilDiv(Min(rows, tile_rows), 2); ++pairs) {
      const int partials = MostPublished(Min(tiles, most_splits(2 * pairs - 1)));
      worker_words = Max(worker_words, partials * pairs * Shape::kPairWords);
    }
  }

  size_t PartialBytes(int workers) const { return sizeof(float4) * worker_words * workers; }

  static KvDescriptors Descriptors(const AttentionJob& job, bool has_tma) {
    return has_tma ? DescribePages(job.params, Shape::kBand, Shape::KvTile::kPanels)
                   : KvDescriptors{};
  }

  Plan PlanFor(const AttentionJob& job, float4* partials, int workers, int stages,
               bool has_pdl) const {
    const AttentionParams& p = job.params;
    const bool few_rows =
        int64_t{p.num_tokens} * job.group.value <= int64_t{kBlockRows} * p.num_sequences;
    // Scheduling takes longer for many sequences. Little work has no bandwidth to gain.
    const bool fills_gpu = bytes >= kLeastPrefetchedBytes && 10 * splits >= 9 * workers;
    const int prefetched_rows = !fills_gpu ? 0 : p.num_sequences < 32 ? 64 : 256;
    // Keys that only one unit reads should not push other data out of L2.
    const bool read_once = tile_rows <= kBlockRows ? few_rows : job.group.value <= tile_rows;
    // The other features read memory for a row that does not exist.
    const bool plain = IsPlain(p.mask) && !p.bias && !p.k_scales && !p.v_scales && !p.sinks &&
                       !p.mask.tree_indptr && p.rotation.dim == 0;
    return {partials,
            worker_words,
            Divisor::Of(workers),
            std::countr_zero<uint32_t>(tile_rows),
            stages,
            Shape::Bytes(stages),
            read_once ? ptx::CacheHint::kEvictFirst : ptx::CacheHint::kEvictNormal,
            !Shape::kWide && plain && few_rows && p.constant_indices && has_pdl,
            prefetched_rows};
  }
};

}  // namespace ropewalk::cuda::decode
