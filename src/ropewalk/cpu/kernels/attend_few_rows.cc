// Attention for a few rows, as in decoding. Memory sets the pace, so K and V are read where they
// lie, once for all rows, with vectors along their features.
#include "ropewalk/cpu/kernels/attention_task.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

constexpr int kTile = 32;                     // keys
constexpr int kRowGroup = 4;                  // rows that share each load of K or V
constexpr int kSums = kLanes == 16 ? 16 : 8;  // accumulators that fit in registers

// Rows of K or V, each with a later one to prefetch: the hardware cannot foresee the next page.
struct RowList {
  const void* const* rows;
  const void* const* ahead;
};

template <class T>
ROPEWALK_INLINE void Prefetch(const void* row, int feature) {
  __builtin_prefetch(static_cast<const T*>(row) + feature, 0, 2);
}

// Adds the products of `kRows` queries and `kKeys` keys at one vector of features.
template <class T, int kRows, int kKeys, class... Count>
ROPEWALK_INLINE void AddProducts(Vec (&sums)[kRows][kKeys], const float* queries, int stride,
                                 const void* const* keys, int feature, Count... count) {
  Vec key[kKeys];
  ROPEWALK_UNROLL
  for (int k = 0; k < kKeys; ++k) key[k] = Load(static_cast<const T*>(keys[k]) + feature, count...);
  ROPEWALK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec query = Load(queries + r * stride + feature);
    ROPEWALK_UNROLL
    for (int k = 0; k < kKeys; ++k) sums[r][k] = Fma(query, key[k], sums[r][k]);
  }
}

// Writes the dot products of `kRows` queries with `count` keys, a multiple of the lanes.
template <class T, int kRows>
void Dots(const float* queries, int stride, int dim, RowList keys, int count, float* scores) {
  constexpr int kKeys = kRows * 4 <= kSums ? 4 : 2;
  for (int first = 0; first < count; first += kLanes) {
    Vec unsummed[kRows][kLanes];
    for (int key = 0; key < kLanes; key += kKeys) {
      const void* const* rows = keys.rows + first + key;
      const void* const* ahead = keys.ahead + first + key;
      ROPEWALK_UNROLL
      for (int part = 0; part < kParts; ++part) {
        Vec sums[kRows][kKeys] = {};
        int d = part * kLanes;
        for (; d + kLanes <= dim; d += kMaxLanes) {
          AddProducts<T>(sums, queries, stride, rows, d);
          if (part > 0) continue;
          ROPEWALK_UNROLL
          for (int k = 0; k < kKeys; ++k) Prefetch<T>(ahead[k], d);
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

// out = out * carry + weights x values, for a group of rows.
struct Weighing {
  const float* weights;  // [rows][kTile]
  const float* carries;
  RowList values;
  int count;
  float* out;
  int stride;
};

template <class T, int kRows, int kVectors, class... Count>
ROPEWALK_INLINE void WeighFeatures(const Weighing& w, int first, Count... lanes) {
  constexpr int kVectorsPerLine = 64 / (kLanes * sizeof(T));
  Vec sums[kRows][kVectors] = {};
  for (int key = 0; key < w.count; ++key) {
    const T* row = static_cast<const T*>(w.values.rows[key]) + first;
    Vec value[kVectors];
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      value[v] = Load(row + v * kLanes, lanes...);
      if (v % kVectorsPerLine == 0) Prefetch<T>(w.values.ahead[key], first + v * kLanes);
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
    const Vec carry = Splat(w.carries[r]);
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Store(out + v * kLanes, Fma(Load(out + v * kLanes), carry, sums[r][v]));
    }
  }
}

// Takes the widest slices of features that the registers hold, then narrower ones for the rest.
template <class T, int kRows, int kVectors = Min(8, kSums / (kRows == 3 ? 4 : kRows))>
void Weigh(const Weighing& w, int first, int dim) {
  for (; first + kVectors * kLanes <= dim; first += kVectors * kLanes) {
    WeighFeatures<T, kRows, kVectors>(w, first);
  }
  if (first == dim) return;
  if constexpr (kVectors > 1) {
    Weigh<T, kRows, kVectors / 2>(w, first, dim);
  } else if constexpr (kLanes > kHeadDimStep) {
    WeighFeatures<T, kRows, 1>(w, first, kHeadDimStep);
  }
}

template <class T>
class FewRows {
 public:
  FewRows(const Task& task, const State& state)
      : task_(task), p_(task.p), state_(state), rows_(task.block.num_rows) {}

  void Run(KeyRange piece) {
    for (int row = 0; row < rows_; ++row) {
      state_.max[row] = -kInfinity;
      for (Vec& part : sums_[row]) part = Vec{};
    }
    std::memset(state_.values, 0, rows_ * state_.stride * sizeof(float));

    const Sight sight = task_.SightOf(0, rows_);
    const KeyRange keys = Intersect(sight.any, piece);
    if (keys.begin < keys.end) Locate(keys.begin, keys.end, 0);
    for (int first = keys.begin, now = 0; first < keys.end; first += kTile, now ^= 1) {
      const KeyRange tile{first, Min(first + kTile, keys.end)};
      const int next = tile.end < keys.end ? now ^ 1 : now;
      if (next != now) Locate(tile.end, keys.end, next);
      const bool masked = sight.HidesSomeOf(tile);
      Score(tile, {k_rows_[now], k_rows_[next]});
      for (int row = 0; row < rows_; ++row) ToWeights(row, tile, masked);
      const RowList values{v_rows_[now], v_rows_[next]};
      masked ? WeighVisible(tile, values) : WeighAll(tile, values);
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

  void Score(KeyRange tile, RowList keys) {
    const int count = tile.end - tile.begin;
    if (p_.rotation.dim == 0) return ScoreAs<T>(keys, count);
    const int stride = task_.query_stride;
    float* rotated = Scratch(Use::kTiles, kTile * stride);
    task_.UnpackKeys(tile, keys.rows, rotated, stride);
    const void* rows[kTile];
    for (int i = 0; i < kTile; ++i) rows[i] = rotated + Min(i, count - 1) * stride;
    ScoreAs<float>({rows, keys.ahead}, count);
  }

  template <class Key>
  void ScoreAs(RowList keys, int count) {
    const int stride = task_.query_stride;
    for (int row = 0; row < rows_; row += kRowGroup) {
      WithConstant<kRowGroup>(rows_ - row, [&](auto rows) {
        Dots<Key, rows.kValue>(task_.queries + row * stride, stride, p_.qk_dim, keys,
                               RoundUp(count, kLanes), scores_[row]);
      });
    }
  }

  ROPEWALK_INLINE void ToWeights(int row, KeyRange tile, bool masked) {
    const Softmax softmax = task_.scaling.softmax;
    const int count = tile.end - tile.begin;
    float* scores = scores_[row];
    softmax.Cap(scores, count);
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
    const Vec carry = softmax.Carry(old_max, max), origin = Softmax::Origin(max);
    state_.max[row] = max[0];
    carries_[row] = carry[0];
    Vec added[kParts] = {};
    ROPEWALK_UNROLL
    for (int v = 0; v < kTile / kLanes; ++v) {
      const Vec weight = softmax.Weight(score[v], origin);
      Store(scores + v * kLanes, weight);
      added[v % kParts] += weight;
    }
    for (int part = 0; part < kParts; ++part) {
      sums_[row][part] = Fma(sums_[row][part], carry, added[part]);
    }
  }

  Weighing WeighingOf(int row, RowList values, int count) const {
    return {scores_[row], carries_ + row, values, count, state_.values + row * state_.stride,
            state_.stride};
  }

  void WeighAll(KeyRange tile, RowList values) {
    for (int row = 0; row < rows_; row += kRowGroup) {
      WithConstant<kRowGroup>(rows_ - row, [&](auto rows) {
        Weigh<T, rows.kValue>(WeighingOf(row, values, tile.end - tile.begin), 0, p_.v_dim);
      });
    }
  }

  // Leaves hidden values out, since a weight of 0 would not hide a NaN.
  void WeighVisible(KeyRange tile, RowList values) {
    for (int row = 0; row < rows_; ++row) {
      const void* visible[kTile];
      int count = 0;
      for (int i = 0; i < tile.end - tile.begin; ++i) {
        if (!task_.Sees(row, tile.begin + i)) continue;
        visible[count] = values.rows[i];
        scores_[row][count++] = scores_[row][i];
      }
      Weigh<T, 1>(WeighingOf(row, {visible, values.ahead}, count), 0, p_.v_dim);
    }
  }

  const Task& task_;
  const AttentionParams& p_;
  const State& state_;
  const int rows_;
  const void* k_rows_[2][kTile];  // this tile's and the next one's
  const void* v_rows_[2][kTile];
  Vec sums_[kFewRows][kParts];
  alignas(64) float scores_[kFewRows][kTile];
  float carries_[kFewRows];
};

}  // namespace

void AttendFewRows(const Task& task, KeyRange piece, const State& state) {
  WithCacheType(task.p.kv_dtype, [&]<class T>(T) { FewRows<T>(task, state).Run(piece); });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
