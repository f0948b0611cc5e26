// The sizes and the shared memory of a decode worker: one producer warp and four consumer warps.
#pragma once

#include "ropewalk/cuda/attention/kv_loader.cuh"
#include "ropewalk/cuda/attention/partial.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"
#include "ropewalk/cuda/attention/scheduler/stream_k.cuh"
#include "ropewalk/cuda/attention/tile_sizes.h"
#include "ropewalk/cuda/primitives/pipeline.cuh"

namespace ropewalk::cuda::decode {

inline constexpr int kMaxStages = 4;

struct Plan {
  float4* partials;
  int worker_words;  // of the partials that each may publish
  Divisor workers;   // in the grid
  int rows_log2;     // of a tile of rows
  int stages;        // tiles of K or V in a worker's pipeline
  int worker_bytes;  // of its tiles
  ptx::CacheHint cache_hint;
  // In a model, other kernels have emptied the instruction cache. So while the cache's RoPE kernel
  // still runs, the consumers go through a segment without rows.
  bool warms_up;
  int prefetched_rows;  // of K and of V, by each block
};

template <class Type, bool kIsFp8, int kDim>
struct Shape {
  using T = Type;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kWide = kDim > kMaxNarrowDim;
  static constexpr bool kMla = kDim > kMaxHeadDim;
  static constexpr int kKeyDim = kDim;
  static constexpr int kElementBytes = kFp8 ? 1 : 2;
  static constexpr DecodeTiles kTiles = kTilesOf<kDim>.decode;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kLeastStages = kTiles.least_stages;
  static constexpr int kTileRows = kTiles.rows;
  static constexpr int kMaxBlocks = kTileRows / kBlockRows;
  static constexpr int kFragments = kTilesOf<kDim>.value_dim / (16 * kWarps);
  // The keys that one copy brings. For `wgmma`, groups of 8 must lie evenly apart.
  static constexpr int kBand = kWide ? 8 : kBandKeys;
  using KvTile = Tile<kKeys, kDim * kElementBytes, kBand>;
  using QueryTile = Tile<kTileRows, kDim * 2>;
  // Of one block of rows. Lane 4g + t holds rows 2t and 2t + 1, and in column i two of the warp's
  // i-th 16 features. Only the pairs of rows that exist are published.
  using Result = Partial<kFragments, true>;
  static constexpr int kPairWords = kFragments * PartialWords::kColumnStride + 2 * kWarps;

  // The pipeline's tiles follow it, and then the queries.
  struct alignas(1024) Exchange {
    uint32_t weights[kMaxBlocks][kKeys][4];  // for each block of rows and each key, 8 weights
    float4 maxima[kTileRows];                // for each row, one number from each warp
    float4 sums[kTileRows];
  };

  // In MLA, V is the start of K's tile.
  __device__ __forceinline__ static bool HasValueTiles(const AttentionJob& job) {
    return !kMla || !job.values_are_keys;
  }

  // The producer runs ahead by as many segments as the pipeline holds tiles of K, and each needs
  // room for its queries.
  ROPEWALK_INLINE static constexpr int QueryTiles(int stages) {
    return kMla ? stages : CeilDiv(stages, 2);
  }
  static constexpr int Bytes(int stages) {
    return sizeof(Exchange) + stages * KvTile::kBytes + QueryTiles(stages) * QueryTile::kBytes;
  }
  static constexpr int StagesWithin(int bytes) {
    int stages = kTiles.most_stages;
    while (stages > 0 && Bytes(stages) > bytes) --stages;
    return stages;
  }
};

struct Signals {
  Pipeline<kMaxStages> pipeline;
  SharedQueue<Segment> segments;
  ptx::Barrier inputs_ready;  // the PDL wait is over

  // For the worker's consumer warps. A warp sets up one barrier at a time, so they share the work.
  __device__ __forceinline__ void Init() {
    if (WorkerThread() == 32) inputs_ready.Init(1);
    if (WorkerWarp() == 1) pipeline.Init(kThreads);
    if (WorkerWarp() == 2) segments.Init();
  }
};

template <class Shape>
struct Worker {
  const AttentionJob& job;
  const Plan& plan;
  Signals& signals;
  Shape::Exchange& exchange;
  int index;       // in the thread block
  int grid_index;  // in the grid

  // A worker waits only for higher grid indices, and those are in blocks that the GPU started
  // before its own.
  __device__ __forceinline__ static Worker Of(const AttentionJob& job, const Plan& plan,
                                              Signals* signals, char* tiles, int index, int count) {
    return {job,
            plan,
            signals[index],
            *reinterpret_cast<Shape::Exchange*>(tiles + index * plan.worker_bytes),
            index,
            static_cast<int>(gridDim.x - 1 - blockIdx.x) * count + index};
  }

  __device__ __forceinline__ Shape::QueryTile Queries(uint32_t segment) const {
    const uint32_t tile = segment & Shape::QueryTiles(plan.stages) - 1;
    return {Stage({static_cast<uint32_t>(plan.stages)}).address + tile * Shape::QueryTile::kBytes};
  }
  __device__ __forceinline__ Shape::KvTile Stage(PipelineState at) const {
    return {ptx::SharedAddress(&exchange + 1) + at.stage * Shape::KvTile::kBytes};
  }
};

}  // namespace ropewalk::cuda::decode
