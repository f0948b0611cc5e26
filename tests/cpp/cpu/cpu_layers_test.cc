// The layers on each instruction set and thread count. Python's tests cover the fusions' values.
#include "cpu/fixtures.h"
#include "harness.h"

using namespace ropewalk;
using namespace ropewalk::cpu;
using namespace ropewalk::cpu::testing;

namespace {

// silu(gate) * up of a layer norm, plus a residual.
struct Layer {
  Layer(DType dtype, int rows, int features, int width)
      : x(Array::Normal(dtype, rows * features, random)),
        gate(Array::Normal(dtype, width * features, random)),
        up(Array::Normal(dtype, width * features, random)),
        residual(Array::Normal(dtype, rows * width, random)),
        p{.dtype = dtype,
          .weight_dtype = dtype,
          .num_rows = rows,
          .in_features = features,
          .x = {x.data(), features},
          .norm = {NormKind::kLayer, 1e-5f},
          .num_projections = 2,
          .projections = {{width, {gate.data(), features}}, {width, {up.data(), features}}},
          .activation = Activation::kSilu,
          .gated = true,
          .residual = {residual.data(), width}} {}

  Array Run(const Executor& executor, int rows) const {
    Array out(DType::kFloat32, rows * p.OutFeatures());
    LinearParams some = p;
    some.num_rows = rows;
    some.out = {out.data(), p.OutFeatures()};
    executor.Run(some);
    return out;
  }

  std::mt19937 random;
  Array x, gate, up, residual;
  LinearParams p;
};

}  // namespace

TEST(AFusedLayerMatchesFloat64) {
  constexpr int kRows = 19, kFeatures = 805, kWidth = 29;
  ThreadPool pool(3);
  for (DType dtype : kRealTypes) {
    Layer layer(dtype, kRows, kFeatures, kWidth);
    Array normed(dtype, layer.x.size());
    OnThreads(pool).Run(
        NormParams{dtype, kRows, kFeatures, layer.p.x, layer.p.norm, {normed.data(), kFeatures}});
    const Array out = layer.Run(OnThreads(pool), kRows);
    for (int row = 0; row < kRows; ++row) {
      const std::vector<double> x = RowOf(layer.x, row * kFeatures, kFeatures);
      const std::vector<double> y = RowOf(normed, row * kFeatures, kFeatures);
      double mean = 0, variance = 0;
      for (double value : x) mean += value / kFeatures;
      for (double value : x) variance += (value - mean) * (value - mean) / kFeatures;
      for (int k = 0; k < kFeatures; ++k) {
        const double expected = (x[k] - mean) / std::sqrt(variance + 1e-5);
        CHECK_NEAR(y[k], expected, 2e-6 + Epsilon(dtype) * std::abs(expected));
      }
      for (int column = 0; column < kWidth; ++column) {
        double gate = 0, up = 0;
        for (int k = 0; k < kFeatures; ++k) {
          gate += y[k] * layer.gate[column * kFeatures + k];
          up += y[k] * layer.up[column * kFeatures + k];
        }
        const int i = row * kWidth + column;
        CHECK_NEAR(out[i], gate / (1 + std::exp(-gate)) * up + layer.residual[i],
                   1e-4 * (1 + std::abs(gate) + std::abs(up)));
      }
    }
  }
}

TEST(BitsDependOnNeitherRowsNorThreadsNorVectorWidth) {
  constexpr int kRows = 210, kWidth = 203;
  ThreadPool one(1), many(7);
  // All but the baseline fuse multiply and add, and so agree.
  const std::string_view name = ActiveIsa().name;
  const Executor narrow{*ChooseIsa(name == "avx512" ? "avx2" : name).kernels, one};
  for (DType dtype : kRealTypes) {
    for (int features : {5, 64, 811, 1600}) {
      const Layer layer(dtype, kRows, features, kWidth);
      const Array all = layer.Run(narrow, kRows);
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 12, 13, 33, 50, kRows}) {
        const Array some = layer.Run(OnThreads(many), rows);
        for (int i = 0; i < some.size(); ++i) CHECK_EQ(some.Bits(i), all.Bits(i));
      }
    }
  }
}

TEST(ArgmaxFindsTheFirstLargestInEveryLane) {
  constexpr int kSize = 53;
  ThreadPool pool(1);
  for (DType dtype : kRealTypes) {
    for (const double largest : {-1.0, kInf, kNaN}) {
      for (int first = 0; first < kSize; ++first) {
        Array logits(dtype, kSize, -2);
        for (int i = first; i < kSize; i += 7) logits.Set(i, largest);
        int32_t token = -1;
        OnThreads(pool).Run(SampleParams{.dtype = dtype,
                                         .num_rows = 1,
                                         .vocab_size = kSize,
                                         .logits = {logits.data(), kSize},
                                         .out = &token});
        CHECK_EQ(token, first);
      }
    }
  }
}
