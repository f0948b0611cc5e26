// The dynamic persistent tile scheduler of the prefill kernels, as in FlashAttention-3. Blocks
// fetch tile indices from an atomic counter, and a warp turns each index into a work tile by a
// prefix sum over the index arrays. A work tile is one tile of packed rows for one KV head, or one
// split of its keys. Within a sequence the last rows, which see the most keys, go first (longest
// processing time first).
#pragma once

#include "ropewalk/cuda/attention/scheduler/partition.cuh"

namespace ropewalk::cuda {

struct alignas(16) WorkTile : KeyTiles {
  int first_row;
  int end_row;
  int split_tiles;  // fewer than `key_tiles` if the work tile is several serial splits
  ParallelSplit parallel;
};

struct SchedulerParams {
  uint32_t* counters;
  int tile_rows;
  int cluster_size;  // 1 or 2 blocks, which take neighbouring row tiles and the same keys
  Divisor cluster_rows;
  Divisor kv_heads;
  int parallel_partials;  // the room for parallel splits

  static SchedulerParams Of(const AttentionJob& job, uint32_t* counters, int tile_rows,
                            int cluster_size, int parallel_partials) {
    return {counters,
            tile_rows,
            cluster_size,
            Divisor::Of(tile_rows * cluster_size),
            Divisor::Of(job.params.num_kv_heads),
            parallel_partials};
  }
};

__device__ __forceinline__ int ClusterRank(int cluster_size) {
  return blockIdx.x & cluster_size - 1;
}

// Key tiles begin at multiples of their size in the sequence's page list, where pages begin too.
// Rows thus meet the same tiles however they are grouped, and a masked tile of finite values
// changes no bit.
template <int kTileKeys, bool kSplitKv, bool kPlain>
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const AttentionJob& job, const SchedulerParams& plan)
      : job_(job), plan_(plan) {}

  __device__ __forceinline__ uint32_t FirstTileIndex() const {
    return blockIdx.x >> plan_.cluster_size - 1;
  }

  // For one thread of the cluster.
  __device__ __forceinline__ uint32_t FetchTileIndex() const {
    return Clusters() + atomicAdd(plan_.counters, 1);
  }

  // For the same thread, after its last tile index.
  __device__ __forceinline__ void Leave() const {
    if (atomicInc(plan_.counters + 1, Clusters() - 1) == Clusters() - 1) plan_.counters[0] = 0;
  }

  // Of the whole batch, once Find has run out. They are fewer than the blocks.
  __device__ __forceinline__ int ParallelUnits() const { return through_all_.units; }

  // For a whole warp. Tile indices must not fall.
  __device__ __forceinline__ WorkTile Find(uint32_t tile_index) {
#pragma unroll 1
    while (!Holds(tile_index)) {
      if (next_sequence_ >= job_.params.num_sequences) return {};
      ReadSequences();
    }
    return WorkTileOf(tile_index);
  }

 private:
  static constexpr uint32_t kHugeWork = 1 << 26;  // 32 of them fit a sum

  // A sequence, and its tiles of a cluster's rows: none for one of the decode kernel.
  struct Share {
    Sequence sequence;
    uint32_t cluster_tiles;
  };

  // Sums over the sequences up to one.
  struct Counts {
    uint32_t work_tiles = 0;      // for each KV head
    int units = 0, partials = 0;  // of parallel splits
  };

  __device__ __forceinline__ bool Holds(uint32_t tile_index) const {
    return static_cast<uint32_t>(plan_.kv_heads.Quotient(tile_index)) < through_all_.work_tiles;
  }

  __device__ __forceinline__ WorkTile WorkTileOf(uint32_t tile_index) const {
    const AttentionParams& p = job_.params;
    const uint32_t wanted = plan_.kv_heads.Quotient(tile_index);
    const int lane = __ffs(__ballot_sync(kAllLanes, through_.work_tiles > wanted)) - 1;
    const auto get = [lane](auto value) { return __shfl_sync(kAllLanes, value, lane); };
    const int kv_head = tile_index - wanted * p.num_kv_heads;
    uint32_t tile = get(through_.work_tiles) - 1 - wanted;
    const bool is_split = kSplitKv && get(partition_.splits) > 1;
    Partition partition;
    ParallelSplit parallel;
    int first_tile = 0;
    if (is_split) {
      partition = partition_.OfLane(lane);
      if (const int units = get(parallel_units_)) {
        const int split = tile % partition.splits;
        tile /= partition.splits;
        // Both count back from the sequence's end.
        const int unit =
            (tile * plan_.cluster_size + ClusterRank(plan_.cluster_size)) * p.num_kv_heads +
            kv_head - units;
        parallel = {partition.splits, partition.partials,
                    get(through_.partials) + (unit * partition.splits + split) * partition.partials,
                    split == 0 ? get(through_.units) + unit : -1};
        first_tile = split * partition.split_tiles;
      }
    }
    WorkTile work =
        MakeWorkTile(FromLane(own_.sequence, lane), kv_head, tile * plan_.cluster_rows.value);
    if (!is_split) return work;
    work.first_key = partition.first_key + first_tile * kTileKeys;
    work.key_tiles = parallel.splits ? min(partition.split_tiles, partition.tiles - first_tile)
                                     : partition.tiles;
    work.split_tiles = partition.split_tiles;
    work.parallel = parallel;
    return work;
  }

  // Adds to `total` the lanes' values, and returns it as it stands after this lane's.
  template <class Count>
  __device__ __forceinline__ Count Accumulate(Count& total, Count value) const {
    const Count before = total;
    total += __reduce_add_sync(kAllLanes, value);
#pragma unroll 1
    for (int step = 1; step < 32 && step < job_.params.num_sequences; step *= 2) {
      const Count earlier = __shfl_up_sync(kAllLanes, value, step);
      if (Lane() >= step) value += earlier;
    }
    return before + value;
  }

  // Takes the next 32, one in each lane.
  __device__ __forceinline__ void ReadSequences() {
    own_ = ShareOf(next_sequence_ + Lane());
    partition_ = {};
    parallel_units_ = 0;
    const bool may_split =
        kSplitKv && own_.cluster_tiles > 0 &&
        job_.split_rule.MaySplit(own_.sequence.keys.size, own_.sequence.queries.size);
    if (kSplitKv && __any_sync(kAllLanes, may_split)) {
      partition_ = PartitionOf(own_);
      if (IsParallel()) parallel_units_ = Units(own_);
      if (__any_sync(kAllLanes, parallel_units_ > 0)) {
        through_.units = Accumulate(through_all_.units, parallel_units_);
        through_.partials = Accumulate(through_all_.partials,
                                       parallel_units_ * partition_.splits * partition_.partials);
      }
    }
    through_.work_tiles = Accumulate(
        through_all_.work_tiles, own_.cluster_tiles * (parallel_units_ ? partition_.splits : 1));
    next_sequence_ += 32;
  }

  __device__ __forceinline__ uint32_t Clusters() const {
    return gridDim.x >> plan_.cluster_size - 1;
  }

  __device__ __forceinline__ Share ShareOf(int index) const {
    const Sequence sequence = SequenceOf(job_.params, min(index, job_.params.num_sequences - 1));
    const bool ours = index < job_.params.num_sequences &&
                      !TakesDecodeKernel(job_, sequence.queries.size, sequence.keys.size);
    const Divisor rows = plan_.cluster_rows;
    return {sequence, ours ? rows.Quotient(PackedRows(job_, sequence) + rows.value - 1) : 0u};
  }

  __device__ __forceinline__ Partition PartitionOf(const Share& share) const {
    if (share.cluster_tiles == 0) return {};
    return cuda::PartitionOf<kTileKeys, kPlain>(job_, share.sequence, plan_.tile_rows);
  }

  __device__ __forceinline__ uint32_t Units(const Share& share) const {
    return share.cluster_tiles * plan_.cluster_size * job_.params.num_kv_heads;
  }

  // The tiles of keys of all units of these sequences, one in each lane.
  __device__ __forceinline__ uint32_t Work(const Share& share, const Partition& partition) const {
    const uint64_t own = uint64_t{Units(share)} * (partition.splits * partition.split_tiles);
    return __reduce_add_sync(kAllLanes, static_cast<uint32_t>(Min<uint64_t>(own, kHugeWork)));
  }

  // For a whole warp. A sequence's splits run in parallel if it would otherwise end well after the
  // rest. Each of its partials must also stand for a full share of all the work, so that the room
  // cannot run out.
  __device__ __forceinline__ bool IsParallel() {
    if (plan_.parallel_partials == 0 || !__any_sync(kAllLanes, partition_.splits > 1)) return false;
    if (total_work_ == 0) {
      total_work_ = Work(own_, partition_);
#pragma unroll 1
      for (int first = 0; first < job_.params.num_sequences; first += 32) {
        if (first == next_sequence_) continue;
        const Share other = ShareOf(first + Lane());
        total_work_ = min(total_work_, kHugeWork) + min(Work(other, PartitionOf(other)), kHugeWork);
      }
    }
    return partition_.splits > 1 && total_work_ < kHugeWork &&
           uint64_t{5 * gridDim.x} * partition_.tiles >= 6 * total_work_ &&
           int64_t{plan_.parallel_partials} * partition_.split_tiles >=
               total_work_ * partition_.partials;
  }

  __device__ __forceinline__ WorkTile MakeWorkTile(const Sequence& sequence, int kv_head,
                                                   int cluster_row) const {
    const AttentionParams& p = job_.params;
    const int rows = PackedRows(job_, sequence);
    const int last_token =
        job_.group.Quotient(min(cluster_row + plan_.cluster_rows.value, rows) - 1);
    const KeyRange seen =
        RowsRange<kPlain>(p, sequence, job_.group.Quotient(cluster_row), last_token);
    const int first_key = AlignKeyDown<kTileKeys>(sequence, seen.begin);
    const int key_tiles = max(1, CeilDiv<uint32_t>(seen.end - first_key, kTileKeys));
    const int first_row = cluster_row + ClusterRank(plan_.cluster_size) * plan_.tile_rows;
    return {{sequence,
             kv_head,
             first_key,
             key_tiles,
             {RowsRange<kPlain>(p, sequence, 0, 0).begin, sequence.keys.size}},
            first_row,
            min(first_row + plan_.tile_rows, rows),
            key_tiles};
  }

  const AttentionJob& job_;
  const SchedulerParams& plan_;
  int next_sequence_ = 0;
  uint32_t total_work_ = 0;  // until it is needed
  Counts through_all_;       // the sequences read so far
  // Of this lane's sequence.
  Share own_;
  Partition partition_;
  int parallel_units_;
  Counts through_;
};

}  // namespace ropewalk::cuda
