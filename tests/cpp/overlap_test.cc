#include "ropewalk/core/overlap.h"

#include <random>
#include <set>
#include <vector>

#include "harness.h"

namespace ropewalk {
namespace {

struct View {
  int64_t address;
  int element_bytes;
  std::vector<int64_t> sizes, strides;

  operator Footprint() const {
    return {reinterpret_cast<const void*>(address), element_bytes, static_cast<int>(sizes.size()),
            sizes.data(), strides.data()};
  }

  std::vector<int64_t> Bytes() const {
    std::vector<int64_t> bytes;
    for (int byte = 0; byte < element_bytes; ++byte) bytes.push_back(address + byte);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      std::vector<int64_t> more;
      for (int64_t i = 0; i < sizes[axis]; ++i) {
        for (const int64_t byte : bytes) more.push_back(byte + i * strides[axis] * element_bytes);
      }
      bytes = more;
    }
    return bytes;
  }
};

View RandomView(std::mt19937& random) {
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<int>(low, high)(random);
  };
  View view{4096 + between(0, 60), 1 << between(0, 2)};
  for (int axis = between(1, 4); axis > 0; --axis) {
    view.sizes.push_back(between(0, 30) == 0 ? 0 : between(1, 4));
    view.strides.push_back(between(0, 3) == 0 ? 1 : between(-20, 40));
  }
  return view;
}

TEST(AgreesWithListingEveryByte) {
  std::mt19937 random(1);
  int disjoint = 0;
  constexpr int kRounds = 20000;
  for (int round = 0; round < kRounds; ++round) {
    const View a = RandomView(random);
    const View b = RandomView(random);
    const std::vector<int64_t> listed = a.Bytes();
    const std::set<int64_t> bytes(listed.begin(), listed.end());
    bool shared = false;
    for (const int64_t byte : b.Bytes()) shared |= bytes.contains(byte);
    disjoint += !shared;
    CHECK(Compare(a, b) != Overlap::kUnknown, round);
    CHECK((Compare(a, b) != Overlap::kDisjoint) == shared, round);
    CHECK(Compare(a, b) == Compare(b, a), round);
    CHECK((CompareWithItself(a) == Overlap::kDisjoint) == (bytes.size() == listed.size()), round);
  }
  CHECK(disjoint > kRounds / 5 && disjoint < kRounds * 4 / 5, disjoint);
}

TEST(SlicesOfAFusedBufferAreDisjointAtAnySize) {
  constexpr int64_t kTokens = 1 << 24, kRow = 48 * 128, kBase = 1 << 20;
  const View q{kBase, 2, {kTokens, 32, 128}, {kRow, 128, 1}};
  const View k{kBase + 32 * 128 * 2, 2, {kTokens, 8, 128}, {kRow, 128, 1}};
  const View flat_v{kBase + 40 * 128 * 2, 2, {kTokens, 8 * 128}, {kRow, 1}};
  CHECK(Compare(q, k) == Overlap::kDisjoint);
  CHECK(Compare(q, flat_v) == Overlap::kDisjoint);
  CHECK(Compare(k, flat_v) == Overlap::kDisjoint);

  View early_k = k;
  early_k.address -= 2;
  CHECK(Compare(q, early_k) == Overlap::kPartial);
}

TEST(SlicesWithDifferentStepsAreDisjointAtAnySize) {
  constexpr int64_t kTokens = 1 << 24, kRow = 256, kBase = 1 << 20;
  const View every_second{kBase, 2, {kTokens, 128}, {2 * kRow, 1}};
  const View every_third{kBase + 256, 2, {kTokens, 128}, {3 * kRow, 1}};
  CHECK(Compare(every_second, every_third) == Overlap::kDisjoint);
}

TEST(HalvesOfAPagePoolAreDisjoint) {
  constexpr int64_t kHalf = 8 * 16 * 128;
  const View k{4096, 2, {1 << 20, 8, 16, 128}, {2 * kHalf, 16 * 128, 128, 1}};
  View v = k;
  v.address += kHalf * 2;
  CHECK(Compare(k, v) == Overlap::kDisjoint);
}

TEST(IdenticalMeansTheSameIndexing) {
  const View view{4096, 4, {4, 1, 4}, {4, 4, 1}};
  CHECK(Compare(view, View{4096, 4, {4, 1, 4}, {4, 999, 1}}) == Overlap::kIdentical);
  CHECK(Compare(view, View{4096, 4, {4, 1, 4}, {1, 4, 4}}) == Overlap::kPartial);
  CHECK(Compare(view, View{4096, 2, {4, 1, 4}, {4, 4, 1}}) == Overlap::kPartial);
}

TEST(BroadcastOverlapsItselfAndATransposeDoesNot) {
  CHECK(CompareWithItself(View{4096, 4, {2, 8}, {0, 1}}) == Overlap::kPartial);
  CHECK(CompareWithItself(View{4096, 4, {1 << 20, 32, 128}, {128, 128 << 20, 1}}) ==
        Overlap::kDisjoint);
}

}  // namespace
}  // namespace ropewalk
