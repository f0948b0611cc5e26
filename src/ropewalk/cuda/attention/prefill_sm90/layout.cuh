// The sizes and the shared memory of the Hopper kernel.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/attention/prefill_epilogue.cuh"
#include "ropewalk/cuda/attention/prefill_mask.cuh"
#include "ropewalk/cuda/primitives/pipeline.cuh"

namespace ropewalk::cuda::sm90 {

struct SplitMemory {
  float4* partials;  // those of parallel splits, and then each block's own
  WorkTile* units;   // the first split of each parallel unit
  uint32_t* counters;
};

// What a block does once the work tiles have run out.
struct Ending {
  int parallel_units;
  bool may_wait;  // for all other blocks, since they have started
};

struct PrefillJob {
  TmaDescriptor q, out;
  KvDescriptors pages, decode_pages;
  AttentionJob job;
  SchedulerParams scheduler;
  decode::Plan decode;
  SplitMemory splits;
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kPrefillThreads = kGroupThreads * (1 + kConsumerGroups);
inline constexpr int kTileBytes = 224 * 1024;

template <int kDim, bool kMaySplit, bool kHasBiasCode>
struct PrefillLayout {
  static constexpr bool kSplitKv = kMaySplit;
  static constexpr bool kMayBias = kHasBiasCode;
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr bool kMla = kDim > kMaxHeadDim;  // V is the start of K
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kDim == 192 ? 128 : Min(kDim, kMaxLatentValueDim);
  static constexpr int kRows = kWide ? 64 : 64 * kConsumerGroups;
  static constexpr int kKeys = kDim >= 256 ? 64 : 128;
  static constexpr int kPartials = kRows / kPartialRows;
  static constexpr int kThreadOutputs = kRows * kValueDim / (kConsumerGroups * kGroupThreads);
  static constexpr int kWorkers = kWide ? 1 : kConsumerGroups;
  static constexpr int kQueryStages = kDim <= 128 ? 2 : 1;
  static constexpr int kKvStages = kDim == 64 ? 4 : kWide && !kMla ? 1 : 2;
  using QueryTile = Tile<kRows, 2 * kKeyDim>;
  // One copy brings a band of wide rows, where each panel would otherwise take its own.
  using KeyTile = Tile<kKeys, 2 * kKeyDim, kWide ? 8 : kKeys>;
  using ValueTile = Tile<kKeys, 2 * kValueDim, kWide ? 8 : kKeys>;
  using StagingTile = Tile<16, kDim == 128 || kDim == 256 ? 256 : 128>;
  static constexpr int kKeyStart = kQueryStages * QueryTile::kBytes;
  static constexpr int kValueStart = kKeyStart + kKvStages * KeyTile::kBytes;
  static constexpr int kStagingStart = kValueStart + (kMla ? 0 : kKvStages * ValueTile::kBytes);
  static_assert(kStagingStart + kRows / 16 * StagingTile::kBytes <= kTileBytes);

  // The workers of the decode kernel use these first. The swizzle needs each tile at a multiple of
  // 1,024 bytes.
  char tiles[kTileBytes];
  decode::Signals workers[kWorkers];
  ptx::Barrier tiles_free;
  Pipeline<kQueryStages> queries;
  Pipeline<kKvStages> keys, values;
  SharedQueue<WorkTile> work_tiles;
  ptx::Barrier work_ending;  // its last keys are about to be loaded
  Ending ending;
  SharedQueue<uint32_t> tile_indices;  // from the cluster's first block
  Pipeline<1> handed;                  // from the first warpgroup to the second, with wide heads
  float2 factors[kWide ? kGroupThreads : 1];

  // Short prompts through the cache skip the decode workers, and look up their first pages before
  // the PDL wait. Only the consumers then wait, and `tiles_free` passes that on to the producers.
  __device__ __forceinline__ static bool StartsEarly(const AttentionJob& job) {
    return !kSplitKv && job.params.constant_indices &&
           !TakesDecodeKernel(job, job.params.least_tokens);
  }

  // For a whole warp.
  __device__ __forceinline__ void Init(int cluster_size) {
    if (Lane() == 0) tiles_free.Init(32 * kConsumerWarps + (cluster_size - 1) * kConsumerWarps);
    if (Lane() == 0) work_ending.Init(1);
    queries.Init(32 * kConsumerWarps);
    // Of a wide head's two warpgroups, only the first reads keys that are not also values.
    keys.Init((kWide && !kMla ? kConsumerWarps / 2 : kConsumerWarps) * cluster_size);
    values.Init(kConsumerWarps * cluster_size);
    if (kWide) handed.Init(kGroupThreads, kGroupThreads);
    work_tiles.Init();
    tile_indices.Init();
  }

  __device__ __forceinline__ static uint32_t QueryOffset(PipelineState at) {
    return at.stage * QueryTile::kBytes;
  }
  __device__ __forceinline__ static uint32_t KeyOffset(PipelineState at) {
    return kKeyStart + at.stage * KeyTile::kBytes;
  }
  __device__ __forceinline__ static uint32_t ValueOffset(PipelineState at) {
    return kValueStart + at.stage * ValueTile::kBytes;
  }
  __device__ __forceinline__ QueryTile Queries(PipelineState at) const {
    return {ptx::SharedAddress(tiles) + QueryOffset(at)};
  }
  __device__ __forceinline__ KeyTile Keys(PipelineState at) const {
    return {ptx::SharedAddress(tiles) + KeyOffset(at)};
  }
  __device__ __forceinline__ ValueTile Values(PipelineState at) const {
    return {ptx::SharedAddress(tiles) + ValueOffset(at)};
  }
  __device__ __forceinline__ StagingTile Staging(int warp) const {
    return {ptx::SharedAddress(tiles) + kStagingStart + warp * StagingTile::kBytes};
  }
};

}  // namespace ropewalk::cuda::sm90
