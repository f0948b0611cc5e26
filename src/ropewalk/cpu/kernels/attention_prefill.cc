// The prefill kernel: FlashAttention's tiling, around a GEMM micro-kernel in the style of BLIS. One
// thread packs a tile of K and V, and each panel of its rows then does QK, the online softmax and
// PV on that tile. Each lane is a row, so K and V need no transposing and the softmax never crosses
// lanes. Tiles start at fixed keys and a masked key changes nothing, which makes a row's bits
// independent of the rows beside it.
#include "ropewalk/cpu/kernels/attention_task.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

constexpr int kTile = kKeyStep;
// The accumulators are kStrip keys or features by up to kPanelVectors vectors of rows.
constexpr int kStrip = kLanes == 16 ? 8 : 4;
constexpr int kPanelVectors = 3;
constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kRowStep % kPanelRows == 0 && kHeadDimStep % kStrip == 0);

// Stands for a hidden key's weight when the values are not all finite. No true weight is -0.
constexpr float kHiddenWeight = -0.0f;

// Rows that go through a tile together. Its matrices are [feature or key][row].
struct Panel {
  int first_row;
  int num_rows;
  int vectors;
  Visibility visibility;
  float* queries;
  float* values;
  Vec max[kPanelVectors];
  Vec sum[kPanelVectors];
};

// Asks for the next tile's K and V a few rows at a time, in step with the work on this one.
class Prefetcher {
 public:
  void Start(const void* const* k_rows, int k_bytes, const void* const* v_rows, int v_bytes,
             int count, int steps) {
    *this = {};
    k_rows_ = k_rows, v_rows_ = v_rows;
    k_bytes_ = k_bytes, v_bytes_ = v_bytes;
    count_ = count;
    keys_per_step_ = CeilDiv(count, steps);
  }

  ROPEWALK_INLINE void Step() {
    for (const int end = Min(done_ + keys_per_step_, count_); done_ < end; ++done_) {
      Fetch(k_rows_[done_], k_bytes_);
      Fetch(v_rows_[done_], v_bytes_);
    }
  }

 private:
  static ROPEWALK_INLINE void Fetch(const void* row, int bytes) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(row) + i, 0, 2);
  }

  const void* const* k_rows_ = nullptr;
  const void* const* v_rows_ = nullptr;
  int k_bytes_ = 0, v_bytes_ = 0, count_ = 0, done_ = 0, keys_per_step_ = 0;
};

// Keys and their values as floats, [key][feature].
struct Tile {
  KeyRange keys;
  const float* k;
  const float* v;
  int k_stride;
  int v_stride;
  Prefetcher& prefetcher;
};

// sums[i][v] += scalars[i * across + step * along] * vectors[step][v], over all steps.
template <int kVectors, bool kSkipHidden = false>
ROPEWALK_INLINE void Multiply(Vec (&sums)[kStrip][kVectors], const float* scalars, int64_t across,
                              int64_t along, const float* vectors, int steps) {
#pragma GCC unroll 2
  for (int step = 0; step < steps; ++step, scalars += along, vectors += kVectors * kLanes) {
    Vec row[kVectors];
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) row[v] = Load(vectors + v * kLanes);
    ROPEWALK_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const Vec scalar = Splat(scalars[i * across]);
      ROPEWALK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec sum = Fma(scalar, row[v], sums[i][v]);
        if constexpr (kSkipHidden) {
          sums[i][v] =
              BitCast<Words>(row[v]) == BitCast<uint32_t>(kHiddenWeight) ? sums[i][v] : sum;
        } else {
          sums[i][v] = sum;
        }
      }
    }
  }
}

// Runs on to a whole strip of keys; nobody reads those scores.
template <int kVectors>
__attribute__((noinline)) void MultiplyQK(const Panel& panel, const Tile& tile, int dim,
                                          float* scores) {
  const int count = tile.keys.end - tile.keys.begin;
  for (int key = 0; key < count; key += kStrip) {
    tile.prefetcher.Step();
    Vec sums[kStrip][kVectors] = {};
    Multiply(sums, tile.k + key * tile.k_stride, tile.k_stride, 1, panel.queries, dim);
    ROPEWALK_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      ROPEWALK_UNROLL
      for (int v = 0; v < kVectors; ++v, scores += kLanes) Store(scores, sums[i][v]);
    }
  }
}

// values = values * rescales + weights x tile.
template <int kVectors, bool kSkipHidden>
__attribute__((noinline)) void AccumulatePV(const Panel& panel, const Tile& tile, int dim,
                                            const float* weights, const Vec* rescales) {
  const int count = tile.keys.end - tile.keys.begin;
  float* out = panel.values;
  for (int feature = 0; feature < dim; feature += kStrip) {
    tile.prefetcher.Step();
    Vec sums[kStrip][kVectors] = {};
    Multiply<kVectors, kSkipHidden>(sums, tile.v + feature, 1, tile.v_stride, weights, count);
    ROPEWALK_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      ROPEWALK_UNROLL
      for (int v = 0; v < kVectors; ++v, out += kLanes) {
        Store(out, Fma(Load(out), rescales[v], sums[i][v]));
      }
    }
  }
}

template <int kVectors>
ROPEWALK_INLINE void OnlineSoftmax(Softmax softmax, Panel& panel, float* scores, int count,
                                   Vec* rescales) {
  Vec max[kVectors], safe_max[kVectors], added[kVectors] = {};
  ROPEWALK_UNROLL
  for (int v = 0; v < kVectors; ++v) max[v] = panel.max[v];
  for (int key = 0; key < count; ++key) {
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      max[v] = Larger(Load(scores + (key * kVectors + v) * kLanes), max[v]);
    }
  }
  ROPEWALK_UNROLL
  for (int v = 0; v < kVectors; ++v) safe_max[v] = Softmax::SafeMax(max[v]);
  for (int key = 0; key < count; ++key) {
    ROPEWALK_UNROLL
    for (int v = 0; v < kVectors; ++v, scores += kLanes) {
      const Vec weight = softmax.Weight(Load(scores), safe_max[v]);
      Store(scores, weight);
      added[v] += weight;
    }
  }
  ROPEWALK_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    rescales[v] = softmax.Rescale(panel.max[v], max[v]);
    panel.max[v] = max[v];
    panel.sum[v] = Fma(panel.sum[v], rescales[v], added[v]);
  }
}

// Overwrites the scores or weights that the mask hides.
void Hide(const Task& task, const Panel& panel, KeyRange keys, float filler, float* scores) {
  const int width = panel.vectors * kLanes;
  const int tree_begin = Clamp(task.first_tree_key, keys.begin, keys.end);
  for (int lane = 0; lane < width; lane += kLanes) {
    const Ints begins = LoadRaw<Ints>(task.begins + panel.first_row + lane);
    const Ints ends = LoadRaw<Ints>(task.ends + panel.first_row + lane);
    for (int key = keys.begin; key < tree_begin; ++key) {
      float* score = scores + (key - keys.begin) * width + lane;
      const Ints inside = BitCast<Words>(key - begins) < BitCast<Words>(ends - begins);
      Store(score, inside ? Load(score) : Splat(filler));
    }
  }
  for (int key = tree_begin; key < keys.end; ++key) {
    for (int lane = 0; lane < panel.num_rows; ++lane) {
      if (!task.Sees(panel.first_row + lane, key))
        scores[(key - keys.begin) * width + lane] = filler;
    }
  }
}

__attribute__((noinline)) void AddBias(const Task& task, const Panel& panel, KeyRange keys,
                                       float* scores) {
  const int width = panel.vectors * kLanes, count = keys.end - keys.begin;
  alignas(64) float rows[kLanes][kTile];
  for (int lane = 0; lane < width; lane += kLanes) {
    const int first = panel.first_row + lane, last = Min(first + kLanes, task.block.Size()) - 1;
    const auto add = [&](int key, Vec bias) {
      float* score = scores + key * width + lane;
      Store(score, task.AddBias(Load(score), bias));
    };
    // A padding mask is the same for all rows, and needs no transposing.
    bool shared = !task.p.bias.slopes;
    for (int row = first; row < last; ++row) {
      shared &= task.bias_offsets[row] == task.bias_offsets[last];
    }
    if (shared) {
      task.LoadBias(first, keys, rows[0]);
      for (int key = 0; key < count; ++key) add(key, Splat(rows[0][key]));
      continue;
    }
    for (int i = 0; i < kLanes; ++i) task.LoadBias(Min(first + i, last), keys, rows[i]);
    for (int key = 0; key < count; key += kLanes) {
      Vec square[kLanes];
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Load(rows[i] + key);
      Transpose(square);
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (key + i < count) add(key + i, square[i]);
      }
    }
  }
}

bool ValuesAreFinite(const Tile& tile, int dim) {
  Words any_nan{};
  for (int key = 0; key < tile.keys.end - tile.keys.begin; ++key) {
    ForEachVector(dim, [&](int i, auto... n) {
      const Vec value = Load(tile.v + key * tile.v_stride + i, n...);
      any_nan |= BitCast<Words>(value - value);
    });
  }
  return SumOfLanes(BitCast<Vec>(any_nan))[0] == 0;
}

template <int kVectors>
void AttendTile(const Task& task, Panel& panel, const Tile& tile, float* scores) {
  const AttentionParams& p = task.p;
  const int count = tile.keys.end - tile.keys.begin;
  const bool masked = panel.visibility.HidesSomeOf(tile.keys);
  Vec rescales[kVectors];
  MultiplyQK<kVectors>(panel, tile, p.qk_dim, scores);
  task.scaling.softmax.Cap(scores, count * kVectors * kLanes);
  if (p.bias) AddBias(task, panel, tile.keys, scores);
  if (masked) Hide(task, panel, tile.keys, -kInfinity, scores);
  OnlineSoftmax<kVectors>(task.scaling.softmax, panel, scores, count, rescales);
  if (!masked || ValuesAreFinite(tile, p.v_dim)) {
    return AccumulatePV<kVectors, false>(panel, tile, p.v_dim, scores, rescales);
  }
  Hide(task, panel, tile.keys, kHiddenWeight, scores);
  AccumulatePV<kVectors, true>(panel, tile, p.v_dim, scores, rescales);
}

// Reads whole squares of lanes x lanes, and writes only the first `columns` rows of the target.
void TransposeMatrix(const float* source, int source_stride, int rows, int columns, float* target,
                     int target_stride) {
  for (int column = 0; column < columns; column += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = Load(source + (row + i) * source_stride + column);
      Transpose(square);
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (column + i < columns) Store(target + (column + i) * target_stride + row, square[i]);
      }
    }
  }
}

void Begin(const Task& task, int first_row, float* memory, Panel& panel) {
  const AttentionParams& p = task.p;
  panel.first_row = first_row;
  panel.num_rows = Min(kPanelRows, task.block.Size() - first_row);
  panel.vectors = CeilDiv(panel.num_rows, kLanes);
  panel.visibility = task.VisibilityOf(first_row, panel.num_rows);
  const int width = panel.vectors * kLanes;
  panel.queries = memory;
  panel.values = memory + p.qk_dim * width;
  TransposeMatrix(task.queries + first_row * task.query_stride, task.query_stride, width, p.qk_dim,
                  panel.queries, width);
  std::memset(panel.values, 0, Padded(p.v_dim) * width * sizeof(float));
  for (Vec& max : panel.max) max = Splat(-kInfinity);
  for (Vec& sum : panel.sum) sum = Vec{};
}

void End(const Panel& panel, int dim, const State& state) {
  for (int v = 0; v < panel.vectors; ++v) {
    Store(state.max + panel.first_row + v * kLanes, panel.max[v]);
    Store(state.sum + panel.first_row + v * kLanes, panel.sum[v]);
  }
  TransposeMatrix(panel.values, panel.vectors * kLanes, dim, panel.num_rows,
                  state.values + panel.first_row * state.stride, state.stride);
}

// Holds one tile at a time. The copy takes away element types, pages and the caller's strides,
// which are often powers of two that collide in the cache.
class TileBuffer {
 public:
  static int Size(const AttentionParams& p) {
    return (kTile + kStrip) * Stride(p.qk_dim) + kTile * Stride(p.v_dim);
  }

  TileBuffer(const Task& task, float* memory)
      : task_(task),
        k_stride_(Stride(task.p.qk_dim)),
        v_stride_(ValuesAreKeys() ? k_stride_ : Stride(task.p.v_dim)),
        k_(memory),
        v_(ValuesAreKeys() ? k_ : k_ + (kTile + kStrip) * k_stride_) {}

  // `next` is what the following call will ask for, after about `steps` steps of the prefetcher.
  void Pack(KeyRange keys, KeyRange next, int steps) {
    const AttentionParams& p = task_.p;
    const int count = keys.end - keys.begin;
    if (first_key_ < 0) task_.Locate(keys, k_rows_, v_rows_);
    first_key_ = keys.begin;
    task_.UnpackKeys(keys, k_rows_, 0, k_, k_stride_);
    // MultiplyQK runs on into these rows, where stale bits could be slow subnormals.
    std::memset(k_ + count * k_stride_, 0, kStrip * k_stride_ * sizeof(float));
    WithCacheType(p.kv_dtype, [&]<class T>(T) {
      for (int i = 0; i < count && v_ != k_; ++i) {
        Convert(static_cast<const T*>(v_rows_[i]), v_ + i * v_stride_, p.v_dim);
      }
    });
    task_.Locate(next, k_rows_, v_rows_);
    const int size = ByteSize(p.kv_dtype);
    prefetcher_.Start(k_rows_, p.qk_dim * size, v_rows_, v_ == k_ ? 0 : p.v_dim * size,
                      next.end - next.begin, steps);
  }

  Tile Part(KeyRange keys) {
    const int skipped = keys.begin - first_key_;
    return {keys,       k_ + skipped * k_stride_, v_ + skipped * v_stride_, k_stride_, v_stride_,
            prefetcher_};
  }

 private:
  // An odd number of cache lines.
  static int Stride(int dim) { return Padded(dim) | 16; }

  bool ValuesAreKeys() const { return task_.p.ValuesAreKeys() && task_.p.rotation.dim == 0; }

  const Task& task_;
  const int k_stride_;
  const int v_stride_;
  float* const k_;
  float* const v_;
  int first_key_ = -1;
  const void* k_rows_[kTile];
  const void* v_rows_[kTile];
  Prefetcher prefetcher_;
};

}  // namespace

void AttendPrefill(const Task& task, KeyRange split, const State& state) {
  const AttentionParams& p = task.p;
  const int rows = task.block.Size(), num_panels = CeilDiv(rows, kPanelRows);
  const int panel_size = kPanelRows * (p.qk_dim + Padded(p.v_dim));
  const int scores_size = kTile * kPanelRows;
  float* scores = Scratch(Use::kTiles, scores_size + TileBuffer::Size(p) + num_panels * panel_size);
  TileBuffer buffer(task, scores + scores_size);
  float* panel_memory = scores + scores_size + TileBuffer::Size(p);

  Panel panels[kMaxBlockRows / kPanelRows];
  for (int i = 0; i < num_panels; ++i) {
    Begin(task, i * kPanelRows, panel_memory + i * panel_size, panels[i]);
  }
  const KeyRange keys = Intersect(task.VisibilityOf(0, rows).any, split);
  for (int first = keys.begin / kTile * kTile; first < keys.end; first += kTile) {
    const KeyRange tile = Intersect(keys, {first, first + kTile});
    buffer.Pack(tile, Intersect(keys, {first + kTile, first + 2 * kTile}),
                num_panels * (kTile + p.v_dim) / kStrip);
    for (int i = 0; i < num_panels; ++i) {
      const KeyRange seen = Intersect(tile, panels[i].visibility.any);
      if (seen.begin == seen.end) continue;
      WithConstant<kPanelVectors>(panels[i].vectors, [&](auto vectors) {
        AttendTile<vectors.kValue>(task, panels[i], buffer.Part(seen), scores);
      });
    }
  }
  for (int i = 0; i < num_panels; ++i) End(panels[i], p.v_dim, state);
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
