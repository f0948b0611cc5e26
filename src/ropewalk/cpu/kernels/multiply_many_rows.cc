// A linear layer on many rows, as in prefill. Each lane is a row, so only x is transposed, once,
// and the weights are broadcast in the order that they have. The 16 partial sums take turns.
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/product_columns.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

// The accumulators are kStrip weight rows by up to kPanelVectors vectors of rows.
constexpr int kStrip = kLanes == 16 ? 8 : 6;
constexpr int kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kProductRowStep % kPanelRows == 0 && kProductColumnStep % kStrip == 0);
static_assert(2 * kStrip <= Columns::kOverrun);

// The partial sums as the leaves of SumOfLanes's tree. This order is its own inverse.
constexpr int kLeaves[kPartialSums] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};
constexpr int kTreeLevels = 4;

// Packed rows are [panel][chunk][leaf][step][row], where the last panel may be narrower.
ROPEWALK_INLINE int PanelWidth(const LinearParams& p, int first_row) {
  return Min(kPanelRows, RoundUp(p.num_rows - first_row, kLanes));
}

template <class T>
void PackVector(const LinearParams& p, int first_row, int first_feature, int end_feature,
                float* x) {
  const Norm norm = p.norm;
  const int size = p.in_features;
  const Chunks chunks(size);
  NormedRow<T> rows[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const int row = first_row + i;
    rows[i] = row < p.num_rows ? NormedRow<T>(norm, RowOf<T>(p.x, row), size) : rows[0];
  }
  const int lane = first_row % kPanelRows, width = PanelWidth(p, first_row - lane);
  float* panel = x + int64_t{first_row - lane} * chunks.padded + lane;
  for (int chunk = first_feature; chunk < end_feature; chunk += chunks.length) {
    const int steps = chunks.SizeFrom(chunk) / kPartialSums;
    for (int feature = 0; feature < steps * kPartialSums; feature += kLanes) {
      Vec square[kLanes];
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = rows[i].Input(norm, chunk + feature, size);
      Transpose(square);
      float* step = panel + (int64_t{chunk} + feature / kPartialSums) * width;
      const int* leaves = kLeaves + feature % kPartialSums;
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) Store(step + leaves[i] * steps * width, square[i]);
    }
  }
}

// Asks for the next strip a few lines at a time, in step with the work on this one.
class Prefetcher {
 public:
  Prefetcher(const void* const* rows, int64_t first_byte, int bytes, int steps)
      : rows_(rows),
        next_(first_byte),
        end_(first_byte + bytes),
        bytes_per_step_(RoundUp(CeilDiv(bytes, steps), 64)) {}

  ROPEWALK_INLINE void Step() {
    for (const int64_t end = Min(next_ + bytes_per_step_, end_); next_ < end; next_ += 64) {
      ROPEWALK_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        __builtin_prefetch(static_cast<const char*>(rows_[i]) + next_, 0, 2);
      }
    }
  }

 private:
  const void* const* rows_;
  int64_t next_, end_;
  int bytes_per_step_;
};

// One chunk of each of a few weight rows.
struct Strip {
  const float* rows[kStrip];
};

// totals[i][row] += one chunk of weights[i] . x[row].
template <int kVectors>
__attribute__((noinline)) void Multiply(const Strip& strip, const float* x, int steps,
                                        float* totals, Prefetcher& prefetcher) {
  constexpr int kSums = kStrip * kVectors;
  const Strip weights = strip;
  Vec waiting[kTreeLevels][kSums];  // for a sibling in the tree
  for (int leaf = 0; leaf < kPartialSums; ++leaf) {
    prefetcher.Step();
    Vec sums[kSums];
    ROPEWALK_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = Vec{};
    int64_t feature = kLeaves[leaf];
#pragma GCC unroll 2
    for (int step = 0; step < steps; ++step, feature += kPartialSums, x += kVectors * kLanes) {
      Vec row[kVectors];
      ROPEWALK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        row[v] = Load(x + v * kLanes);
        // Three lines a step outrun the hardware's prefetcher.
        if constexpr (kLanes == 16) __builtin_prefetch(x + v * kLanes + 8 * kPanelRows);
      }
      ROPEWALK_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        const Vec weight = Splat(weights.rows[i][feature]);
        ROPEWALK_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[i * kVectors + v] = Fma(row[v], weight, sums[i * kVectors + v]);
        }
      }
    }
    int level = 0;
    for (; leaf >> level & 1; ++level) {
      ROPEWALK_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += waiting[level][i];
    }
    if (level < kTreeLevels) {
      ROPEWALK_UNROLL
      for (int i = 0; i < kSums; ++i) waiting[level][i] = sums[i];
    } else {
      ROPEWALK_UNROLL
      for (int i = 0; i < kSums; ++i)
        Store(totals + i * kLanes, Load(totals + i * kLanes) + sums[i]);
    }
  }
}

// Whole steps of float32 weights are read where they lie. Others are converted into `copy`.
Strip LoadStrip(DType dtype, const void* const* rows, int first, int size, float* copy) {
  const bool in_place = dtype == DType::kFloat32 && size % kPartialSums == 0;
  Strip strip;
  WithType(dtype, [&]<class T>(T) {
    for (int i = 0; i < kStrip; ++i) {
      const T* source = static_cast<const T*>(rows[i]) + first;
      float* target = copy + i * kMaxChunk;
      strip.rows[i] = in_place ? reinterpret_cast<const float*>(source) : target;
      if (in_place) continue;
      ForEachVector(size, [=](int k, auto... n) { Store(target + k, Load(source + k, n...)); });
      for (int k = RoundUp(size, kLanes); k % kPartialSums != 0; k += kLanes) {
        Store(target + k, Vec{});
      }
    }
  });
  return strip;
}

// `totals` is [column][row].
void WritePanel(const LinearParams& p, const Columns& columns, int first_row, const float* totals) {
  const int width = PanelWidth(p, first_row);
  alignas(64) float sums[kLanes][Columns::kMostSums];
  for (int lane = 0; lane < width; lane += kLanes) {
    const int rows = Min(kLanes, p.num_rows - first_row - lane);
    for (int i = 0; i < rows; ++i) columns.Prefetch(first_row + lane + i);
    for (int column = 0; column < columns.count + kLanes - 1; column += kLanes) {
      Vec square[kLanes];
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Load(totals + (column + i) * width + lane);
      Transpose(square);
      ROPEWALK_UNROLL
      for (int i = 0; i < kLanes; ++i) Store(sums[i] + column, square[i]);
    }
    for (int i = 0; i < rows; ++i) columns.Write(first_row + lane + i, sums[i]);
  }
}

}  // namespace

void PackRows(const LinearParams& p, int first_row, int first_feature, int end_feature, float* x) {
  for (int row = first_row; row < Min(first_row + kPackedGroup, p.num_rows); row += kLanes) {
    WithType(p.dtype, [&]<class T>(T) { PackVector<T>(p, row, first_feature, end_feature, x); });
  }
}

void MultiplyManyRows(const LinearParams& p, const ProductBlock& block) {
  const Columns columns(p, block);
  const Chunks chunks(p.in_features);
  const int panels = CeilDiv(block.num_rows, kPanelRows), bytes = ByteSize(p.weight_dtype);
  const int panel_size = (columns.count + 2 * kMaxLanes) * kPanelRows;
  float* copy = Scratch(Use::kTiles, kStrip * kMaxChunk + panels * panel_size);
  float* totals = copy + kStrip * kMaxChunk;
  std::memset(totals, 0, panels * panel_size * sizeof(float));

  for (int feature = 0; feature < p.in_features; feature += chunks.length) {
    const int size = Min(chunks.length, p.in_features - feature);
    const int steps = CeilDiv(size, kPartialSums);
    for (int column = 0; column < columns.count; column += kStrip) {
      const Strip strip = LoadStrip(p.weight_dtype, columns.weights + column, feature, size, copy);
      // After the last strip comes the first one's next chunk, or else the next block.
      const bool turns = column + kStrip >= columns.count;
      const int next_feature = !turns                           ? feature
                               : feature + size < p.in_features ? feature + size
                                                                : 0;
      const int next_column = turns && next_feature > 0 ? 0 : column + kStrip;
      Prefetcher prefetcher(columns.weights + next_column, int64_t{next_feature} * bytes,
                            size * bytes, panels * kPartialSums);
      for (int panel = 0; panel < panels; ++panel) {
        const int row = block.first_row + panel * kPanelRows, width = PanelWidth(p, row);
        const float* x = block.x + int64_t{row} * chunks.padded + int64_t{feature} * width;
        WithConstant<kPanelVectors>(width / kLanes, [&](auto vectors) {
          Multiply<vectors.kValue>(strip, x, steps, totals + panel * panel_size + column * width,
                                   prefetcher);
        });
      }
    }
  }
  for (int panel = 0; panel < panels; ++panel) {
    WritePanel(p, columns, block.first_row + panel * kPanelRows, totals + panel * panel_size);
  }
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
