// Attention for entries with few rows, such as decode: one persistent launch that reads each key
// once, at the speed of memory.
#pragma once

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/roles.cuh"
#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/sm80/split_products.cuh"

namespace ropewalk::cuda::sm80 {

struct SplitJob {
  AttentionJob job;
  float4* mailboxes;
  int mailboxes_per_block;
  bool double_buffered;  // false on cards with too little shared memory
  bool narrow_copies;  // FP8 rows that are aligned to 8 bytes only
};

template <class T, bool kFp8, int kDim, int kBlocks>
class SplitBlock {
  using Products = SplitProducts<T, kFp8, kDim, kBlocks>;
  using KvTile = Products::KvTile;
  using QueryTile = Products::QueryTile;
  static constexpr int kTileRows = kBlockRows * kBlocks;
  static constexpr int kFragments = Products::kFragments;
  static constexpr int kKvBytes = kFp8 ? 1 : 2;
  static constexpr bool kLatent = kDim > kMaxHeadDim;  // V is the start of K
  using Cursor = SplitCursor<kTileRows>;

  struct alignas(128) Exchange {
    Products::Weights weights;
    float4 tops[kTileRows];  // for each row, one number from each warp
    float4 sums[kTileRows];
    SplitSchedule<kTileRows> schedule;
  };

 public:
  using Result = Partial<kFragments>;
  static constexpr int kStageBytes = QueryTile::kBytes + KvTile::kBytes * (kLatent ? 1 : 2);
  static constexpr int SharedBytes(int stages) { return sizeof(Exchange) + stages * kStageBytes; }
  // Enough bytes in flight to keep memory busy.
  static constexpr int kResident = kStageBytes > 56 * 1024 ? 1 : kBlocks > 1 ? 2 : 3;

  __device__ __forceinline__ SplitBlock(const SplitJob& launch, char* shared)
      : launch_(launch), job_(launch.job), p_(launch.job.params), exchange_(*reinterpret_cast<Exchange*>(shared)),
        stages_(ptx::SharedAddress(shared) + sizeof(Exchange)) {}

  __device__ __forceinline__ void Run() {
    Cursor ahead;
    if (!exchange_.schedule.Begin(job_, ahead)) return;
    // A unit that an earlier block began is that block's to finish.
    bool foreign = ahead.tile > 0;
    int mailbox = SplitSchedule<kTileRows>::Rank() * launch_.mailboxes_per_block;
    const int flip = launch_.double_buffered ? kStageBytes : 0;
    int stage = 0, query_stage = 0, next_query_stage = 0;
    bool begins_unit = true, next_begins_unit = true;
    Cursor now = ahead;
    // Each round asks for one tile and computes the one before, or with one stage does either.
    for (bool started = false, loading = false;; started = true) {
      const bool last = loading && now.EndsBlock();
      const bool loads = !loading || (flip && !last);
      if (loads) {
        if (started) {
          next_begins_unit = ahead.EndsUnit();
          if (next_begins_unit) next_query_stage ^= flip;
          ahead.Advance(job_);
        }
        Load(ahead, stage ^ flip, next_query_stage, next_begins_unit);
      }
      ptx::CommitCopies();
      if (loading) {
        if (begins_unit) BeginUnit(now);
        ptx::WaitCopies<1>();
        __syncthreads();
        if (!kFp8 && !kLatent && p_.rotation.dim > 0) Rotate(now, stage, query_stage, begins_unit);
        Attend(now, stage, query_stage);
        if (now.EndsPiece()) EndPiece(foreign, mailbox);
        if (last) break;
        if (now.EndsUnit() && !foreign) Write(now);
        foreign &= !now.EndsUnit();
        __syncthreads();
      }
      loading = loads;
      now = ahead;
      begins_unit = next_begins_unit;
      stage ^= flip;
      query_stage = next_query_stage;
    }
    if (foreign) return;
    if (!now.EndsUnit()) Collect(now);
    Write(now);
  }

 private:
  __device__ __forceinline__ QueryTile Queries(int stage) const { return {stages_ + stage}; }
  __device__ __forceinline__ KvTile Keys(int stage) const { return {stages_ + stage + QueryTile::kBytes}; }
  __device__ __forceinline__ KvTile Values(int stage) const { return {Keys(stage).address + (kLatent ? 0 : KvTile::kBytes)}; }
  __device__ __forceinline__ int Blocks() const { return kBlocks == 1 ? 1 : CeilDiv(rows_, kBlockRows); }
  __device__ __forceinline__ bool HasRows(int block) const { return kBlockRows * block + Lane() % 4 * 2 < rows_; }

  __device__ __forceinline__ void Load(const Cursor& at, int stage, int query_stage, bool with_queries) const {
    const int warp = threadIdx.x / 32;
    const int key = at.FirstKey() + 16 * warp + Lane() % 16;
    const char *k = nullptr, *v = nullptr;
    if (key < at.keys.end) {
      const Slot slot = Locate(p_.table, at.entry.keys, key);
      k = SlotSource(p_.k, slot, at.kv_head, kKvBytes);
      v = SlotSource(p_.v, slot, at.kv_head, kKvBytes);
    }
    if (kFp8 && launch_.narrow_copies) {
      GatherKv<8>(stage, k, v);
    } else {
      GatherKv<16>(stage, k, v);
    }
    if (with_queries && warp < kBlocks) {
      const int row = kBlockRows * warp;
      GatherRows<kBlockRows>(Queries(query_stage), row, QuerySource(job_, at.entry, at.kv_head, at.first_row + row + Lane() % 8), 2 * p_.qk_dim);
    }
    if (p_.table.paged && key + 2 * kSplitKeys < at.keys.end) {
      ptx::PrefetchL1(p_.table.page_ids.Address(ListedSlot(p_.table, at.entry.keys, key + 2 * kSplitKeys).page));
    }
  }

  template <int kCopyBytes>
  __device__ __forceinline__ void GatherKv(int stage, const char* k, const char* v) const {
    const int row = threadIdx.x / 32 * 16;
    GatherRows<16, kCopyBytes>(Keys(stage), row, k, kKvBytes * p_.qk_dim);
    if constexpr (!kLatent) GatherRows<16, kCopyBytes>(Values(stage), row, v, kKvBytes * p_.v_dim);
  }

  __device__ __forceinline__ void Rotate(const Cursor& at, int stage, int query_stage, bool with_queries) const {
    if (with_queries) {
      RotateTile<T>(Queries(query_stage), rows_, p_.rotation, [&](int row) {
        return QueryPosition(p_, at.entry, job_.group.Quotient(at.first_row + row));
      });
    }
    const int64_t first = FirstKeyPosition(p_, at.entry) + at.FirstKey();
    RotateTile<T>(Keys(stage), kSplitKeys, p_.rotation, [&](int row) { return first + row; });
    __syncthreads();
  }

  __device__ __forceinline__ int TokenOf(const Cursor& at, int row) const {
    return job_.group.Quotient(at.first_row + min(row, rows_ - 1));
  }

  __device__ __forceinline__ void BeginUnit(const Cursor& at) {
    rows_ = min(kTileRows, PackedRows(job_, at.entry) - at.first_row);
    lane_range_ = RowRange(p_, at.entry, TokenOf(at, Lane()));
    clear_ = SeenByAllLanes(p_, at.entry, lane_range_);
#pragma unroll
    for (Result& result : total_) result = {};
  }

  // Bit 4 * block + i stands for scores[block][i].
  __device__ __forceinline__ uint32_t VisibleScores(const Cursor& at, int key) const {
    const Span tree = TreeOf(p_, at.entry);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < 2 * Blocks(); ++i) {
      const int row = i / 2 * kBlockRows + Lane() % 4 * 2 + i % 2;
      const KeyRange range{__shfl_sync(kAllLanes, lane_range_.begin, row), __shfl_sync(kAllLanes, lane_range_.end, row)};
#pragma unroll 1
      for (int j = 0; j < 2; ++j) {
        bits |= Sees(p_, at.entry, tree, TokenOf(at, row), range, key + 8 * j) << (i / 2 * 4 + 2 * j + i % 2);
      }
    }
    return bits;
  }

  template <class Combine>
  __device__ __forceinline__ static void Share(float4& target, float value, Combine combine) {
#pragma unroll
    for (int step = 4; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    if (Lane() < 4) (&target.x)[threadIdx.x / 32] = value;
  }

  __device__ __forceinline__ void Attend(const Cursor& at, int stage, int query_stage) {
    const int blocks = Blocks(), pair = Lane() % 4;
    const int warp_key = at.FirstKey() + threadIdx.x / 32 * 16;
    const bool clear = clear_.begin <= warp_key && warp_key + 16 <= clear_.end;
    const uint32_t visible = clear ? ~0u : VisibleScores(at, warp_key + Lane() / 4);
    float scores[kBlocks][4];
    Products::Score(scores, Keys(stage), Queries(query_stage), blocks);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float(&s)[4] = scores[block];
      ShapeScores(job_.scores, s);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[i] = visible >> (4 * block + i) & 1 ? s[i] : kHidden;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Share(exchange_.tops[kBlockRows * block + 2 * pair + row], fmaxf(s[row], s[row + 2]), [](float a, float b) { return fmaxf(a, b); });
      }
    }
    __syncthreads();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float(&s)[4] = scores[block];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 tops = exchange_.tops[kBlockRows * block + 2 * pair + row];
        Softmax& softmax = piece_[block].rows[row];
        const float factor = softmax.Raise(fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)), job_.scores.unit);
        s[row] = Weight(s[row], softmax.reference, job_.scores.unit);
        s[row + 2] = Weight(s[row + 2], softmax.reference, job_.scores.unit);
        softmax.sum += s[row] + s[row + 2];
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) piece_[block].values[i / 2][i % 2 * 2 + row] *= factor;
      }
      const int key = threadIdx.x / 32 * 16 + Lane() / 4;
      exchange_.weights[block][key][pair] = Pack<T>(s[0], s[1]);
      exchange_.weights[block][key + 8][pair] = Pack<T>(s[2], s[3]);
      if (at.EndsPiece()) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          Share(exchange_.sums[kBlockRows * block + 2 * pair + row], piece_[block].rows[row].sum, [](float a, float b) { return a + b; });
        }
      }
    }
    __syncthreads();
    Products::Accumulate(piece_, Values(stage), exchange_.weights, blocks);
  }

  __device__ __forceinline__ void EndPiece(bool foreign, int& mailbox) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= Blocks()) break;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 sums = exchange_.sums[kBlockRows * block + Lane() % 4 * 2 + row];
        piece_[block].rows[row].sum = (sums.x + sums.y) + (sums.z + sums.w);
      }
      if (!foreign) {
        total_[block].Fold(piece_[block], job_.scores.unit);
      } else if (HasRows(block)) {
        piece_[block].Post(launch_.mailboxes + (mailbox + block) * Result::kMailboxWords);
      }
      piece_[block] = {};
    }
    mailbox += Blocks();
  }

  __device__ __forceinline__ void Collect(const Cursor& at) {
      constexpr int kBatch = Clamp(kBlocks == 1 ? 16 / kFragments : 8 / kFragments, 1, 8);
      const auto stretch = static_cast<int>(Min<int64_t>(exchange_.schedule.stretch, kMaxCount));
      const int past_own = static_cast<int>(1 - at.budget) + Lane() * at.piece_tiles;
      const int sender = SplitSchedule<kTileRows>::Rank() + 1 + past_own / stretch;
      const int mailbox = sender * launch_.mailboxes_per_block + past_own % stretch / at.piece_tiles * Blocks();
      const int count = CeilDiv(at.tiles - at.piece_end, at.piece_tiles);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block >= Blocks()) break;
        total_[block].template Collect<kBatch>(launch_.mailboxes, mailbox + block, count, HasRows(block), job_.scores.unit);
      }
  }

  __device__ __forceinline__ void Write(const Cursor& at) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = i / 2 * kBlockRows + Lane() % 4 * 2 + i % 2;
      if (row >= rows_) break;
      const PackedRow to = Unpack(job_, at.entry, at.kv_head, at.first_row + row);
      const RowResult result = FinishRow(job_, total_[i / 2].rows[i % 2], to.head);
      T* out = static_cast<T*>(p_.out.data) + p_.out.Offset(to.token, to.head);
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int feature = Products::Feature(j / 2, j % 2);
        if (feature < p_.v_dim) out[feature] = static_cast<T>(total_[i / 2].values[j / 2][j % 2 * 2 + i % 2] * result.factor);
      }
      if (p_.lse && threadIdx.x < 4) p_.lse.data[p_.lse.Offset(to.token, to.head)] = result.lse;
    }
  }

  const SplitJob& launch_;
  const AttentionJob& job_;
  const AttentionParams& p_;
  Exchange& exchange_;
  const uint32_t stages_;
  int rows_;  // of this unit
  KeyRange lane_range_;  // of the row that has this lane's number
  KeyRange clear_;  // keys that need no mask
  Result piece_[kBlocks];
  Result total_[kBlocks];
};

template <class Block>
__global__ void __launch_bounds__(kSplitThreads, Block::kResident) SplitKernel(const __grid_constant__ SplitJob launch) {
  extern __shared__ __align__(128) char split_shared[];
  BeginAttention(launch.job);
  Block(launch, split_shared).Run();
  EndAttention(launch.job);
}

inline bool NeedsNarrowCopies(const AttentionParams& p) {
  uint64_t bits = p.qk_dim | p.v_dim;
  for (const Pages<const void>& pages : {p.k, p.v}) {
    bits |= reinterpret_cast<uintptr_t>(pages.data) | pages.page_stride | pages.head_stride | pages.slot_stride;
  }
  return bits % kChunkBytes != 0;
}

template <class T, bool kFp8, int kDim, int kBlocks>
void LaunchSplitBlocks(const AttentionJob& job, Stream stream) {
  using Block = SplitBlock<T, kFp8, kDim, kBlocks>;
  const PageTable& table = job.params.table;
  const Card& card = CardOf(stream.device);
  const bool double_buffered = Block::SharedBytes(2) <= card.shared_bytes_per_block;
  const Kernel kernel(SplitKernel<Block>, stream, kSplitThreads, Block::SharedBytes(double_buffered ? 2 : 1));
  const int resident = Min(kernel.ResidentBlocks(), Tune("RES", Block::kResident) * card.multiprocessors);
  const int64_t max_keys = int64_t{table.page_size} * (table.paged ? table.page_ids.size : 1);
  const int64_t max_pieces = Max<int64_t>(1, CeilDiv<int64_t>(max_keys, kMinPieceTiles * kSplitKeys));
  // Blocks that could get no piece are not launched.
  const int64_t row_tiles = job.params.q_indptr ? CeilDiv(job.params.num_tokens * job.group.value, kBlockRows * kBlocks) : CeilDiv(job.group.value, kBlockRows * kBlocks);
  const double most_pieces = static_cast<double>(max_pieces + job.params.num_entries - 1) * job.params.num_kv_heads * row_tiles;
  const int blocks = job.role == Role::kIdleFollower ? kIdleBlocks : static_cast<int>(Min<double>(resident, most_pieces));
  const auto mailboxes = static_cast<int>(Min<int64_t>((max_pieces - 1) * kBlocks, kMaxMailboxes));
  const Scratch scratch(stream, size_t{sizeof(float4)} * Block::Result::kMailboxWords * mailboxes * blocks);
  const SplitJob launch{job, static_cast<float4*>(scratch.mailboxes()), mailboxes, double_buffered, kFp8 && NeedsNarrowCopies(job.params)};
  kernel.Launch(blocks, &launch);
}

// The height of a tile changes no bits, so it follows the batch's mean.
template <class T, bool kFp8, int kDim>
void LaunchSplitTyped(const AttentionJob& job, Stream stream) {
  const int tokens = job.params.q_indptr && job.role == Role::kLeader ? CeilDiv(job.params.num_tokens, job.params.num_entries) : 1;
  constexpr int kTall = MaxRowBlocks(kDim);
  if (kDim > kMaxHeadDim || tokens * job.group.value > kBlockRows) return LaunchSplitBlocks<T, kFp8, kDim, kTall>(job, stream);
  if constexpr (kDim <= kMaxHeadDim) LaunchSplitBlocks<T, kFp8, kDim, 1>(job, stream);
}

template <DType kType, int kDim>
void LaunchSplit(const AttentionJob& job, Stream stream) {
#ifndef V_NOFP8
  if (job.params.kv_dtype == DType::kFloat8E4M3) return LaunchSplitTyped<Element<kType>, true, kDim>(job, stream);
#endif
  LaunchSplitTyped<Element<kType>, false, kDim>(job, stream);
}

}  // namespace ropewalk::cuda::sm80
