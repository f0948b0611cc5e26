// Merging two attention results against float64.
#include "cpu/fixtures.h"
#include "harness.h"
#include "ropewalk/cpu/backend.h"

using namespace ropewalk;
using namespace ropewalk::cpu::testing;

namespace {

constexpr int kTokens = 77, kHeads = 3, kRows = kTokens * kHeads, kDim = 72;

struct Sides {
  explicit Sides(DType dtype)
      : a(Array::Normal(dtype, kRows * kDim, random)),
        b(Array::Normal(dtype, kRows * kDim, random)),
        a_lse(Array::Normal(DType::kFloat32, kRows, random)),
        b_lse(Array::Normal(DType::kFloat32, kRows, random)),
        out(dtype, a.size()),
        lse(DType::kFloat32, kRows),
        p{dtype,
          kTokens,
          kHeads,
          kDim,
          {a.data(), kHeads * kDim, kDim},
          {b.data(), kHeads * kDim, kDim},
          {a_lse.floats(), kHeads, 1},
          {b_lse.floats(), kHeads, 1},
          {out.data(), kHeads * kDim, kDim},
          {lse.floats(), kHeads, 1}} {}

  std::mt19937 random;
  Array a, b, a_lse, b_lse, out, lse;
  MergeParams p;
};

}  // namespace

TEST(WeighsByBase2Lse) {
  for (DType dtype : kRealTypes) {
    Sides s(dtype);
    for (int row = 0; row < kRows; ++row) s.a_lse.Set(row, s.a_lse[row] * row);
    s.a_lse.Set(0, -8e4), s.b_lse.Set(0, -8e4 + 1);
    cpu::Run(s.p);
    for (int row = 0; row < kRows; ++row) {
      const double max = std::max(s.a_lse[row], s.b_lse[row]);
      const double a = std::exp2(s.a_lse[row] - max), b = std::exp2(s.b_lse[row] - max);
      CHECK_NEAR(s.lse[row], max + std::log2(a + b), 1e-6 + 1e-7 * std::abs(max));
      for (int i = row * kDim; i < (row + 1) * kDim; ++i) {
        const double expected = (a * s.a[i] + b * s.b[i]) / (a + b);
        CHECK_NEAR(s.out[i], expected, 2e-6 + Epsilon(dtype) * std::abs(expected));
      }
    }
    s.p.out.data = s.b.data();
    s.p.out_lse.data = s.a_lse.floats();
    cpu::Run(s.p);
    CHECK(s.b == s.out && s.a_lse == s.lse);
  }
}

TEST(AnEmptySideAddsNothingWhateverItHolds) {
  for (DType dtype : kRealTypes) {
    Sides s(dtype);
    for (int row : {0, 2}) s.a_lse.Set(row, -kInf), s.a.Set(row * kDim, kNaN);
    for (int row : {1, 2}) s.b_lse.Set(row, -kInf), s.b.Set(row * kDim, kNaN);
    cpu::Run(s.p);
    CHECK(s.lse[0] == s.b_lse[0] && s.lse[1] == s.a_lse[1] && s.lse[2] == -kInf);
    CHECK(RowOf(s.out, 0, kDim) == RowOf(s.b, 0, kDim));
    CHECK(RowOf(s.out, kDim, kDim) == RowOf(s.a, kDim, kDim));
    CHECK(RowOf(s.out, 2 * kDim, kDim) == std::vector<double>(kDim));
  }
}
