// The RoPE kernel and its cache write against float64.
#include "cpu/fixtures.h"
#include "harness.h"
#include "ropewalk/core/check_indices.h"
#include "ropewalk/cpu/backend.h"

using namespace ropewalk;
using namespace ropewalk::cpu;
using namespace ropewalk::cpu::testing;

namespace {

constexpr int kQoHeads = 3, kKvHeads = 2, kHeads = kQoHeads + 2 * kKvHeads;
constexpr int kPages = 4, kPageSize = 3;
constexpr double kMarker = 7;

// q, k and v are cut from one fused buffer, and so are the outputs.
struct Tokens {
  Tokens(DType dtype, int head_dim, int rotary_dim, std::vector<int64_t> token_positions)
      : positions(std::move(token_positions)), turns(Turns(rotary_dim)) {
    std::mt19937 random(head_dim);
    p.dtype = dtype;
    p.num_tokens = positions.size();
    p.num_qo_heads = kQoHeads;
    p.num_kv_heads = kKvHeads;
    p.head_dim = head_dim;
    p.positions = View(positions);
    p.rotation = {rotary_dim, false, 1.0f, turns.data()};
    in = Array::Normal(dtype, Offset(p.num_tokens, 0), random);
    out = Array(dtype, in.size());
    Cut(in, p.q, p.k, p.v);
    Cut(out, p.q_out, p.k_out, p.v_out);
  }

  int64_t Offset(int token, int head) const { return (token * kHeads + head) * p.head_dim; }

  template <class T>
  void Cut(Array& array, Rows<T>& q, Rows<T>& k, Rows<T>& v) const {
    q = {array.data(), Offset(1, 0), p.head_dim};
    k = {array.data(Offset(0, kQoHeads)), Offset(1, 0), p.head_dim};
    v = {array.data(Offset(0, kQoHeads + kKvHeads)), Offset(1, 0), p.head_dim};
  }

  void AddCache(DType dtype, int pages = kPages) {
    const int64_t head = kPageSize * p.head_dim;
    cache = Array(dtype, pages * 2 * kKvHeads * head, kMarker);
    p.cache.dtype = dtype;
    p.cache.k = {cache.data(), 2 * kKvHeads * head, head, p.head_dim};
    p.cache.v = {cache.data(kKvHeads * head), 2 * kKvHeads * head, head, p.head_dim};
    p.cache.table = {true, pages, kPageSize};
  }

  void Run() {
    CheckIndices(p);
    cpu::Run(p);
  }

  void CheckOutputs(const Rotation& rotation) const {
    for (int token = 0; token < p.num_tokens; ++token) {
      for (int head = 0; head < kHeads; ++head) {
        const int64_t row = Offset(token, head);
        const int turned = head < kQoHeads + kKvHeads ? rotation.dim : 0;
        std::vector<double> expected = RowOf(in, row, p.head_dim);
        Rotate(rotation, positions[token], expected);
        for (int d = 0; d < turned; ++d) {
          CHECK_NEAR(out[row + d], expected[d], 1e-5 + Epsilon(p.dtype) * std::abs(expected[d]));
        }
        for (int d = turned; d < p.head_dim; ++d) CHECK_EQ(out.Bits(row + d), in.Bits(row + d));
      }
    }
  }

  // What the cache should hold once `out` has gone to `slots`.
  Array ExpectedCache(const std::vector<int32_t>& slots) const {
    Array expected(p.cache.dtype, cache.size(), kMarker);
    for (int token = 0; token < p.num_tokens; ++token) {
      for (int head = 0; head < 2 * kKvHeads && slots[token] >= 0; ++head) {
        const float scale = head < kKvHeads ? p.cache.k_scale : p.cache.v_scale;
        const int64_t row =
            p.cache.k.Offset(slots[token] / kPageSize, head, slots[token] % kPageSize);
        for (int d = 0; d < p.head_dim; ++d) {
          expected.Set(row + d,
                       static_cast<float>(out[Offset(token, kQoHeads + head) + d]) / scale);
        }
      }
    }
    return expected;
  }

  RopeParams p;
  std::vector<int64_t> positions;
  std::vector<double> turns;
  Array in, out, cache;
};

const std::vector<int64_t> kPositions = {0, 1, 131'071, 1'000'000, 5, 5, -3, 4'000'000'000};

}  // namespace

TEST(EveryWidthInPlaceAndOutOfPlace) {
  for (DType dtype : kRealTypes) {
    for (int dim : {0, 2, 6, 16, 18, 30, 32, 34, 64, 100, 1022, 1024}) {
      for (bool interleaved : {false, true}) {
        Tokens t(dtype, dim + 11 * interleaved + (dim == 0), dim, kPositions);
        t.p.rotation.interleaved = interleaved;
        t.p.rotation.magnitude = 1.25f;
        t.Run();
        t.CheckOutputs(t.p.rotation);
        t.Cut(t.in, t.p.q_out, t.p.k_out, t.p.v_out);
        t.p.in_place = true;
        t.Run();
        CHECK(t.in == t.out);
      }
    }
  }
}

TEST(OtherColumnsKeepEvenSignallingNaNs) {
  for (DType dtype : kRealTypes) {
    Tokens t(dtype, 24, 10, {3});
    for (int head = 0; head < kHeads; ++head) {
      t.in.SetBits(t.Offset(0, head) + 10, LayoutOf(dtype).largest + 2);
    }
    t.Run();
    t.CheckOutputs(t.p.rotation);
  }
}

TEST(AnglesAreBoundedAtAnyPosition) {
  Tokens t(DType::kFloat32, 64, 64, {INT64_MAX, INT64_MIN, (int64_t{1} << 55) + 12345});
  t.Run();
  for (int token = 0; token < 3; ++token) {
    for (int64_t i = t.Offset(token, 0); i < t.Offset(token, 0) + 32; ++i) {
      CHECK_NEAR(std::hypot(t.out[i], t.out[i + 32]), std::hypot(t.in[i], t.in[i + 32]), 1e-5);
    }
  }
}

TEST(RequestsCountOnFromTheirOffsets) {
  Tokens t(DType::kFloat32, 32, 32, {0, 10, 11, 12, 99, 0});
  const std::vector<int32_t> indptr = {1, 4, 4, 5}, offsets = {10, 1234, 99};
  t.p.request_indptr = View(indptr);
  t.p.positions = View(offsets);
  t.Run();
  t.CheckOutputs(t.p.rotation);
}

TEST(AngleTables) {
  for (DType dtype : kRealTypes) {
    for (DType table_type : {DType::kFloat32, dtype}) {
      for (bool interleaved : {false, true}) {
        // Quarter turns have cosines and sines that every type holds exactly.
        Tokens t(dtype, 48, 44, {3, 0, 1, 4, 2});
        Array table(table_type, 5 * 50);
        for (int pair = 0; pair < 22; ++pair) {
          t.turns[pair] = pair * 0.25;
          for (int row = 0; row < 5; ++row) {
            table.Set(row * 50 + pair, std::round(std::cos(row * pair * M_PI_2)));
            table.Set(row * 50 + 22 + pair, std::round(std::sin(row * pair * M_PI_2)));
          }
        }
        t.p.rotation = {44, interleaved};
        t.p.angles = {table.data(), table_type, 5, 50};
        t.Run();
        t.CheckOutputs({44, interleaved, 1.0f, t.turns.data()});
      }
    }
  }
}

TEST(LengthRulesFollowTheHighestPosition) {
  const std::vector<double> long_turns = Turns(32, 5e5);
  for (int64_t highest : {99, 100}) {
    Tokens t(DType::kFloat32, 32, 32, {7, highest, 50});
    t.p.length_rule = {LengthRule::Kind::kSwitch, 100, 1, long_turns.data()};
    t.Run();
    t.CheckOutputs({32, false, 1.0f, highest < 100 ? t.turns.data() : long_turns.data()});
  }
  Tokens t(DType::kFloat32, 32, 32, {7, 299, 50});
  t.p.length_rule = {LengthRule::Kind::kStretch, 100, 2};
  t.Run();
  t.CheckOutputs({32, false, 1.0f, Turns(32, 1e4 * std::pow(5, 32.0 / 30)).data()});
}

TEST(CacheWritesWithAndWithoutOutputs) {
  const std::vector<int32_t> slots = {11, 0, -1, 4, 5, 7, -1, 2};
  for (DType dtype : kRealTypes) {
    for (bool fp8 : {false, true}) {
      Tokens t(dtype, 40, 24, kPositions);
      for (bool outputs : {true, false}) {
        t.AddCache(fp8 ? DType::kFloat8E4M3 : dtype);
        t.p.cache.slots = View(slots);
        if (fp8) t.p.cache.k_scale = 0.003f, t.p.cache.v_scale = 1.7f;
        if (!outputs) t.p.q_out = t.p.k_out = t.p.v_out = {};
        t.Run();
        t.CheckOutputs(t.p.rotation);
        CHECK(t.cache == t.ExpectedCache(slots));
      }
    }
  }
}

TEST(AppendsThroughAPageTable) {
  Tokens t(DType::kFloat16, 16, 0, {0, 0, 0, 0});
  const std::vector<int32_t> indptr = {0, 3, 4}, page_indptr = {0, 2, 3}, ids = {3, 1, 0};
  const std::vector<int64_t> last = {2, 1};
  t.AddCache(DType::kFloat16);
  t.p.request_indptr = View(indptr);
  t.p.cache.table = {true, kPages, kPageSize, View(page_indptr), View(ids), View(last)};
  t.Run();
  CHECK(t.cache == t.ExpectedCache({11, 3, 4, 0}));
}

TEST(EveryHalfBecomesTheNearestFp8) {
  for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Tokens t(dtype, 1 << 16, 0, {0});
    for (int bits = 0; bits < 1 << 16; ++bits) t.in.SetBits(t.Offset(0, kQoHeads) + bits, bits);
    const std::vector<int32_t> slots = {0};
    t.AddCache(DType::kFloat8E4M3, 1);
    t.p.cache.slots = View(slots);
    t.Run();
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const double value = Decode(dtype, bits);
      CHECK(std::isnan(value) ? std::isnan(t.cache[bits])
                              : t.cache.Bits(bits) == Encode(DType::kFloat8E4M3, value),
            value, " became ", t.cache[bits]);
    }
  }
}

// At position 0 the magnitude is a plain factor, so this covers ties, subnormals and overflow.
TEST(EveryHalfIsReadAndRoundedExactly) {
  for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (float factor : {1.0f, 1.5f, 0.3f}) {
      Tokens t(dtype, 1024, 1024, std::vector<int64_t>(128));
      t.p.rotation.magnitude = factor;
      const auto index = [&](int bits) { return t.Offset(bits / 512, 0) + bits % 512; };
      for (int bits = 0; bits < 1 << 16; ++bits) t.in.SetBits(index(bits), bits);
      t.Run();
      for (int bits = 0; bits < 1 << 16; ++bits) {
        const float product = static_cast<float>(Decode(dtype, bits)) * factor;
        const double got = t.out[index(bits)];
        CHECK(std::isnan(product) ? std::isnan(got) : got == Decode(dtype, Encode(dtype, product)),
              product, " became ", got);
      }
    }
  }
}

TEST(SameBitsWithAnyThreadsAndOnAvx2AndAvx512) {
  std::vector<int64_t> positions;
  for (int i = 0; i < 300; ++i) positions.push_back(i * 7919);
  Tokens t(DType::kFloat32, 128, 100, positions);
  ThreadPool one(1), many(7);
  OnThreads(one).Run(t.p);
  const Array serial = t.out;
  OnThreads(many).Run(t.p);
  CHECK(t.out == serial);
  if (std::string_view(ActiveIsa().name) != "avx512") return;
  Executor{*ChooseIsa("avx2").kernels, many}.Run(t.p);
  CHECK(t.out == serial);
}
