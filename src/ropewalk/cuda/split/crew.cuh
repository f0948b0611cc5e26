// The sizes and the shared memory of a crew: four warps that compute and one that feeds them.
#pragma once

#include "ropewalk/cuda/common/pipeline.cuh"
#include "ropewalk/cuda/common/roles.cuh"
#include "ropewalk/cuda/split/partial.cuh"

namespace ropewalk::cuda::split {

inline constexpr int kMaxStages = 4;

struct Plan {
  float4* mailboxes;
  int mailboxes_per_crew;
  Divisor crews;   // in the grid
  int stages;      // tiles of K or V in a crew's ring
  int crew_bytes;  // of its tiles
  ptx::Reuse reuse;
};

template <class Type, bool kIsFp8, int kDim>
struct Shape {
  using T = Type;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kLatent = kDim > kMaxHeadDim;  // V is the start of K
  static constexpr int kKeyDim = kDim;
  static constexpr int kElementBytes = kFp8 ? 1 : 2;
  static constexpr int kKeys = kDim <= 128 ? 128 : 64;
  static constexpr int kMaxBlocks = kDim <= 128 ? 4 : 2;
  static constexpr int kTileRows = kBlockRows * kMaxBlocks;
  static constexpr int kFragments = Min(kDim, kMaxLatentValueDim) / (16 * kWarps);
  // The keys that one copy brings. For `wgmma`, groups of 8 must lie evenly apart.
  static constexpr int kBand = kLatent ? 8 : kBandKeys;
  using KvTile = Tile<kKeys, kDim * kElementBytes, kBand>;
  using QueryTile = Tile<kTileRows, kDim * 2>;
  using Result = Partial<kFragments>;

  // The ring's tiles follow it, and then the queries.
  struct alignas(1024) Exchange {
    uint32_t weights[kMaxBlocks][kKeys][4];  // for each block of rows and each key, 8 weights
    float4 tops[kTileRows];                  // for each row, one number from each warp
    float4 sums[kTileRows];
  };

  // The feeder runs ahead by as many segments as the ring holds tiles of K, and each needs a place
  // for its queries.
  ROPEWALK_INLINE static constexpr int QueryTiles(int stages) {
    return kLatent ? stages : CeilDiv(stages, 2);
  }
  static constexpr int Bytes(int stages) {
    return sizeof(Exchange) + stages * KvTile::kBytes + QueryTiles(stages) * QueryTile::kBytes;
  }
  static constexpr int StagesWithin(int bytes) {
    int stages = kLatent ? 2 : kMaxStages;
    while (stages > 0 && Bytes(stages) > bytes) --stages;
    return stages;
  }
};

struct Signals {
  Ring<kMaxStages> ring;
  Feed<Segment> segments;
  InputSignal inputs;

  __device__ __forceinline__ void Init() {
    ring.Init(kThreads);
    segments.Init();
    inputs.Init();
  }
};

template <class Shape>
struct Crew {
  const AttentionJob& job;
  const Plan& plan;
  Signals& signals;
  Shape::Exchange& exchange;
  int index;  // in the thread block
  int place;  // in the grid

  // A crew waits only for later places, and those are in blocks that the card started before its
  // own.
  __device__ __forceinline__ static Crew Of(const AttentionJob& job, const Plan& plan,
                                            Signals* signals, char* tiles, int index, int count) {
    return {job,
            plan,
            signals[index],
            *reinterpret_cast<Shape::Exchange*>(tiles + index * plan.crew_bytes),
            index,
            static_cast<int>(gridDim.x - 1 - blockIdx.x) * count + index};
  }

  __device__ __forceinline__ Shape::QueryTile Queries(uint32_t segment) const {
    const uint32_t tile = segment & Shape::QueryTiles(plan.stages) - 1;
    return {Stage({static_cast<uint32_t>(plan.stages)}).address + tile * Shape::QueryTile::kBytes};
  }
  __device__ __forceinline__ Shape::KvTile Stage(RingPlace at) const {
    return {ptx::SharedAddress(&exchange + 1) + at.stage * Shape::KvTile::kBytes};
  }
};

// The host sees no lengths, but it can bound them.
template <class Shape>
struct Bounds {
  int64_t pieces;  // of all units
  bool has_long_pieces;
  int mailboxes_per_crew;

  explicit Bounds(const AttentionJob& job) {
    const AttentionParams& p = job.params;
    const int64_t keys = Min(MostKeys(p.table), job.max_split_keys);
    const bool overhangs = p.mask.window > 0 || p.table.window_start || p.own_k;
    const int64_t tiles = Max<int64_t>(1, CeilDiv<int64_t>(keys, Shape::kKeys) + overhangs);
    const int rows = Min(p.q_indptr ? p.num_tokens : 1, job.max_split_tokens) * job.group.value;
    const int64_t unit_pieces = Min<int64_t>(tiles + p.num_entries - 1,
                                             int64_t{p.num_entries} << MaxPiecesLog2(p, 1, tiles));
    pieces = unit_pieces * p.num_kv_heads * CeilDiv(rows, Shape::kTileRows);
    const int64_t seen = p.mask.window > 0 ? Min<int64_t>(keys, p.mask.window) : keys;
    has_long_pieces = seen >= 8 * Shape::kKeys * unit_pieces;
    const int blocks = CeilDiv(Min(rows, Shape::kTileRows), kBlockRows);
    const int64_t unit_mailboxes = Min<int64_t>(tiles, 1 << MaxPiecesLog2(p, 1, tiles)) - 1;
    mailboxes_per_crew = static_cast<int>(Min<int64_t>(unit_mailboxes * blocks, kMaxMailboxes));
  }

  size_t MailboxBytes(int crews) const {
    return sizeof(float4) * Shape::Result::kMailboxWords * mailboxes_per_crew * crews;
  }

  static BoxedPages Boxes(const AttentionJob& job) {
    return BoxPages(job.params, Shape::kBand, Shape::KvTile::kPanels);
  }

  Plan PlanFor(const AttentionJob& job, void* mailboxes, int crews, int stages) const {
    // Keys that only one unit reads should not push other data out of L2.
    const bool read_once = job.group.value <= Shape::kTileRows;
    return {static_cast<float4*>(mailboxes),
            mailboxes_per_crew,
            Divisor::Of(crews),
            stages,
            Shape::Bytes(stages),
            read_once ? ptx::Reuse::kNone : ptx::Reuse::kNormal};
  }
};

}  // namespace ropewalk::cuda::split
