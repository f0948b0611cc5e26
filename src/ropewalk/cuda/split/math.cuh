// The warps of a crew that compute.
#pragma once

#include "ropewalk/cuda/common/tile_rotator.cuh"
#include "ropewalk/cuda/split/crew.cuh"
#include "ropewalk/cuda/split/products.cuh"

namespace ropewalk::cuda::split {

// One segment of up to kBlocks blocks of rows. Rows do not affect each other, so kBlocks changes
// no bits.
template <class Shape, int kBlocks, bool kMayRotate, template <class, int> class Products>
class SegmentMath {
  using T = Shape::T;
  using Result = Shape::Result;
  static constexpr int kFragments = Shape::kFragments;
  static constexpr int kWarpKeys = Shape::kKeys / kWarps;
  static constexpr int kScores = kWarpKeys / 4;  // of a lane, for one block

 public:
  __device__ __forceinline__ SegmentMath(const Crew<Shape>& crew, const Segment& segment,
                                         Shape::QueryTile queries)
      : crew_(crew),
        job_(crew.job),
        p_(crew.job.params),
        segment_(segment),
        queries_(queries),
        rows_(segment.rows),
        products_(Fresh(threadIdx.x)) {}

  __device__ __forceinline__ void Run(RingPlace& place) {
    lane_range_ = RowRange(p_, segment_.entry, TokenOf(Lane()));
    clear_ = SeenByAllLanes(p_, segment_.entry, lane_range_);
    const bool foreign = segment_.foreign;
    const int piece_tiles = segment_.piece_tiles;
    int mailbox = segment_.rank * crew_.plan.mailboxes_per_crew;
    int key = segment_.first_key;
#pragma unroll 1
    for (int left = segment_.key_tiles; left > 0; mailbox += Blocks()) {
      Result piece[kBlocks];
      int piece_left = min(piece_tiles, left);
      left -= piece_left;
#pragma unroll 1
      for (; piece_left > 0; key += Shape::kKeys) Attend(piece, key, --piece_left == 0, place);
      EndPiece(piece, foreign, mailbox);
    }
    if (foreign) return;
    if (segment_.later_tiles > 0) Collect();
    Write();
  }

 private:
  __device__ __forceinline__ void Sync() const {
    ptx::SyncNamed(kFirstCrewBarrier + crew_.index, kThreads);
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
  __device__ __forceinline__ void Rotate(RingPlace at, int key) const {
    const Entry& entry = segment_.entry;
    const int64_t first_key_position = FirstKeyPosition(p_, entry) + key;
    const int64_t first_query_position = QueryPosition(p_, entry, 0);
    const int listed = ListedKeys(p_, entry) - key;
    WithTileRotator<T>(p_.rotation, [&](const auto& rotator) {
      crew_.signals.ring.WaitUntilFull(at);
      if (key == segment_.first_key) {
        rotator.RotateEach(queries_, 0, rows_,
                           [&](int row) { return QueryPosition(p_, entry, TokenOf(row)); });
      }
      rotator.RotateRun(crew_.Stage(at), min(listed, Shape::kKeys), first_key_position);
      if (p_.own_k && listed < Shape::kKeys) {
        rotator.RotateEach(crew_.Stage(at), listed, listed + 1,
                           [&](int) { return first_query_position; });
      }
    });
    ptx::FenceAsyncProxy();
    Sync();
  }

  // Bit kScores * block + i stands for scores[block][i].
  __device__ __forceinline__ uint32_t VisibleScores(int key) const {
    const Span tree = TreeOf(p_, segment_.entry);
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
          row_bits |= Sees(p_, segment_.entry, tree, TokenOf(row), range, key + 8 * j) << 2 * j;
      }
      bits |= row_bits << (i / 2 * kScores + i % 2);
    }
    return bits;
  }

  // Combines a number for each of the lane's two rows over the warp, and leaves it for the others.
  template <class Combine>
  __device__ __forceinline__ static void Share(float4* rows, float first, float second,
                                               Combine combine) {
    const bool upper = Lane() >= 16;
    float value =
        combine(upper ? second : first, __shfl_xor_sync(kAllLanes, upper ? first : second, 16));
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 8));
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 4));
    if (Lane() % 16 < 4) (&rows[upper].x)[CrewWarp()] = value;
  }

  __device__ __forceinline__ void Attend(Result (&piece)[kBlocks], int key, bool ends_piece,
                                         RingPlace& place) {
    typename Shape::Exchange& exchange = crew_.exchange;
    Ring<kMaxStages>& ring = crew_.signals.ring;
    const int blocks = Blocks();
    const bool clear_tile = clear_.begin <= key && key + Shape::kKeys <= clear_.end;
    const uint32_t visible =
        clear_tile ? ~0u : VisibleScores(key + CrewWarp() * kWarpKeys + Lane() / 4);

    RingPlace at = place.Take(crew_.plan.stages);
    if (kMayRotate && p_.rotation.dim > 0) {
      Rotate(at, key);
    } else {
      ring.WaitUntilFull(at);
    }
    float scores[kBlocks][kScores];
    products_.Score(scores, crew_.Stage(at), queries_, blocks);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float (&s)[kScores] = scores[block];
      ShapeScores(job_.scores, s);
      float tops[2] = {kHidden, kHidden};
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        s[i] = visible >> (kScores * block + i) & 1 ? s[i] : kHidden;
        tops[i % 2] = fmaxf(tops[i % 2], s[i]);
      }
      Share(exchange.tops + RowIn(block), tops[0], tops[1],
            [](float a, float b) { return fmaxf(a, b); });
    }
    Sync();
    if constexpr (!Shape::kLatent) {
      ring.Release(at);
      at = place.Take(crew_.plan.stages);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks) break;
      float (&s)[kScores] = scores[block];
      Softmax(&rows)[2] = piece[block].rows;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 tops = exchange.tops[RowIn(block) + row];
        const float factor =
            rows[row].Raise(fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)), job_.scores.unit);
#pragma unroll
        for (int i = row; i < kScores; i += 2)
          rows[row].sum += s[i] = Weight(s[i], rows[row].reference, job_.scores.unit);
#pragma unroll
        for (int i = row; i < 4 * kFragments; i += 2) piece[block].values[i / 4][i % 4] *= factor;
      }
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        exchange.weights[block][CrewWarp() * kWarpKeys + 8 * i + Lane() / 4][Lane() % 4] =
            Pack<T>(s[2 * i], s[2 * i + 1]);
      }
      if (ends_piece)
        Share(exchange.sums + RowIn(block), rows[0].sum, rows[1].sum,
              [](float a, float b) { return a + b; });
    }
    const auto clear_values = [&] {
      if (clear_tile) return;
      products_.ClearValuesOutside(crew_.Stage(at),
                                   {segment_.loaded.begin - key, segment_.loaded.end - key});
    };
    if constexpr (Shape::kLatent) {
      clear_values();
      ptx::FenceAsyncProxy();  // `wgmma` may read the weights
      Sync();
    } else {
      Sync();
      ring.WaitUntilFull(at);
      clear_values();
    }
    products_.Accumulate(piece, crew_.Stage(at), exchange, blocks);
    // Without the fence the arrival can overtake the loads, and the next copy with it.
    ptx::FenceAsyncProxy();
    ring.Release(at);
  }

  __device__ __forceinline__ void EndPiece(Result (&piece)[kBlocks], bool foreign, int mailbox) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= Blocks()) break;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 sums = crew_.exchange.sums[RowIn(block) + row];
        piece[block].rows[row].sum = (sums.x + sums.y) + (sums.z + sums.w);
      }
      if (!foreign) {
        total_[block].Fold(piece[block], job_.scores.unit);
      } else if (RowIn(block) < rows_) {
        piece[block].Post(crew_.plan.mailboxes + (mailbox + block) * Result::kMailboxWords);
      }
    }
  }

  __device__ __forceinline__ void Collect() {
    // This code runs once, from a cold instruction cache, so a short loop beats a wide one.
    constexpr int kBatch = kFragments <= 2 ? 4 : 2;
    const uint32_t piece_tiles = segment_.piece_tiles, stretch = segment_.stretch;
    const uint32_t past_own = segment_.overrun + Lane() * piece_tiles;
    const int sender = segment_.rank + 1 + past_own / stretch;
    const int mailbox =
        sender * crew_.plan.mailboxes_per_crew + past_own % stretch / piece_tiles * Blocks();
    const int count = __popc(__ballot_sync(kAllLanes, Lane() * piece_tiles < segment_.later_tiles));
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= Blocks()) break;
      total_[block].template Collect<kBatch>(crew_.plan.mailboxes, mailbox + block, count,
                                             RowIn(block) < rows_, job_.scores.unit);
    }
  }

  __device__ __forceinline__ void Write() const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      if (i / 2 >= Blocks()) break;
      const int row = RowIn(i / 2) + i % 2;
      const PackedRow to = Unpack(job_, segment_.entry, segment_.kv_head, segment_.first_row + row);
      const RowResult result = FinishRow(job_, total_[i / 2].rows[i % 2], [&] { return to.head; });
      T* out =
          static_cast<T*>(p_.out.data) + p_.out.Offset(to.token, to.head) + products_.LaneFeature();
      const int features = row < rows_ ? p_.v_dim - products_.LaneFeature() : 0;
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const int feature = products_.FeatureStep(j / 2, j % 2);
        const T value =
            static_cast<T>(total_[i / 2].values[j / 2][j % 2 * 2 + i % 2] * result.factor);
        ptx::StoreIf(feature < features, out + feature, reinterpret_cast<const uint16_t&>(value));
      }
      if (p_.lse && row < rows_ && CrewThread() < 4)
        p_.lse.data[p_.lse.Offset(to.token, to.head)] = result.lse;
    }
  }

  const Crew<Shape>& crew_;
  const AttentionJob& job_;
  const AttentionParams& p_;
  const Segment& segment_;
  const Shape::QueryTile queries_;
  const int rows_;
  const Products<Shape, kBlocks> products_;
  KeyRange lane_range_;  // of the row that has this lane's number
  KeyRange clear_;       // keys that need no mask
  Result total_[kBlocks];
};

// Returns whether the crew had any work.
template <class Shape, bool kMayRotate, template <class, int> class Products = Products>
__device__ __forceinline__ bool Compute(const Crew<Shape>& crew) {
  AwaitInputs(crew.job);
  if (CrewWarp() == 0) crew.signals.inputs.Raise();
  RingPlace place;
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    const Segment& segment = crew.signals.segments.Read(count);
    if (segment.key_tiles == 0) return count > 0;
    constexpr int kFewBlocks = Shape::kLatent ? Shape::kMaxBlocks : 1;
    if (kFewBlocks == Shape::kMaxBlocks || segment.rows <= kBlockRows) {
      SegmentMath<Shape, kFewBlocks, kMayRotate, Products>(crew, segment, crew.Queries(count))
          .Run(place);
    } else {
      SegmentMath<Shape, Shape::kMaxBlocks, kMayRotate, Products>(crew, segment,
                                                                  crew.Queries(count))
          .Run(place);
    }
  }
}

}  // namespace ropewalk::cuda::split
