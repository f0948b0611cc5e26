// Attention against float64, and the promise of the same bits.
#include <sys/mman.h>

#include <functional>

#include "cpu/attention_problem.h"

using namespace ropewalk;
using namespace ropewalk::cpu;
using namespace ropewalk::cpu::testing;

namespace {

// Both kernels, several KV splits, several blocks, more queries than keys, and empty sequences.
const std::vector<SequenceSpec> kMixed = {{1, 1},   {1, 37},   {1, 0},    {0, 5},
                                          {3, 70},  {1, 1100}, {7, 1030}, {9, 0},
                                          {30, 11}, {4, 2},    {200, 230}};
const std::vector<SequenceSpec> kSmall = {{1, 37}, {3, 70}, {1, 0}, {29, 75}};

void Check(
    const Shape& shape, const std::vector<SequenceSpec>& batch,
    const std::function<void(Problem&)>& change = [](Problem&) {}) {
  Problem problem(shape, batch);
  change(problem);
  problem.RunAndCheck();
}

void Fill(Array& array, double value) {
  for (int64_t i = 0; i < array.size(); ++i) {
    if (!std::isnan(array[i])) array.Set(i, value);
  }
}

std::vector<int> RandomTree(int nodes) {
  std::mt19937 random(nodes);
  std::vector<int> parents;
  for (int node = 0; node < nodes; ++node)
    parents.push_back(node - 1 - random() % Min(node + 1, 6));
  return parents;
}

}  // namespace

TEST(EveryTypeRaggedAndPaged) {
  for (DType dtype : kRealTypes) {
    for (int page_size : {0, 16}) Check({.dtype = dtype, .page_size = page_size}, kMixed);
  }
  Check({}, kMixed, [](Problem& t) { t.p.mask.causal = false; });
}

TEST(AnyPageSize) {
  for (int size : {1, 3, 64, 100}) Check({.page_size = size}, kSmall);
}

TEST(EveryHeadSize) {
  for (int dim = 8; dim <= 256; dim += 8) {
    Check({.dtype = kRealTypes[dim / 8 % 3], .qk_dim = dim, .v_dim = dim}, kSmall);
  }
  Check({.qk_dim = 192, .v_dim = 128, .page_size = 0}, kSmall);
  Check({.qk_dim = 8, .v_dim = 72}, kSmall);
}

TEST(EveryGroupSize) {
  for (int group : {1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 64}) {
    Check({.qo_heads = 2 * group, .qk_dim = 136, .v_dim = 136}, {{1, 3}, {1, 90}, {7, 40}});
  }
}

TEST(DecodeWithoutQueryIndptr) {
  Check({}, {{1, 5}, {1, 0}, {1, 99}}, [](Problem& t) { t.p.q_indptr = {}; });
}

TEST(LatentAttention) {
  for (int heads : {4, 16, 128}) {
    Check({DType::kBFloat16, false, heads, 1, 576, 512, true}, {{1, 1100}, {2, 20}},
          [](Problem& t) { t.p.sm_scale = 0.02f; });
  }
}

TEST(Fp8WithScales) {
  for (int dim : {64, 72}) {
    Check({.dtype = DType::kFloat16, .fp8 = true, .qk_dim = dim, .v_dim = dim}, kSmall,
          [](Problem& t) { t.p.k_scale = 0.3f, t.p.v_scale = 1.7f; });
  }
}

TEST(Windows) {
  for (int window : {1, 2, 64, 1029}) {
    for (bool causal : {true, false}) {
      Check({.qk_dim = 16, .v_dim = 16}, kMixed,
            [&](Problem& t) { t.p.mask.window = window, t.p.mask.causal = causal; });
    }
  }
}

TEST(SinkTokensBeforeAGap) {
  Check({}, {{1, 50, 0, 4, 9}, {20, 80, 0, 20, 40}, {2, 33, 0, 0, 21}, {1, 7, 0, 7, 3}});
}

TEST(MasksByPosition) {
  std::vector<int64_t> scattered;
  for (int i = 0; i < 60; ++i) scattered.push_back(i * 37 % 170 - 10);
  const std::vector<SequenceSpec> batch = {{.queries = 3, .keys = 90, .positions = {80, 2, -1}},
                                           {.queries = 60, .keys = 140, .positions = scattered}};
  for (int window : {0, 9}) Check({}, batch, [&](Problem& t) { t.p.mask.window = window; });
}

TEST(Trees) {
  const std::vector<SequenceSpec> batch = {{.queries = 3, .keys = 3, .parents = {-1, 0, 0}},
                                           {.queries = 2, .keys = 50, .parents = RandomTree(9)},
                                           {.queries = 5, .keys = 20},
                                           {.queries = 90, .keys = 1200, .parents = RandomTree(90)},
                                           {.queries = 20, .keys = 99, .parents = RandomTree(70)}};
  for (int window : {0, 4}) {
    Check({}, batch, [&](Problem& t) { t.p.mask.window = window, t.p.mask.by_position = window; });
  }
}

TEST(InlineRope) {
  for (DType dtype : kRealTypes) {
    for (int dim : {2, 20, 72}) {
      const std::vector<double> turns = Turns(dim);
      for (bool interleaved : {false, true}) {
        Check({.dtype = dtype, .qk_dim = 72, .v_dim = 72}, kSmall,
              [&](Problem& t) { t.p.rotation = {dim, interleaved, 1.1f, turns.data()}; });
      }
    }
  }
}

TEST(SoftCapsAndSinks) {
  const float sinks[] = {-3, 0.5, 90, -std::numeric_limits<float>::infinity()};
  for (float cap : {0.0f, 0.01f, 2.0f, 50.0f, 1e20f}) {
    Check({}, kSmall, [&](Problem& t) { t.p.soft_cap = cap, t.p.sinks = sinks; });
  }
}

TEST(AnyScale) {
  for (float scale : {0.0f, -0.2f, 1e-5f, 1e-42f}) {
    for (float cap : {0.0f, 3.0f}) {
      Check({}, kSmall, [&](Problem& t) { t.p.sm_scale = scale, t.p.soft_cap = cap; });
    }
  }
}

TEST(HugeScoresThatDifferByLittle) {
  for (float scale : {1.0f, -0.7f, 1e20f}) {
    Check({.dtype = DType::kFloat16, .qk_dim = 128}, kSmall, [&](Problem& t) {
      Fill(t.q, 64);
      Fill(t.k, -64);
      for (int64_t i = 0; i < t.k.size(); i += 3 * 128) t.k.Set(i, -64 + 1.0 / 32);
      t.p.sm_scale = scale;
    });
  }
}

TEST(DotProductsBeyondFloat32WithScoresWithin) {
  Check({.dtype = DType::kBFloat16}, kSmall, [](Problem& t) {
    Fill(t.q, 0x1p64);
    Fill(t.k, 0x1p64);
    t.p.sm_scale = 0x1p-20f;
  });
}

TEST(HiddenKeysAndValuesMayHoldAnything) {
  for (double poison : {kNaN, kInf}) {
    for (int size : {8, 100}) {
      Problem clean({}, {{size, size}}), dirty({}, {{size, size}});
      dirty.v.Set(dirty.Offset(dirty.p.v, 0, 0, size - 2), poison);
      dirty.k.Set(dirty.Offset(dirty.p.k, 0, 1, size - 2), poison);
      for (Problem* t : {&clean, &dirty}) t->Run(OnThreads(ThreadPool::Shared()));
      const int64_t first_seeing = dirty.p.out.Offset(size - 2, 0);
      for (int64_t i = 0; i < first_seeing; ++i) CHECK_EQ(dirty.out.Bits(i), clean.out.Bits(i));
      CHECK(!std::isfinite(dirty.out[first_seeing]));
    }
  }
}

TEST(RowsOutsideEveryEntryStay) {
  Problem t({}, {{2, 9}, {20, 30}, {3, 4}});
  t.q_indptr[0] = 1;
  t.p.num_sequences = 2;
  t.Run(OnThreads(ThreadPool::Shared()));
  for (int token = 0; token < t.p.num_tokens; ++token) {
    CHECK_EQ(std::isnan(t.out[t.p.out.Offset(token, 3)]), token == 0 || token >= 22);
  }
}

TEST(PagesBeyond32BitOffsets) {
  Problem t({.dtype = DType::kFloat16}, {{1, 16}, {16, 16}});
  t.RunAndCheck();
  const Array expected = t.out;
  constexpr int64_t kStride = int64_t{1} << 32;
  const int64_t page_bytes = 2 * t.p.k.page_stride, bytes = 2 * kStride + 2 * page_bytes;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED);
  char* pool = static_cast<char*>(memory);
  for (int page : {0, 1}) {
    std::memcpy(pool + 2 * kStride * page, t.k.data(page * page_bytes / 2), page_bytes);
    std::memcpy(pool + 2 * kStride * page + page_bytes, t.v.data(page * page_bytes / 2),
                page_bytes);
  }
  t.p.k.data = pool;
  t.p.v.data = pool + page_bytes;
  t.p.k.page_stride = t.p.v.page_stride = kStride;
  Fill(t.out, 0);
  t.Run(OnThreads(ThreadPool::Shared()));
  munmap(memory, bytes);
  CHECK(t.out == expected);
}

TEST(SameBitsInAnyBatchOnAnyPagesWithAnyThreads) {
  const std::vector<SequenceSpec> batch = {{1, 5000}, {1, 90}, {40, 2100}, {2, 1500}, {450, 500}};
  ThreadPool one(1), three(3), many(24);
  for (int window : {0, 130}) {
    Problem together({}, batch);
    together.p.mask.window = window;
    together.Run(OnThreads(one));
    for (int sequence = 0; sequence < std::ssize(batch); ++sequence) {
      for (auto [pool, page_size] : {std::pair{&three, 0}, {&many, 5}}) {
        Problem alone({.page_size = page_size, .placement = 1}, {batch[sequence]});
        alone.p.mask.window = window;
        alone.Run(OnThreads(*pool));
        CHECK(alone.Bits(0) == together.Bits(sequence), "sequence ", sequence, ", threads ",
              pool->size());
      }
    }
    const Array serial = together.out;
    together.Run(OnThreads(many));
    CHECK(together.out == serial);
  }
}

TEST(SameBitsOnAvx2AndAvx512) {
  if (std::string_view(ActiveIsa().name) != "avx512") return;
  const std::vector<double> turns = Turns(40);
  const float sinks[] = {-1, 0, 1, 2, 3, 4};
  for (bool extras : {false, true}) {
    for (int dim : {72, 128}) {
      Problem t({.qo_heads = 6, .qk_dim = dim, .v_dim = dim}, kMixed);
      if (extras) {
        t.p.rotation = {40, dim == 72, 1.0f, turns.data()};
        t.p.mask.window = 100, t.p.soft_cap = 5, t.p.sinks = sinks;
      }
      t.Run(OnThreads(ThreadPool::Shared()));
      const Array out = t.out, lse = t.lse;
      t.Run({*ChooseIsa("avx2").kernels, ThreadPool::Shared()});
      CHECK(t.out == out && t.lse == lse, "head size ", dim, ", extras ", extras);
    }
  }
}

TEST(RandomMixesOfEveryFeature) {
  ThreadPool one(1), many(13);
  const Isa& twin =
      ActiveIsa().name == std::string_view("avx512") ? ChooseIsa("avx2") : ActiveIsa();
  for (int seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    Shape shape{.dtype = kRealTypes[below(3)], .kv_heads = 1 + below(7)};
    shape.fp8 = shape.dtype != DType::kFloat32 && below(3) == 0;
    shape.qo_heads = shape.kv_heads * (1 + below(below(2) ? 3 : 18));
    shape.qk_dim = 8 + 8 * below(6);
    shape.v_dim = 8 + 8 * below(6);
    shape.page_size = below(4) ? 1 + below(40) : 0;
    std::vector<SequenceSpec> batch(1 + below(3));
    for (SequenceSpec& s : batch) {
      const bool is_long = below(4) == 0;
      s = {.queries = below(is_long || below(2) ? 4 : 40), .keys = below(is_long ? 1300 : 100)};
      if (shape.page_size > 0 && below(3) == 0)
        s.sink_tokens = below(s.keys + 1), s.gap = below(50);
      if (s.keys > s.queries && below(4) == 0) {
        s.parents = RandomTree(s.queries + below(Min(s.keys - s.queries, 40)));
      }
    }
    Problem t(shape, batch);
    const std::vector<double> turns = Turns(2 + 2 * below(shape.qk_dim / 2));
    if (!shape.fp8 && below(3) == 0)
      t.p.rotation = {2 * int(turns.size()), !below(2), 1, turns.data()};
    t.p.mask.causal = below(4);
    t.p.mask.by_position = below(3) == 0;
    t.p.mask.window = below(2) ? 0 : 1 + below(below(2) ? 20 : 900);
    t.p.soft_cap = below(4) ? 0 : 3;
    t.RunAndCheck();
    const Array out = t.out, lse = t.lse;
    for (const Executor& other : {OnThreads(one), Executor{*twin.kernels, many}}) {
      t.Run(other);
      CHECK(t.out == out && t.lse == lse, "seed ", seed);
    }
  }
}
