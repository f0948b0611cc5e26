// A linear layer on a few rows, as in decoding. Memory sets the pace, so the weights are read where
// they lie and once for all rows, as a few long streams that the hardware can prefetch. Each lane
// is one of the 16 partial sums.
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/product_columns.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

static_assert(kPartialSums == kMaxLanes);
constexpr int kStrip = 4;                        // weight rows, one from each stream
constexpr int kRowGroup = kLanes == 16 ? 6 : 3;  // rows that share each load of them
constexpr int kPrefetchBytes = 512;

// One chunk of a strip of weights, against a group of rows.
template <class T>
struct Tile {
  const float* x;
  int64_t x_stride;
  const T* weights[kStrip];
  int size;
  float* totals;  // [rows][Columns::kMostSums]
  int spacing;    // the columns from one stream to the next
};

template <class T, int kRows, class... Count>
ROPEWALK_INLINE void AddProducts(Vec (&sums)[kRows][kStrip], const Tile<T>& tile, int feature,
                                 Count... count) {
  Vec x[kRows];
  ROPEWALK_UNROLL
  for (int r = 0; r < kRows; ++r) x[r] = Load(tile.x + r * tile.x_stride + feature);
  ROPEWALK_UNROLL
  for (int c = 0; c < kStrip; ++c) {
    const Vec weight = InRegister(Load(tile.weights[c] + feature, count...));
    ROPEWALK_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][c] = Fma(x[r], weight, sums[r][c]);
  }
}

template <class T, int kRows>
void Multiply(const Tile<T>& tile) {
  // Narrow vectors take the 16 lanes in several passes, unless the registers hold more.
  constexpr int kTogether = Min(kRows == 1 ? 2 : 1, kParts);
  constexpr int kSums = kRows * kStrip;
  Vec parts[kSums][kParts];
  for (int part = 0; part < kParts; part += kTogether) {
    Vec sums[kTogether][kRows][kStrip] = {};
    int feature = 0;
    for (; feature + kMaxLanes <= tile.size; feature += kMaxLanes) {
      ROPEWALK_UNROLL
      for (int c = 0; c < kStrip; ++c) {
        __builtin_prefetch(tile.weights[c] + feature + kPrefetchBytes / sizeof(T), 0, 2);
      }
      ROPEWALK_UNROLL
      for (int t = 0; t < kTogether; ++t) AddProducts(sums[t], tile, feature + (part + t) * kLanes);
    }
    ROPEWALK_UNROLL
    for (int t = 0; t < kTogether; ++t) {
      ROPEWALK_UNROLL
      for (int i = 0; i < kSums; ++i) parts[i][part + t] = sums[t][i / kStrip][i % kStrip];
    }
  }
  for (int first = tile.size / kMaxLanes * kMaxLanes; first < tile.size; first += kLanes) {
    for (int i = 0; i < kSums; ++i) {
      Vec& sum = parts[i][first / kLanes % kParts];
      sum = Fma(Load(tile.x + i / kStrip * tile.x_stride + first),
                Load(tile.weights[i % kStrip] + first, Min(kLanes, tile.size - first)), sum);
    }
  }

  float results[RoundUp(kSums, kLanes)];
  ROPEWALK_UNROLL
  for (int first = 0; first < kSums; first += kLanes) {
    Vec unsummed[kLanes];
    ROPEWALK_UNROLL
    for (int i = 0; i < kLanes; ++i) unsummed[i] = SumOfParts(parts[Min(first + i, kSums - 1)]);
    Store(results + first, SumOfEach(unsummed));
  }
  ROPEWALK_UNROLL
  for (int i = 0; i < kSums; ++i) {
    tile.totals[i / kStrip * Columns::kMostSums + i % kStrip * tile.spacing] += results[i];
  }
}

template <class T>
void MultiplyBlock(const LinearParams& p, const ProductBlock& block, const Columns& columns,
                   float* totals) {
  const Chunks chunks(p.in_features);
  const int groups = CeilDiv(block.num_rows, kRowGroup),
            group_rows = CeilDiv(block.num_rows, groups);
  const int spacing = CeilDiv(columns.count, kStrip);
  for (int column = 0; column < spacing; ++column) {
    for (int feature = 0; feature < p.in_features; feature += chunks.length) {
      for (int row = 0; row < block.num_rows; row += group_rows) {
        Tile<T> tile{.x = block.x + row * chunks.RowStride() + feature,
                     .x_stride = chunks.RowStride(),
                     .size = Min(chunks.length, p.in_features - feature),
                     .totals = totals + row * Columns::kMostSums + column,
                     .spacing = spacing};
        for (int c = 0; c < kStrip; ++c) {
          tile.weights[c] = static_cast<const T*>(columns.weights[column + c * spacing]) + feature;
        }
        WithConstant<kRowGroup>(Min(group_rows, block.num_rows - row),
                                [&](auto rows) { Multiply<T, rows.kValue>(tile); });
      }
    }
  }
}

}  // namespace

void LoadRow(const LinearParams& p, int row, float* target) {
  const Norm norm = p.norm;
  const int size = p.in_features, padded = Chunks(size).padded;
  WithType(p.dtype, [&]<class T>(T) {
    const NormedRow<T> x(norm, RowOf<T>(p.x, row), size);
    for (int i = 0; i < padded; i += kLanes) Store(target + i, x.Input(norm, i, size));
  });
}

void MultiplyFewRows(const LinearParams& p, const ProductBlock& block) {
  const Columns columns(p, block);
  alignas(64) float totals[kFewProductRows][Columns::kMostSums];
  for (int row = 0; row < block.num_rows; ++row) {
    std::memset(totals[row], 0, (columns.count + kLanes) * sizeof(float));
  }
  WithType(p.weight_dtype, [&]<class T>(T) { MultiplyBlock<T>(p, block, columns, &totals[0][0]); });
  for (int row = 0; row < block.num_rows; ++row) columns.Write(row, totals[row]);
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
