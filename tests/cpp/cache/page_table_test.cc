// The page table without a tensor: each slot holds the number of a token, and the kernels' own
// addressing and mask say which of them a row sees.
#include "ropewalk/cache/page_table.h"

#include <map>
#include <numeric>
#include <random>

#include "harness.h"
#include "ropewalk/cache/step_indices.h"
#include "ropewalk/core/check_indices.h"
#include "ropewalk/core/mask.h"

namespace ropewalk::cache {
namespace {

using Keys = StepIndices::Keys;
using Numbers = std::vector<int64_t>;
using Tokens = std::vector<int>;

Config Small(std::vector<Reach> reaches = {{}}) { return {{8, 64, 32, 4}, 2, std::move(reaches)}; }

struct Fixture {
  explicit Fixture(const Config& config)
      : table(config,
              [this](int pool, std::span<const Move> moves) {
                for (const Move& move : moves)
                  slots[{pool, move.target}] = slots[{pool, move.source}];
              }),
        indices(table),
        device(indices.capacity()) {
    indices.SetAddress(device.data());
  }

  void Begin(const Numbers& ids, const Numbers& lengths, const Numbers& parents = {}) {
    table.BeginStep(ids, lengths,
                    parents.empty() ? std::nullopt : std::optional(std::span(parents)));
    indices.Build(/*decode_lacks_past=*/true);
    std::ranges::copy(indices.data(), device.begin());
    for (int pool = 0; pool < std::ssize(table.step()[0]->pages); ++pool) {
      for (int row = 0; row < indices.num_tokens(); ++row) {
        slots[{pool, indices.Slots(pool)[row]}] = next_token + row;
      }
    }
    next_token += indices.num_tokens();
  }

  void Store(int layer) { table.layers().Begin(layer), table.layers().End(layer); }
  void End() { Store(0), Store(1), table.EndStep(true); }
  void Step(const Numbers& ids, const Numbers& lengths) { Begin(ids, lengths), End(); }

  AttentionParams Pass(int group, Keys keys, bool capturing = false) const {
    AttentionParams p;
    indices.Describe(group, keys, capturing, p);
    return p;
  }

  // Adds the tokens that each row of a pass sees.
  void Look(const AttentionParams& p, int group, std::vector<Tokens>& seen) {
    CheckIndices(p);
    for (int index = 0; index < p.num_sequences; ++index) {
      const auto sequence = SequenceOf(p, index);
      for (int row = 0; row < sequence.queries.size; ++row) {
        for (int key = 0; key < sequence.keys.size; ++key) {
          if (!Sees(p, sequence, TreeOf(p, sequence), row, RowRange(p, sequence, row), key))
            continue;
          const Slot slot = ropewalk::Locate(p.table, sequence.keys, key);
          seen[sequence.queries.begin + row].push_back(
              slots[{table.config().PoolOf(group), slot.page * p.table.page_size + slot.index}]);
        }
      }
    }
  }

  std::vector<Tokens> Seen(int group = 0) {
    std::vector<Tokens> seen(indices.num_tokens());
    if (indices.Shares(group)) Look(Pass(group, Keys::kShared), group, seen);
    Look(Pass(group, Keys::kAll), group, seen);
    return seen;
  }

  std::map<std::pair<int, int64_t>, int> slots;
  PageTable table;
  StepIndices indices;
  std::vector<int32_t> device;
  int next_token = 0;
};

// Random operations beside a list of tokens for each sequence.
void Play(const Config& config, unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t end) { return static_cast<int>(random() % end); };
  Fixture f(config);
  std::map<int64_t, Tokens> model;
  std::map<int64_t, std::pair<int, int>> windows;
  for (int move = 0; move < 400; ++move) {
    const int64_t id = below(5), other = below(5);
    const int length = model.contains(id) ? model[id].size() : 0, some = below(length + 1);
    try {
      if (const int kind = below(9); kind == 0) {
        f.table.Add(id), model[id];
      } else if (kind == 1) {
        f.table.Remove(id), model.erase(id), windows.erase(id);
      } else if (kind == 2) {
        f.table.Fork(id, other, some), (model[other] = model[id]).resize(some);
      } else if (kind == 3) {
        f.table.Pop(id, some), model[id].resize(length - some);
      } else if (kind == 4) {
        const int size = 1 + below(12), sinks = below(size);
        f.table.SetWindow(id, size, sinks), windows[id] = {size, sinks};
      } else {
        const int count = 1 + below(kind == 5 ? 1 : 15);
        f.Begin({id}, {count});
        Tokens all = model[id];
        for (int row = 0; row < count; ++row) all.push_back(f.next_token - count + row);
        for (int group = 0; group < std::ssize(config.reaches); ++group) {
          const std::vector<Tokens> seen = f.Seen(group);
          for (int row = 0; row < count; ++row) {
            const int first = config.reaches[group].FirstVisible(length + row);
            CHECK(seen[row] == Tokens(&all[first], &all[length + row] + 1), seed, " ", move);
          }
        }
        if (kind == 6) {
          f.table.UndoStep();
          CHECK_EQ(f.table.Length(id), length);
          continue;
        }
        f.End();
        if (windows.contains(id) && std::ssize(all) > windows[id].first) {
          const auto [size, sinks] = windows[id];
          all.erase(all.begin() + sinks, all.end() - (size - sinks));
        }
        model[id] = all;
      }
    } catch (const std::invalid_argument&) {
      CHECK(f.table.step().empty(), seed, " ", move);
    }
    for (const auto& [known, tokens] : model) CHECK_EQ(f.table.Length(known), std::ssize(tokens));
  }
  CHECK(f.next_token > 200, "few steps were accepted");
  for (const auto& [known, tokens] : model) f.table.Remove(known);
  CHECK(f.table.Empty() && f.table.FreePages() == f.table.Capacity());
}

TEST(RandomHistoriesSeeTheRightTokensAndLeakNothing) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    Config config = Small({{}, {.window = 5}, {.chunk = 6}, {7, 9}});
    config.page_size = 1 + seed % 5;
    config.support_sliding_window = seed % 3 == 1;
    config.free_sliding_pages = seed % 3 == 2;
    Play(config, seed);
  }
}

TEST(AStepThatIsLeftOpenIsWholeOrUndone) {
  Fixture f(Small());
  f.table.Add(0);
  f.Step({0}, {3});
  const int free = f.table.FreePages();
  f.Begin({0}, {9});
  f.Store(0);
  CHECK(f.table.Length(0) == 3 && f.table.TotalLength() == 3 && f.table.FreePages() == free);
  f.Begin({0}, {1});
  CHECK(f.Seen()[0] == Tokens({0, 1, 2, 12}));
  f.Store(0), f.Store(1);
  f.table.Fork(0, 1, -1);
  CHECK_EQ(f.table.Length(1), 4);
  f.Begin({0}, {1});
  CHECK_THROWS(f.table.EndStep(false), "layers [0, 1] stored no K/V");
  f.table.AllowReplays();
  f.Begin({0}, {1});
  f.table.EndStep(true);
  CHECK_EQ(f.table.Length(0), 5);
}

TEST(AWindowTakesAChunkLongerThanThePool) {
  Config config{{1, 8, 100, 4, true}, 2, {{}}};
  Fixture f(config);
  f.table.Add(0);
  CHECK_THROWS(f.Begin({0}, {21}), "needs 6 more page(s) of 4 tokens, but 5 are free");
  f.table.SetWindow(0, 8, 2);
  for (int step = 0; step < 9; ++step) f.Step({0}, {100 - step});
  CHECK_EQ(f.table.Length(0), 8);
}

TEST(ATreeOfSeveralRoundsUnderAWindow) {
  Fixture f(Small({{}, {.window = 2}}));
  f.table.Add(0);
  f.Step({0}, {2});
  f.Begin({0}, {3}, {-1, 0, 0}), f.End();
  f.Begin({0}, {2}, {2, -1});
  CHECK(f.Seen(0) == std::vector<Tokens>({{0, 1, 2, 4, 5}, {0, 1, 6}}));
  CHECK(f.Seen(1) == std::vector<Tokens>({{4, 5}, {1, 6}}));
  CHECK(f.indices.Positions()[0] == 4 && f.indices.Positions()[1] == 2);
  f.End();
  f.table.Commit(Numbers{0}, Numbers{3}, false);
  f.Begin({0}, {1});
  CHECK(f.Seen()[0] == Tokens({0, 1, 2, 4, 5, 7}));
}

// Sequences 0 to 9 share 4,096 tokens, and 10 to 19 share only the first 64 with them.
void MakeFamilies(Fixture& f) {
  f.table.Add(0);
  f.Step({0}, {4096});
  f.table.Fork(0, 10, 64);
  f.Step({10}, {4032});
  for (int id = 1; id < 20; ++id) id == 10 ? void() : f.table.Fork(id / 10 * 10, id, -1);
}

TEST(NeighboursReadTheirPrefixOnce) {
  Fixture f({{20, 20000, 4096, 16}, 2, {{}}});
  MakeFamilies(f);
  const Numbers ids{10, 1, 2, 3, 4, 5, 6, 11, 12, 13, 14, 15, 16, 7};
  f.Begin(ids, Numbers(ids.size(), 1));
  CHECK(f.indices.Shares(0));
  CHECK_EQ(f.Pass(0, Keys::kShared).num_sequences, 4);
  CHECK(std::ssize(f.indices.data()) < 5 * 256 + 500, f.indices.data().size());
  const std::vector<Tokens> seen = f.Seen();
  for (int row = 0; row < std::ssize(ids); ++row) {
    Tokens expected(4096);
    std::iota(expected.begin(), expected.end(), 0);
    if (ids[row] >= 10) std::iota(expected.begin() + 64, expected.end(), 4096);
    expected.push_back(f.next_token - std::ssize(ids) + row);
    CHECK(seen[row] == expected, row);
  }
}

TEST(WhatACaptureFreezesServesLaterSteps) {
  const Numbers forks{1, 2, 3, 4, 5, 6}, strangers{1, 11, 2, 12, 20, 21}, ones(6, 1);
  for (const bool captures_forks : {false, true}) {
    Fixture f({{20, 20000, 4096, 16}, 2, {{}, {.chunk = 100}}});
    MakeFamilies(f);
    f.table.Add(20), f.table.Add(21);
    f.Begin(captures_forks ? forks : strangers, ones);
    CHECK_EQ(f.indices.Shares(0), captures_forks);
    f.indices.Freeze();
    const AttentionParams shared = f.Pass(0, Keys::kShared, true);
    const AttentionParams frozen[] = {f.Pass(0, Keys::kAll, true), f.Pass(1, Keys::kAll, true)};
    for (int step = 0; step < 40; ++step) {
      f.End();
      f.Begin(step % 2 ? forks : strangers, ones);
      for (int group = 0; group < 2; ++group) {
        std::vector<Tokens> seen(6);
        if (captures_forks && group == 0) f.Look(shared, 0, seen);
        f.Look(frozen[group], group, seen);
        CHECK(seen == f.Seen(group), step);
      }
    }
  }
}

TEST(AHundredThousandForksOfAnyDepth) {
  Fixture f(Small());
  f.table.Add(0);
  f.Step({0}, {30});
  for (int id = 1; id <= 100'000; ++id) f.table.Fork(id - 1, id, -1);
  CHECK_EQ(f.table.TotalLength(), 30 * 100'001);
  for (int id = 0; id < 100'000; ++id) f.table.Remove(id);
  f.Begin({100'000}, {1});
  Tokens expected(31);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(f.Seen()[0] == expected);
  CHECK_EQ(f.table.FreePages(), f.table.Capacity() - 8);
}

}  // namespace
}  // namespace ropewalk::cache
