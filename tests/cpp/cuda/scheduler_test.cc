// The GPU's two schedulers, on random batches and GPUs of any size.
#include "host_warp.h"
// The schedulers need those intrinsics first.
#include <map>
#include <random>
#include <set>
#include <tuple>

#include "harness.h"
#include "ropewalk/cuda/attention/scheduler/stream_k.cuh"
#include "ropewalk/cuda/attention/scheduler/tile_scheduler.cuh"

namespace ropewalk::cuda {
namespace {

constexpr int kKeys = 128, kPageSize = 16, kDecodeRows = 32, kPrefillRows = 128;

std::mt19937 generator(1);

int Any(std::initializer_list<int> choices) {
  return choices.begin()[generator() % choices.size()];
}
int UpTo(int most) { return generator() % (most + 1); }

struct Shape {
  int tokens, keys;
};

class Batch {
 public:
  static Batch Random() {
    std::vector<Shape> shapes(Any({1, 2, 5, 33, 70}));
    const int most_tokens = Any({1, 4, 40, shapes.size() < 33 ? 600 : 9});
    for (Shape& shape : shapes) {
      shape.tokens = UpTo(9) ? 1 + UpTo(most_tokens - 1) : 0;
      shape.keys = shape.tokens + UpTo(Any({0, 300, 300, 5000, 60'000}));
    }
    return Batch(shapes, Any({1, 2, 8}), Any({1, 4, 7}), Any({0, 0, 0, 3000}));
  }

  Batch Alone(int index) const {
    const AttentionParams& p = job.params;
    return Batch({shapes[index]}, p.num_kv_heads, job.group.value, p.mask.window);
  }

  int Rows(int index) const { return shapes[index].tokens * job.group.value; }
  bool Decodes(int index) const { return shapes[index].tokens <= job.max_decode_tokens; }

  // The keys that some of these rows see.
  KeyRange Seen(int index, int first_row, int end_row) const {
    const int past = shapes[index].keys - shapes[index].tokens, window = job.params.mask.window;
    const int first = past + first_row / job.group.value;
    return {window ? max(first + 1 - window, 0) : 0, past + (end_row - 1) / job.group.value + 1};
  }

  const std::vector<Shape> shapes;
  AttentionJob job;

 private:
  Batch(const std::vector<Shape>& all, int kv_heads, int group, int window) : shapes(all) {
    for (const Shape& shape : shapes) {
      q_indptr_.push_back(q_indptr_.back() + shape.tokens);
      indptr_.push_back(indptr_.back() + CeilDiv(shape.keys, kPageSize));
      last_.push_back((shape.keys - 1) % kPageSize + 1);
    }
    const auto view = [](const std::vector<int>& v) { return Indices(v.data(), 1, v.size()); };
    AttentionParams& p = job.params;
    p.num_sequences = shapes.size();
    p.num_tokens = q_indptr_.back();
    p.num_kv_heads = kv_heads;
    p.qk_dim = 128;
    p.q_indptr = view(q_indptr_);
    p.table = {true, 1, kPageSize, view(indptr_), {nullptr, 1, indptr_.back()}, view(last_)};
    p.mask = {.causal = true, .window = window};
    job.group = Divisor::Of(group);
    job.max_decode_tokens = kDecodeRows / group;
    job.split_rule = {512, 64};
  }

  std::vector<int> q_indptr_{0}, indptr_{0}, last_;
};

// For each sequence, KV head and first row, the first key of each split and the end of the last.
// These decide the bits.
using Cuts = std::map<std::tuple<int, int, int>, std::vector<int>>;

void AddCuts(Cuts& cuts, const KeyTiles& work, int first_row, int split_tiles) {
  std::vector<int>& unit = cuts[{work.sequence.index, work.kv_head, first_row}];
  if (unit.empty()) unit.push_back(work.first_key);
  CHECK_EQ(unit.back(), work.first_key);
  for (int tile = 0; tile < work.key_tiles; tile += split_tiles)
    unit.push_back(work.first_key + kKeys * min(tile + split_tiles, work.key_tiles));
}

template <class CutsOf>
void CheckCuts(const Batch& batch, bool decodes, int tile_rows, Cuts cuts, CutsOf cuts_of) {
  const int sample = UpTo(batch.shapes.size() - 1);
  for (const auto& [unit, alone] : cuts_of(batch.Alone(sample)))
    CHECK((cuts[{sample, std::get<1>(unit), std::get<2>(unit)}] == alone));
  for (int index = 0; index < std::ssize(batch.shapes); ++index) {
    const int rows = batch.Decodes(index) == decodes ? batch.Rows(index) : 0;
    for (int row = 0; row < rows; row += tile_rows) {
      const KeyRange seen = batch.Seen(index, row, min(row + tile_rows, rows));
      for (int head = 0; head < batch.job.params.num_kv_heads; ++head) {
        const auto unit = cuts.extract({index, head, row});
        CHECK(unit && unit.mapped().front() <= seen.begin && unit.mapped().back() >= seen.end);
      }
    }
  }
  CHECK(cuts.empty());
}

Cuts DecodeCuts(const Batch& batch, int workers, int rows_log2) {
  std::vector<decode::Segment> segments;
  for (int worker = 0; worker < workers; ++worker) {
    HostWarp::Run([&] {
      decode::StreamKScheduler<kKeys, kDecodeRows, true> scheduler(batch.job, worker,
                                                                   Divisor::Of(workers), rows_log2);
      for (decode::Segment segment; (segment = scheduler.Next()).key_tiles > 0;)
        if (threadIdx.x == 0) segments.push_back(segment);
    });
  }
  Cuts cuts;
  decode::Segment first{};
  int awaited = 0;  // tiles, by the worker of `first`
  for (const decode::Segment& segment : segments) {
    AddCuts(cuts, segment, segment.first_row, segment.split_tiles);
    CHECK_EQ(segment.first_tile > 0, awaited > 0);
    if (segment.first_tile == 0) {
      first = segment;
      awaited = segment.later_tiles;
      continue;
    }
    // The combine must find a partial for each group, and for each split of one that was begun.
    const int splits = CeilDiv(first.key_tiles + first.later_tiles, first.split_tiles);
    const int begin = segment.first_tile / segment.split_tiles;
    int partials = 0;
    for (int split = begin; (split - begin) * segment.split_tiles < segment.key_tiles; ++split) {
      const auto [rank, partial] = first.SourceOf(split);
      const bool published = split % kGroupSplits == 0 || split - split % kGroupSplits < begin;
      CHECK_EQ(rank, segment.rank);
      CHECK_EQ(partial, published ? partials++ : -1);
    }
    CHECK(partials <= MostPublished(splits));
    // With wide heads, this worker may complete its last group.
    for (int split = begin + CeilDiv(segment.key_tiles, segment.split_tiles); split < splits;
         ++split) {
      CHECK_EQ(segment.SourceOf(split).rank, first.SourceOf(split).rank);
      CHECK_EQ(segment.SourceOf(split).partial, first.SourceOf(split).partial);
    }
    CHECK(segment.UnitHas(splits - 1) && !segment.UnitHas(splits));
    CHECK(first.SourceOf(begin - 1).partial < 0 || segment.first_tile > first.key_tiles);
    CHECK_EQ(first.SourceOf(splits).partial, -1);
    awaited -= segment.key_tiles;
  }
  CHECK_EQ(awaited, 0);
  return cuts;
}

TEST(DecodeTakesEachKeyOnceInSplitsThatIgnoreTheBatch) {
  for (int round = 0; round < 60; ++round) {
    const Batch batch = Batch::Random();
    const int rows_log2 = Any({3, 5});
    CheckCuts(batch, true, 1 << rows_log2, DecodeCuts(batch, Any({2, 13, 46, 264}), rows_log2),
              [&](const Batch& alone) { return DecodeCuts(alone, 1, rows_log2); });
  }
}

int parallel_units_seen = 0;

// `room` counts the partials of parallel splits.
Cuts PrefillCuts(const Batch& batch, int blocks, int cluster_size, int room) {
  const auto plan = SchedulerParams::Of(batch.job, nullptr, kPrefillRows, cluster_size, room);
  std::vector<WorkTile> tiles;
  int parallel_units = 0;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < cluster_size; ++blockIdx.x) {
    HostWarp::Run([&] {
      TileScheduler<kKeys, true, true> scheduler(batch.job, plan);
      WorkTile work;
      for (int index = 0; (work = scheduler.Find(index)).key_tiles > 0; ++index)
        if (threadIdx.x == 0) tiles.push_back(work);
      parallel_units = scheduler.ParallelUnits();
    });
  }
  std::ranges::sort(tiles, {}, &WorkTile::first_key);
  Cuts cuts;
  std::set<int> partials, units;
  for (const WorkTile& work : tiles) {
    if (work.first_row < work.end_row) AddCuts(cuts, work, work.first_row, work.split_tiles);
    const ParallelSplit& split = work.parallel;
    if (split.splits == 0) continue;
    for (int i = split.first_partial; i < split.first_partial + split.partials; ++i)
      CHECK(i >= 0 && i < room && partials.insert(i).second);
    CHECK(split.unit < 0 || (split.unit < parallel_units && units.insert(split.unit).second));
  }
  CHECK(std::ssize(units) == parallel_units && parallel_units <= blocks);
  parallel_units_seen += parallel_units;
  return cuts;
}

TEST(PrefillTakesEachKeyOnceInSplitsThatIgnoreTheBatch) {
  for (int round = 0; round < 120; ++round) {
    const Batch batch = Batch::Random();
    const int cluster_size = Any({1, 2});
    CheckCuts(batch, false, kPrefillRows,
              PrefillCuts(batch, Any({16, 132}), cluster_size, Any({300, 4000})),
              [&](const Batch& alone) { return PrefillCuts(alone, 2, cluster_size, 0); });
  }
  CHECK(parallel_units_seen > 100, parallel_units_seen);
}

}  // namespace
}  // namespace ropewalk::cuda
