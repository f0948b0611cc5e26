// The decode kernel, for a few rows. One thread takes one KV split, as in Flash-Decoding, and for
// each tile of keys does QK, the online softmax and PV. Memory sets the pace, so K and V are read
// in place, once for all the rows of a GQA group, with vectors along their features. A tile goes
// through all the heads of the block before the next begins, which follows the order of memory.
#include "ropewalk/cpu/kernels/attention_task.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

constexpr int kTile = 32;                     // keys
constexpr int kRowGroup = 4;                  // rows that share each load of K or V
constexpr int kSums = kLanes == 16 ? 16 : 8;  // accumulators that fit in registers

// A tile of one head's K or V.
struct RowList {
  const void* const* rows;
  int64_t offset;  // elements from there to this head

  template <class T>
  ROPEWALK_INLINE const T* Row(int key) const {
    return static_cast<const T*>(rows[key]) + offset;
  }
};

// The tile to read and the one after it, to prefetch: the hardware cannot foresee the next page.
struct Stream {
  RowList now, next;
};

template <class T>
ROPEWALK_INLINE bool StartsLine(int feature) {
  return feature * sizeof(T) % 64 == 0;
}

// Adds the products of `kRows` queries and `kKeys` keys at one vector of features.
template <class T, int kRows, int kKeys, class... Count>
ROPEWALK_INLINE void AddProducts(Vec (&sums)[kRows][kKeys], const float* queries, int stride,
                                 const T* const* keys, int feature, Count... count) {
  Vec key[kKeys];
  ROPEWALK_UNROLL
  for (int k = 0; k < kKeys; ++k) key[k] = Load(keys[k] + feature, count...);
  ROPEWALK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec query = Load(queries + r * stride + feature);
    ROPEWALK_UNROLL
    for (int k = 0; k < kKeys; ++k) sums[r][k] = Fma(query, key[k], sums[r][k]);
  }
}

// Writes the dot products of `kRows` queries with `count` keys, a multiple of the lanes.
template <class T, class Next, int kRows>
void MultiplyQK(const float* queries, int stride, int dim, const Stream& keys, int count,
                float* scores) {
  // One row has no loads to share, and memory is faster when read nearly in order.
  constexpr int kKeys = kRows > 1 && kRows * 4 <= kSums ? 4 : 2;
  for (int first = 0; first < count; first += kLanes) {
    Vec unsummed[kRows][kLanes];
    for (int key = 0; key < kLanes; key += kKeys) {
      const T* rows[kKeys];
      const Next* ahead[kKeys];
      ROPEWALK_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        rows[k] = keys.now.Row<T>(first + key + k);
        ahead[k] = keys.next.Row<Next>(first + key + k);
      }
      ROPEWALK_UNROLL
      for (int part = 0; part < kParts; ++part) {
        Vec sums[kRows][kKeys] = {};
        int d = part * kLanes;
        for (; d + kLanes <= dim; d += kMaxLanes) {
          AddProducts<T>(sums, queries, stride, rows, d);
          if (part > 0 || !StartsLine<Next>(d)) continue;
          ROPEWALK_UNROLL
          for (int k = 0; k < kKeys; ++k) __builtin_prefetch(ahead[k] + d);
        }
        if (kLanes > kHeadDimStep && d < dim) {
          AddProducts<T>(sums, queries, stride, rows, d, kHeadDimStep);
        }
        ROPEWALK_UNROLL
        for (int i = 0; i < kRows * kKeys; ++i) {
          Vec& total = unsummed[i / kKeys][key + i % kKeys];
          total = part == 0 ? sums[i / kKeys][i % kKeys] : total + sums[i / kKeys][i % kKeys];
        }
      }
    }
    for (int r = 0; r < kRows; ++r) Store(scores + r * kTile + first, SumOfEach(unsummed[r]));
  }
}

// out = out * rescale + weights x values, for a group of rows.
struct PVOperands {
  const float* weights;  // [rows][kTile]
  const float* rescales;
  Stream values;
  int count;
  float* out;
  int stride;
};

template <class T, int kRows, int kVectors, class... Count>
ROPEWALK_INLINE void AccumulateFeatures(const PVOperands& w, int first, Count... lanes) {
  Vec sums[kRows][kVectors] = {};
  for (int key = 0; key < w.count; ++key) {
    const T* row = w.values.now.Row<T>(key) + first;
    const T* ahead = w.values.next.Row<T>(key) + first;
    Vec value[kVectors];
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      value[v] = Load(row + v * kLanes, lanes...);
      if (StartsLine<T>(v * kLanes)) __builtin_prefetch(ahead + v * kLanes);
    }
    ROPEWALK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec weight = Splat(w.weights[r * kTile + key]);
      ROPEWALK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Fma(weight, value[v], sums[r][v]);
    }
  }
  ROPEWALK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* out = w.out + r * w.stride + first;
    const Vec rescale = Splat(w.rescales[r]);
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Store(out + v * kLanes, Fma(Load(out + v * kLanes), rescale, sums[r][v]));
    }
  }
}

// Takes the widest slices of features that the registers hold, then narrower ones for the rest.
template <class T, int kRows, int kVectors = Min(8, kSums / (kRows == 3 ? 4 : kRows))>
void AccumulatePV(const PVOperands& w, int first, int dim) {
  for (; first + kVectors * kLanes <= dim; first += kVectors * kLanes) {
    AccumulateFeatures<T, kRows, kVectors>(w, first);
  }
  if (first == dim) return;
  if constexpr (kVectors > 1) {
    AccumulatePV<T, kRows, kVectors / 2>(w, first, dim);
  } else if constexpr (kLanes > kHeadDimStep) {
    AccumulateFeatures<T, kRows, 1>(w, first, kHeadDimStep);
  }
}

template <class T>
class DecodeKernel {
 public:
  DecodeKernel(const Task& task, const State& state)
      : task_(task),
        p_(task.p),
        state_(state),
        heads_(task.block.num_heads),
        head_rows_(task.block.rows_per_head),
        rows_(task.block.Size()) {}

  void Run(KeyRange split) {
    for (int row = 0; row < rows_; ++row) {
      state_.max[row] = -kInfinity;
      for (Vec& part : sums_[row]) part = Vec{};
    }
    std::memset(state_.values, 0, rows_ * state_.stride * sizeof(float));

    const Visibility visibility = task_.VisibilityOf(0, head_rows_);
    const KeyRange keys = Intersect(visibility.any, split);
    if (keys.begin < keys.end) Locate(keys.begin, visibility.any.end, 0);
    for (int first = keys.begin, now = 0; first < keys.end; first += kTile, now ^= 1) {
      const KeyRange tile{first, Min(first + kTile, keys.end)};
      // The next split usually falls to this thread too.
      const int next = tile.end < visibility.any.end ? now ^ 1 : now;
      if (next != now) Locate(tile.end, visibility.any.end, next);
      const bool masked = visibility.HidesSomeOf(tile);
      for (int head = 0; head < heads_; ++head) {
        Score(tile, head,
              {Keys(now, head), head + 1 < heads_ ? Keys(now, head + 1) : Values(now, 0)});
      }
      for (int row = 0; row < rows_; ++row) OnlineSoftmax(row, tile, masked);
      for (int head = 0; head < heads_; ++head) {
        const Stream values{Values(now, head),
                            head + 1 < heads_ ? Values(now, head + 1) : Keys(next, 0)};
        masked ? AccumulateVisible(tile, head, values) : AccumulateAll(tile, head, values);
      }
    }

    for (int row = 0; row < rows_; ++row) {
      Vec sum = sums_[row][0];
      for (int part = 1; part < kParts; ++part) sum += sums_[row][part];
      state_.sum[row] = SumOfLanes(sum)[0];
    }
  }

 private:
  // A short tile repeats its last key, so that no unused slot is ever read.
  void Locate(int first, int end, int buffer) {
    const int count = Min(kTile, end - first);
    task_.Locate({first, first + count}, k_rows_[buffer], v_rows_[buffer]);
    for (int i = count; i < kTile; ++i) {
      k_rows_[buffer][i] = k_rows_[buffer][i - 1];
      v_rows_[buffer][i] = v_rows_[buffer][i - 1];
    }
  }

  RowList Keys(int buffer, int head) const { return {k_rows_[buffer], head * p_.k.head_stride}; }
  RowList Values(int buffer, int head) const { return {v_rows_[buffer], head * p_.v.head_stride}; }

  void Score(KeyRange tile, int head, const Stream& keys) {
    const int count = tile.end - tile.begin;
    if (p_.rotation.dim == 0) return ScoreAs<T>(head, keys, count);
    const int stride = task_.query_stride;
    float* rotated = Scratch(Use::kTiles, kTile * stride);
    task_.UnpackKeys(tile, keys.now.rows, keys.now.offset, rotated, stride);
    const void* rows[kTile];
    for (int i = 0; i < kTile; ++i) rows[i] = rotated + Min(i, count - 1) * stride;
    ScoreAs<float>(head, {{rows, 0}, keys.next}, count);
  }

  // Calls `body(first row, Constant<rows>)` for each group of a head's rows.
  template <class Body>
  ROPEWALK_INLINE void ForEachGroup(int head, Body&& body) const {
    const int end = (head + 1) * head_rows_;
    for (int row = head * head_rows_; row < end; row += kRowGroup) {
      WithConstant<kRowGroup>(end - row, [&](auto rows) { body(row, rows); });
    }
  }

  template <class Key>
  void ScoreAs(int head, const Stream& keys, int count) {
    const int stride = task_.query_stride;
    ForEachGroup(head, [&](int row, auto rows) {
      MultiplyQK<Key, T, rows.kValue>(task_.queries + row * stride, stride, p_.qk_dim, keys,
                                      RoundUp(count, kLanes), scores_[row]);
    });
  }

  __attribute__((noinline)) void AddBias(int row, KeyRange tile) {
    alignas(64) float bias[kTile];
    task_.LoadBias(row, tile, bias);
    for (int i = 0; i < tile.end - tile.begin; i += kLanes) {
      Store(scores_[row] + i, task_.AddBias(Load(scores_[row] + i), Load(bias + i)));
    }
  }

  ROPEWALK_INLINE void OnlineSoftmax(int row, KeyRange tile, bool masked) {
    const Softmax softmax = task_.scaling.softmax;
    const int count = tile.end - tile.begin;
    float* scores = scores_[row];
    softmax.Cap(scores, count);
    if (p_.bias) AddBias(row, tile);
    for (int i = 0; masked && i < count; ++i) {
      if (!task_.Sees(row, tile.begin + i)) scores[i] = -kInfinity;
    }
    const Vec old_max = Splat(state_.max[row]);
    Vec max = old_max, score[kTile / kLanes];
    ROPEWALK_UNROLL
    for (int v = 0; v < kTile / kLanes; ++v) {
      score[v] = LaneNumbers() + v * kLanes < count ? Load(scores + v * kLanes) : Splat(-kInfinity);
      max = Larger(score[v], max);
    }
    max = MaxOfLanes(max);
    const Vec rescale = softmax.Rescale(old_max, max), safe_max = Softmax::SafeMax(max);
    state_.max[row] = max[0];
    rescales_[row] = rescale[0];
    Vec added[kParts] = {};
    ROPEWALK_UNROLL
    for (int v = 0; v < kTile / kLanes; ++v) {
      const Vec weight = softmax.Weight(score[v], safe_max);
      Store(scores + v * kLanes, weight);
      added[v % kParts] += weight;
    }
    for (int part = 0; part < kParts; ++part) {
      sums_[row][part] = Fma(sums_[row][part], rescale, added[part]);
    }
  }

  PVOperands OperandsOf(int row, const Stream& values, int count) const {
    return {scores_[row], rescales_ + row, values, count, state_.values + row * state_.stride,
            state_.stride};
  }

  void AccumulateAll(KeyRange tile, int head, const Stream& values) {
    ForEachGroup(head, [&](int row, auto rows) {
      AccumulatePV<T, rows.kValue>(OperandsOf(row, values, tile.end - tile.begin), 0, p_.v_dim);
    });
  }

  // Leaves hidden values out, since a weight of 0 would not hide a NaN.
  void AccumulateVisible(KeyRange tile, int head, const Stream& values) {
    for (int row = head * head_rows_; row < (head + 1) * head_rows_; ++row) {
      const void* visible[kTile];
      int count = 0;
      for (int i = 0; i < tile.end - tile.begin; ++i) {
        if (!task_.Sees(row, tile.begin + i)) continue;
        visible[count] = values.now.rows[i];
        scores_[row][count++] = scores_[row][i];
      }
      AccumulatePV<T, 1>(OperandsOf(row, {{visible, values.now.offset}, values.next}, count), 0,
                         p_.v_dim);
    }
  }

  const Task& task_;
  const AttentionParams& p_;
  const State& state_;
  const int heads_;
  const int head_rows_;
  const int rows_;
  const void* k_rows_[2][kTile];  // this tile's and the next one's
  const void* v_rows_[2][kTile];
  Vec sums_[kMaxDecodeBlockRows][kParts];
  alignas(64) float scores_[kMaxDecodeBlockRows][kTile];
  float rescales_[kMaxDecodeBlockRows];
};

}  // namespace

void AttendDecode(const Task& task, KeyRange split, const State& state) {
  WithCacheType(task.p.kv_dtype, [&]<class T>(T) { DecodeKernel<T>(task, state).Run(split); });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
