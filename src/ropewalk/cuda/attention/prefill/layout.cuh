// The sizes and the shared memory of the kernel for all sequences.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/attention/prefill/epilogue.cuh"
#include "ropewalk/cuda/attention/prefill/mask.cuh"
#include "ropewalk/cuda/primitives/pipeline.cuh"

namespace ropewalk::cuda::prefill {

struct SplitMemory {
  float4* partials;
  WorkTile* units;  // the first split of each parallel unit
  uint32_t* counters;
};

// The blocks that share the combine.
struct Combiners {
  uint32_t count, rank;
};

struct PrefillJob {
  TmaDescriptor q, out;
  KvDescriptors pages, decode_pages;
  AttentionJob job;
  bool fits_prefill_copy;  // if it has no decode
  SchedulerParams scheduler;
  decode::Plan decode;
  SplitMemory splits;
  // Of the portable kernel, whose decode workers also take what the GPU has before the layout.
  int workers, layout_start;
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kConsumerBarrier = decode::kFirstWorkerBarrier + kConsumerGroups;
inline constexpr int kPrefillThreads = kGroupThreads * (1 + kConsumerGroups);

// What an instance has code for, and in which order.
enum Features {
  kWgmma = 1,
  kSplits = 2,
  kBias = 4,
  kFp8Pages = 8,
  kNoDecode = 16,     // nor the rare masks, nor without kExtras what that names
  kDecodeFirst = 32,  // the decode consumers' code
  kExtras = 64,       // in the prefill's copy: trees, shaped scores, and loads that TMA cannot make
  kSoftCap = 128,     // in that copy, for every score
};

template <int kDim, int kFeatures>
struct PrefillLayout {
  static constexpr bool kHopper = kFeatures & kWgmma;
  static constexpr bool kSplitKv = kFeatures & kSplits;
  static constexpr bool kMayBias = kFeatures & kBias;
  static constexpr bool kFp8 = kFeatures & kFp8Pages;
  static constexpr bool kOnlyPrefill = kFeatures & kNoDecode;
  static constexpr bool kHasExtras = kFeatures & kExtras;
  static constexpr bool kBare = kOnlyPrefill && !kHasExtras;
  static constexpr bool kAlwaysCapped = kOnlyPrefill && kFeatures & kSoftCap;
  static constexpr bool kMostlyDecode = kFeatures & kDecodeFirst;
  static constexpr int kTileBytes = (kHopper ? 224 : 96) * 1024;
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr bool kMla = kDim > kMaxHeadDim;  // V is the start of K
  static constexpr bool kHasPrefillCopy = kHopper && !kMayBias && !kMostlyDecode;
  using PrefillCopy = PrefillLayout<kDim, kFeatures | kNoDecode>;
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kTilesOf<kDim>.value_dim;
  static constexpr PrefillTiles kTiles = kHopper ? kTilesOf<kDim>.hopper : kTilesOf<kDim>.portable;
  static constexpr int kRows = kTiles.rows;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kPartials = kRows / kPartialRows;
  static constexpr int kThreadOutputs = kRows * kValueDim / (kConsumerGroups * kGroupThreads);
  static constexpr int kWorkers = kWide ? 1 : kConsumerGroups;
  static constexpr int kQueryStages = kTiles.query_stages;
  static constexpr int kKvStages = kTiles.kv_stages;
  // The type of V's tiles and of the weights. FP8 widens to fp16 in a quarter of the instructions.
  template <class T>
  using Value = std::conditional_t<kHopper && kFp8, half, T>;
  using QueryTile = Tile<kRows, 2 * kKeyDim>;
  // One copy brings a band of wide rows, where each panel would otherwise take its own.
  using KeyTile = Tile<kKeys, 2 * kKeyDim, kWide ? 8 : kKeys>;
  using ValueTile = Tile<kKeys, 2 * kValueDim, kWide ? 8 : kKeys>;
  using StagingTile = Tile<16, 2 * kTiles.staged_features>;
  static constexpr int kKeyStart = kQueryStages * QueryTile::kBytes;
  static constexpr int kValueStart = kKeyStart + kKvStages * KeyTile::kBytes;
  static constexpr int kStagingStart = kValueStart + (kMla ? 0 : kKvStages * ValueTile::kBytes);
  static_assert(kStagingStart + (kHopper ? kRows / 16 * StagingTile::kBytes : 0) <= kTileBytes);

  // The workers of the decode kernel use these first. The swizzle needs each tile at a multiple of
  // 1,024 bytes.
  char tiles[kTileBytes];
  decode::Signals workers[kWorkers];
  ptx::Barrier tiles_free;
  Pipeline<kQueryStages> queries;
  Pipeline<kKvStages> keys, values;
  ptx::Barrier landed[2][kFp8 ? kKvStages : 1];  // FP8 keys and values, yet to be widened
  SharedQueue<WorkTile> work_tiles;
  ptx::Barrier work_ending;  // its last keys are about to be loaded
  int parallel_units;        // of the batch, once the work tiles have run out
  Combiners combiners;
  ptx::Barrier met;                    // the other blocks, so that `combiners` is known
  SharedQueue<uint32_t> tile_indices;  // from the cluster's first block
  Pipeline<1> handed;                  // from the first warpgroup to the second, with wide heads
  float2 factors[kWide ? kGroupThreads : 1];

  __device__ __forceinline__ static int ClusterSize(const PrefillJob& launch) {
    return kHopper ? launch.scheduler.cluster_size : 1;
  }

  // Where every tile is gathered, the producers cannot wait to fence it for `wgmma`.
  __device__ __forceinline__ static bool ConsumersFence(const PrefillJob& launch) {
    return !kBare && !kWide && !kFp8 && launch.pages.k.box_rows == 0;
  }

  // Prompts through the cache skip the decode workers, and look up their first pages before
  // the PDL wait. The consumers then wait, and `tiles_free` passes that on to the producers.
  __device__ __forceinline__ static bool StartsEarly(const AttentionJob& job) {
    return job.params.constant_indices &&
           (kOnlyPrefill || (!kWide && !TakesDecodeKernel(job, job.params.least_tokens)));
  }

  // For every warp. A warp sets up one barrier at a time, so they share the work.
  __device__ __forceinline__ void Init(int warp, int cluster_size) {
    if (warp == 0) {
      if (Lane() == 0) tiles_free.Init(32 * kConsumerWarps + (cluster_size - 1) * kConsumerWarps);
      if (Lane() == 0) work_ending.Init(1);
      if (kWide) handed.Init(kGroupThreads, kGroupThreads);
    }
    if (warp == 1) queries.Init(32 * kConsumerWarps);
    const int readers = kConsumerWarps * (kHopper ? cluster_size : 32);  // warps, or else threads
    // Of a wide head's two warpgroups, only the first reads keys that are not also values.
    if (warp == 2) keys.Init(kWide && !kMla ? readers / 2 : readers, kFp8 ? 3 * 32 : 1);
    if (warp == 3) values.Init(readers, kFp8 ? 2 * 32 : 1);
    if (kFp8 && warp == 4 && Lane() < 2 * kKvStages) landed[Lane() % 2][Lane() / 2].Init(1);
    if (warp == 7) work_tiles.Init();
    if (kSplitKv && warp == 11 && Lane() == 0) met.Init(1);
    if (warp == 11 && cluster_size > 1) tile_indices.Init();
    if (warp >= 4 && warp / 4 <= kWorkers) workers[warp / 4 - 1].Init();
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

}  // namespace ropewalk::cuda::prefill
