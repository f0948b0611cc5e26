// The consumer warps of a decode worker. For each tile they compute scores, exchange the rows'
// maxima through shared memory, update the online softmax and accumulate the output.
#pragma once

#include "ropewalk/cuda/attention/decode/gemms.cuh"
#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/primitives/tile_rotator.cuh"

namespace ropewalk::cuda::decode {

// One segment of up to kBlocks blocks of rows. Rows do not affect each other, so kBlocks changes
// no bits.
template <class Shape, int kBlocks, bool kPlain, bool kMayRotate, bool kMayBias,
          template <class, int> class Gemms>
class SegmentConsumer {
  using T = Shape::T;
  using Result = Shape::Result;
  static constexpr int kFragments = Shape::kFragments;
  static constexpr int kWarpKeys = Shape::kKeys / kWarps;
  static constexpr int kScores = kWarpKeys / 4;  // of a lane, for one block
  // Wide partials are slow to combine, so the worker that begins a group also completes it.
  static constexpr bool kCompletesGroups = Shape::kWide;

 public:
  __device__ __forceinline__ static void Run(const Worker<Shape>& worker, const Segment& segment,
                                             Shape::QueryTile queries, PipelineState& state) {
    Totals totals;
    if constexpr (kBlocks == 1) totals.blocks[0] = {};
    SegmentConsumer(worker, segment, queries, totals).Run(state);
  }

 private:
  // Of the groups of splits so far: in local memory if several, and then uninitialised.
  union Totals {
    __device__ __forceinline__ Totals() {}
    alignas(16) Result blocks[kBlocks];
  };

  __device__ __forceinline__ SegmentConsumer(const Worker<Shape>& worker, const Segment& segment,
                                             Shape::QueryTile queries, Totals& totals)
      : worker_(worker),
        job_(worker.job),
        p_(worker.job.params),
        segment_(segment),
        queries_(queries),
        rows_(segment.rows),
        gemms_(Fresh(threadIdx.x), worker.job.fp8),
        totals_(totals) {}

  __device__ __forceinline__ void Run(PipelineState& state) {
    lane_range_ = RowRange<kPlain>(p_, segment_.sequence, TokenOf(Lane()));
    clear_ = SeenByAllLanes(segment_.sequence, TreeOf(p_, segment_.sequence), lane_range_);
    const bool foreign = segment_.first_tile > 0;
    const uint32_t split_tiles = segment_.split_tiles;
    const uint32_t first = foreign ? segment_.first_tile / split_tiles : 0;
    uint32_t next = first;
    int key = segment_.first_key, published = 0;
#pragma unroll 1
    for (int left = segment_.key_tiles; left > 0;) {
      Result split[kBlocks];
      int split_left = Min<int>(split_tiles, left);
      left -= split_left;
#pragma unroll 1
      for (; split_left > 0; key += Shape::kKeys) Attend(split, key, --split_left == 0, state);
      const bool single = next / kGroupSplits * kGroupSplits < first;
      EndSplit(split, single || next % kGroupSplits == 0);
      ++next;
      if (foreign) {
        if (single || next % kGroupSplits == 0 || (left == 0 && !kCompletesGroups)) {
          TakeGroups([&](int block, const Result& group) { Publish(block, group, published); });
          ++published;
        }
      } else if (left > 0 && next % kGroupSplits == 0) {
        TakeGroups([&](int block, const Result& group) {
          Result total = TotalBefore(block, next);
          total.Combine(group, job_.scores.scale_log2);
          totals_.blocks[block] = total;
        });
      }
    }
    const bool has_open_group =
        next % kGroupSplits != 0 && next / kGroupSplits * kGroupSplits >= first;
    if (!foreign || (kCompletesGroups && has_open_group)) Finish(next, published);
  }

  // Each block's moves to the front in turn. Unrolled, this code would spill the main loop's
  // registers and push it past the first 64 KiB.
  template <class Visit>
  __device__ __forceinline__ void TakeGroups(Visit visit) {
#pragma unroll 1
    for (int block = 0;;) {
      visit(block, group_[0]);
      if (++block >= Blocks()) return;
#pragma unroll
      for (int i = 1; i < kBlocks; ++i) group_[i - 1] = group_[i];
    }
  }

  __device__ __forceinline__ void Sync() const {
    ptx::SyncNamed(kFirstWorkerBarrier + worker_.index, kThreads);
  }
  __device__ __forceinline__ int Blocks() const {
    return kBlocks == 1 ? 1 : CeilDiv(rows_, kBlockRows);
  }
  // The first of this lane's two rows.
  __device__ __forceinline__ static int RowIn(int block) {
    return kBlockRows * block + Lane() % 4 * 2;
  }
  __device__ __forceinline__ int TokenOf(int row) const {
    return job_.group.Quotient(segment_.first_row + min(row, rows_ - 1));
  }

  // The frequencies and positions are read while the tile is still on its way.
  __device__ __forceinline__ void Rotate(PipelineState at, int key) const {
    const Sequence& sequence = segment_.sequence;
    const int64_t first_key_position = FirstKeyPosition(p_, sequence) + key;
    const int listed = sequence.keys.size - key;
    WithTileRotator<T>(p_.rotation, [&](const auto& rotator) {
      worker_.signals.pipeline.WaitUntilFull(at);
      if (key == segment_.first_key) {
        rotator.RotateEach(queries_, 0, rows_,
                           [&](int row) { return QueryPosition(p_, sequence, TokenOf(row)); });
      }
      rotator.RotateRun(worker_.Stage(at), min(listed, Shape::kKeys), first_key_position);
    });
    ptx::FenceAsyncProxy();
    Sync();
  }

  // Bit kScores * block + i stands for scores[block][i].
  __device__ __forceinline__ uint32_t VisibleScores(int key) const {
    const Span tree = TreeOf(p_, segment_.sequence);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < 2 * Blocks(); ++i) {
      const int row = RowIn(i / 2) + i % 2;
      const KeyRange range{__shfl_sync(kAllLanes, lane_range_.begin, row),
                           __shfl_sync(kAllLanes, lane_range_.end, row)};
      uint32_t row_bits = 0;
      if (tree.size == 0) {
#pragma unroll
        for (int j = 0; j < kScores / 2; ++j) row_bits |= range.Holds(key + 8 * j) << 2 * j;
      } else {
#pragma unroll 1
        for (int j = 0; j < kScores / 2; ++j)
          row_bits |= Sees(p_, segment_.sequence, tree, TokenOf(row), range, key + 8 * j) << 2 * j;
      }
      bits |= row_bits << (i / 2 * kScores + i % 2);
    }
    return bits;
  }

  // The loop stays rolled, and so `biases` in local memory, which costs other calls no register.
  __device__ __forceinline__ void LoadBiases(int key, float (&biases)[kBlocks][kScores]) const {
    const Sequence& sequence = segment_.sequence;
#pragma unroll 1
    for (int i = 0; i < 2 * CeilDiv(rows_, kBlockRows); ++i) {
      const PackedRow at = Unpack(job_, sequence, segment_.kv_head,
                                  segment_.first_row + min(RowIn(i / 2) + i % 2, rows_ - 1));
      float row[kScores / 2] = {};
      AddBias<T>(p_.bias, sequence, at.token - sequence.queries.begin, at.head, key,
                 [&](auto visit) {
#pragma unroll
                   for (int j = 0; j < kScores / 2; ++j) visit(row[j], 8 * j);
                 });
#pragma unroll
      for (int j = 0; j < kScores / 2; ++j) biases[i / 2][2 * j + i % 2] = row[j];
    }
  }

  // Reduces a number for each of the lane's two rows over the warp, and leaves it for the others.
  template <class Reduce>
  __device__ __forceinline__ static void Share(float4* rows, float first, float second,
                                               Reduce reduce) {
    const bool upper = Lane() >= 16;
    float value =
        reduce(upper ? second : first, __shfl_xor_sync(kAllLanes, upper ? first : second, 16));
    value = reduce(value, __shfl_xor_sync(kAllLanes, value, 8));
    value = reduce(value, __shfl_xor_sync(kAllLanes, value, 4));
    if (Lane() % 16 < 4) (&rows[upper].x)[WorkerWarp()] = value;
  }

  __device__ __forceinline__ void Attend(Result (&split)[kBlocks], int key, bool ends_split,
                                         PipelineState& state) {
    typename Shape::Exchange& exchange = worker_.exchange;
    Pipeline<kMaxStages>& pipeline = worker_.signals.pipeline;
    const int blocks = Blocks();
    const bool clear_tile = clear_.begin <= key && key + Shape::kKeys <= clear_.end;
    const int lane_key = key + WorkerWarp() * kWarpKeys + Lane() / 4;
    const uint32_t visible = clear_tile ? ~0u : VisibleScores(lane_key);
    float biases[kBlocks][kScores];
    if (kMayBias && job_.scores.shaped && p_.bias) LoadBiases(lane_key, biases);

    PipelineState at = state.Advance(worker_.plan.stages);
    if (kMayRotate && p_.rotation.dim > 0) {
      Rotate(at, key);
    } else {
      pipeline.WaitUntilFull(at);
    }
    float scores[kBlocks][kScores];
    // Several blocks leave no registers for addresses that are worked out ahead of the loop.
    constexpr bool kTight = kBlocks > 2;
    const auto gemms = kTight ? Gemms<Shape, kBlocks>(Fresh(threadIdx.x), job_.fp8) : gemms_;
    gemms.Score(scores, worker_.Stage(at), queries_, blocks);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float (&s)[kScores] = scores[block];
      if (job_.scores.shaped) {
        ShapeScores<T, kMayBias>(job_, segment_.kv_head, s);
        if (kMayBias && p_.bias) {
#pragma unroll
          for (int i = 0; i < kScores; ++i)
            s[i] = biases[block][i] == kMasked ? kMasked : __fadd_rn(s[i], biases[block][i]);
        }
      }
      float maxima[2] = {kMasked, kMasked};
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        s[i] = visible >> (kScores * block + i) & 1 ? s[i] : kMasked;
        maxima[i % 2] = fmaxf(maxima[i % 2], s[i]);
      }
      Share(exchange.maxima + RowIn(block), maxima[0], maxima[1],
            [](float a, float b) { return fmaxf(a, b); });
    }
    Sync();
    if (Shape::HasValueTiles(job_)) {
      pipeline.Release(at);
      at = state.Advance(worker_.plan.stages);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float (&s)[kScores] = scores[block];
      Softmax(&rows)[2] = split[block].rows;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 maxima = exchange.maxima[RowIn(block) + row];
        const float factor = rows[row].UpdateMax(
            fmaxf(fmaxf(maxima.x, maxima.y), fmaxf(maxima.z, maxima.w)), job_.scores.scale_log2);
#pragma unroll
        for (int i = row; i < kScores; i += 2)
          rows[row].sum += s[i] = Weight(s[i], rows[row].row_max, job_.scores.scale_log2);
#pragma unroll
        for (int i = row; i < 4 * kFragments; i += 2) split[block].values[i / 4][i % 4] *= factor;
      }
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        exchange.weights[block][WorkerWarp() * kWarpKeys + 8 * i + Lane() / 4][Lane() % 4] =
            Pack<T>(s[2 * i], s[2 * i + 1]);
      }
      if (ends_split)
        Share(exchange.sums + RowIn(block), rows[0].sum, rows[1].sum,
              [](float a, float b) { return a + b; });
    }
    const auto clear_values = [&] {
      if (clear_tile) return;
      gemms.ClearValuesOutside(worker_.Stage(at),
                               {segment_.loaded.begin - key, segment_.loaded.end - key});
    };
    if constexpr (Shape::kWide) {
      if (Shape::HasValueTiles(job_)) pipeline.WaitUntilFull(at);
      clear_values();
      ptx::FenceAsyncProxy();  // `wgmma` may read the weights
      Sync();
    } else {
      Sync();
      pipeline.WaitUntilFull(at);
      clear_values();
    }
    gemms.Accumulate(split, worker_.Stage(at), exchange, blocks);
    // Without the fence the arrival can overtake the loads, and the next copy with it.
    ptx::FenceAsyncProxy();
    pipeline.Release(at);
  }

  __device__ __forceinline__ void EndSplit(Result (&split)[kBlocks], bool begins_group) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= Blocks()) break;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 sums = worker_.exchange.sums[RowIn(block) + row];
        split[block].rows[row].sum = (sums.x + sums.y) + (sums.z + sums.w);
      }
      if (begins_group) {
        group_[block] = split[block];
      } else {
        group_[block].Combine(split[block], job_.scores.scale_log2);
      }
    }
  }

  // Of the groups before that of split `next` - 1. One block's begins empty, which saves the
  // branch.
  __device__ __forceinline__ Result TotalBefore(int block, int next) const {
    return kBlocks == 1 || next > kGroupSplits ? totals_.blocks[block] : Result{};
  }

  // This lane's words in the first partial of the first worker, and from there to any other.
  __device__ __forceinline__ PartialWords WordsOf(int block) const {
    float4* pair = worker_.plan.partials + RowIn(block) / 2 * Shape::kPairWords;
    return {pair + WorkerThread() / 4,
            pair + Shape::kPairWords - 2 * (1 + WorkerWarp()) + Lane() / 4 % 2};
  }
  __device__ __forceinline__ int OffsetOf(Segment::Source source) const {
    return source.rank * worker_.plan.worker_words +
           source.partial * CeilDiv<uint32_t>(rows_, 2) * Shape::kPairWords;
  }

  __device__ __forceinline__ void Publish(int block, const Result& group, int partial) const {
    if (RowIn(block) < rows_) group.Publish(WordsOf(block) + OffsetOf({segment_.rank, partial}));
  }

  // Combines what others published from split `first` on. That gives the unit's result, or in a
  // later worker its partial number `partial`. Lanes whose rows do not exist only keep step.
  __device__ __forceinline__ void Finish(int first, int partial) {
    constexpr int kAtOnce = Shape::kWide ? 1 : kFragments <= 2 ? 4 : 2;
    constexpr int kBytes = Shape::kLeastStages * Shape::KvTile::kBytes / kWarps;
    const bool alone = segment_.later_tiles == 0,
               foreign = kCompletesGroups && segment_.first_tile > 0;
    const int next_group = CeilDiv<uint32_t>(first, kGroupSplits) * kGroupSplits;
    const int first_whole = kCompletesGroups ? next_group : kMaxCount;
    int offset, end;
    if (!alone) {
      // This is the worker's last segment, so its stages are free once all warps are here.
      Sync();
      const int split = Lane() + max(Lane() - first_whole, 0) * (kGroupSplits - 1);
      const Segment::Source source = segment_.SourceOf(split);
      offset = source.partial < 0 ? -1 : OffsetOf(source);
      end = __popc(__ballot_sync(kAllLanes, segment_.UnitHas(split)));
      if (foreign) end = min(end, next_group);
    }
    TakeGroups([&](int block, Result& group) {
      Result total = TotalBefore(block, foreign ? 0 : first);
      const auto end_group = [&] { total.Combine(group, job_.scores.scale_log2); };
      if (alone || first == next_group) end_group();
      if (!alone) {
        const int own = RowIn(block) < rows_ ? 0 : -1;
        group.template CombinePublished<kBytes, kAtOnce, kGroupSplits>(
            WordsOf(block), first, end, first_whole,
            worker_.Stage({}).address + WorkerWarp() * kBytes, job_.scores.scale_log2,
            [&](int index) { return __shfl_sync(kAllLanes, offset, index) | own; }, end_group);
      }
      foreign ? Publish(block, total, partial) : Write(block, total);
    });
  }

  __device__ __forceinline__ void Write(int block, const Result& total) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = RowIn(block) + i;
      const PackedRow to =
          Unpack(job_, segment_.sequence, segment_.kv_head, segment_.first_row + row);
      const RowResult result = FinishRow(job_, total.rows[i], [&] { return to.head; });
      T* out = static_cast<T*>(p_.out.data) +
               p_.OutOffset(segment_.sequence.index, to.token, to.head) + gemms_.LaneFeature();
      const int features = row < rows_ ? p_.v_dim - gemms_.LaneFeature() : 0;
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int feature = gemms_.FeatureStep(j / 2, j % 2);
        const T value = static_cast<T>(total.values[j / 2][j % 2 * 2 + i] * result.factor);
        ptx::StoreIf(feature < features, out + feature, reinterpret_cast<const uint16_t&>(value));
      }
      if (p_.lse && row < rows_ && WorkerThread() < 4)
        p_.Lse(segment_.sequence.index, to.token, to.head) = result.lse;
    }
  }

  const Worker<Shape>& worker_;
  const AttentionJob& job_;
  const AttentionParams& p_;
  const Segment& segment_;
  const Shape::QueryTile queries_;
  const int rows_;
  const Gemms<Shape, kBlocks> gemms_;
  KeyRange lane_range_;  // of the row that has this lane's number
  KeyRange clear_;       // keys that need no mask
  Result group_[kBlocks];
  Totals& totals_;
};

template <class Shape, bool kPlain, bool kMayRotate, bool kMayBias,
          template <class, int> class Gemms = Gemms>
__device__ __forceinline__ void Consume(const Worker<Shape>& worker) {
  if (!worker.job.params.constant_indices && WorkerThread() == 0) {
    ptx::PdlWait();
    worker.signals.inputs_ready.Arrive();
  }
  __syncwarp();
  PipelineState state;
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const Segment& segment = worker.signals.segments.Read(count);
    if (segment.key_tiles == 0) return;
    constexpr int kFewBlocks = Shape::kWide ? Shape::kMaxBlocks : 1;
    if (kFewBlocks == Shape::kMaxBlocks || Likely(segment.rows <= kBlockRows)) {
      SegmentConsumer<Shape, kFewBlocks, kPlain, kMayRotate, kMayBias, Gemms>::Run(
          worker, segment, worker.Queries(count), state);
    } else {
      SegmentConsumer<Shape, Shape::kMaxBlocks, kPlain, kMayRotate, kMayBias, Gemms>::Run(
          worker, segment, worker.Queries(count), state);
    }
  }
}

}  // namespace ropewalk::cuda::decode
