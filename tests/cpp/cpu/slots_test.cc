// Copies of cache slots on the CPU.
#include "cpu/fixtures.h"
#include "harness.h"
#include "ropewalk/cpu/backend.h"

using namespace ropewalk;
using namespace ropewalk::cpu::testing;

namespace {

constexpr int kPages = 3, kHeads = 2, kPageSize = 4, kDim = 8;

// Every feature of a row holds 2 * slot + head at first.
struct Pool {
  explicit Pool(DType dtype) : data(dtype, kPages * kHeads * kPageSize * kDim) {
    pool = {dtype,     kPages, kHeads,
            kPageSize, kDim,   {data.data(), kHeads * kPageSize * kDim, kPageSize * kDim, kDim}};
    for (int row = 0; row < kPages * kPageSize * kHeads; ++row) {
      for (int d = 0; d < kDim; ++d) data.Set(pool.Offset(row / 2, row % 2) + d, row);
    }
  }

  void CheckCameFrom(const std::vector<int>& origins) const {
    for (int row = 0; row < kPages * kPageSize * kHeads; ++row) {
      const std::vector<double> expected(kDim, 2 * origins[row / 2] + row % 2);
      CHECK(RowOf(data, pool.Offset(row / 2, row % 2), kDim) == expected, "slot ", row / 2);
    }
  }

  Array data;
  SlotPool pool;
};

}  // namespace

TEST(CopiesTheStartOfAPage) {
  for (DType dtype : kRealTypes) {
    Pool t(dtype);
    cpu::Run(CopyPageParams{t.pool, 2, 0, 3});
    t.CheckCameFrom({8, 9, 10, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  }
}

TEST(MovesSlotsInOrder) {
  Pool t(DType::kFloat16);
  const std::vector<int32_t> indptr = {0, 3, 3, 4}, sources = {2, 5, 6, 11, 0};
  const std::vector<int64_t> targets = {1, 2, 6, 8, 9};
  cpu::Run(MoveSlotsParams{t.pool, View(indptr), View(sources), View(targets)});
  t.CheckCameFrom({0, 2, 5, 3, 4, 5, 6, 7, 11, 9, 10, 11});
}

TEST(GathersSlots) {
  Pool t(DType::kFloat32);
  const std::vector<int32_t> slots = {11, 0, 11};
  Array out(DType::kFloat32, 3 * kHeads * kDim);
  cpu::Run(GatherSlotsParams{t.pool, View(slots), {out.data(), kHeads * kDim, kDim}});
  for (int i = 0; i < out.size(); ++i) CHECK_EQ(out[i], 2 * slots[i / kDim / 2] + i / kDim % 2);
}
