// Attention problems with seeded data, and their float64 answers.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/fixtures.h"
#include "harness.h"
#include "ropewalk/core/check_indices.h"

namespace ropewalk::cpu::testing {

struct SequenceSpec {
  int queries = 1;
  int keys = 1;
  int seed = 0;  // the data depend on this and on nothing else in the batch
  int sink_tokens = 0;
  int gap = 0;                     // unused slots after the sink tokens
  std::vector<int> parents;        // a tree over the last keys
  std::vector<int64_t> positions;  // of the queries, if they are not the last keys
};

struct Shape {
  DType dtype = DType::kFloat32;
  bool fp8 = false;
  int qo_heads = 4;
  int kv_heads = 2;
  int qk_dim = 64;
  int v_dim = 64;
  bool latent = false;  // V is the start of K
  int page_size = 16;   // 0 for ragged keys
  int placement = 0;    // seeds the order of the pages
};

// Owns the tensors behind `p`. Every slot that holds no key is NaN.
struct Problem {
  static constexpr int64_t kFirstPosition = 1'000'000;

  Problem(const Shape& shape, std::vector<SequenceSpec> batch) : sequences(std::move(batch)) {
    p.dtype = shape.dtype;
    p.kv_dtype = shape.fp8 ? DType::kFloat8E4M3 : shape.dtype;
    p.num_sequences = sequences.size();
    p.num_qo_heads = shape.qo_heads;
    p.num_kv_heads = shape.kv_heads;
    p.qk_dim = shape.qk_dim;
    p.v_dim = shape.v_dim;
    p.sm_scale = 1 / std::sqrt(shape.qk_dim);
    p.mask.causal = true;
    BuildIndices(shape);
    BuildTensors(shape);
  }

  Problem(const Problem&) = delete;

  // Where a key's row starts in `k` or `v`.
  int64_t Offset(const Pages<const void>& pages, int sequence, int head, int key) const {
    const SequenceSpec& s = sequences[sequence];
    if (!p.table.paged) return pages.Offset(0, head, kv_indptr[sequence] + key);
    const int slot = key < s.sink_tokens ? key : key + s.gap, size = p.table.page_size;
    return pages.Offset(page_ids[kv_indptr[sequence] + slot / size], head, slot % size);
  }

  void Run(const Executor& executor) {
    CheckIndices(p);
    executor.Run(p);
  }

  void RunAndCheck() {
    Run(OnThreads(ThreadPool::Shared()));
    for (int sequence = 0; sequence < p.num_sequences; ++sequence) {
      for (int head = 0; head < p.num_kv_heads; ++head) CheckHead(sequence, head);
    }
  }

  // The bits of a sequence's output and LSE.
  std::vector<uint32_t> Bits(int sequence) const {
    std::vector<uint32_t> bits;
    for (int row = q_indptr[sequence] * p.num_qo_heads;
         row < q_indptr[sequence + 1] * p.num_qo_heads; ++row) {
      bits.push_back(lse.Bits(row));
      for (int d = 0; d < p.v_dim; ++d) bits.push_back(out.Bits(int64_t{row} * p.v_dim + d));
    }
    return bits;
  }

  std::vector<SequenceSpec> sequences;
  AttentionParams p;
  Array q, k, v, out, lse;
  std::vector<int32_t> q_indptr{0}, tree_indptr{0}, enter, leave, depths, page_ids, last, starts,
      sinks;
  std::vector<int64_t> kv_indptr{0}, positions, first_keys;

 private:
  static bool Descends(const SequenceSpec& s, int node, int ancestor) {
    while (node > ancestor) node = s.parents[node];
    return node == ancestor;
  }

  void Number(const SequenceSpec& s, int parent, int& clock) {
    for (int node = 0; node < std::ssize(s.parents); ++node) {
      if (s.parents[node] != parent) continue;
      enter[tree_indptr.back() + node] = clock++;
      depths[tree_indptr.back() + node] = parent < 0 ? 0 : depths[tree_indptr.back() + parent] + 1;
      Number(s, node, clock);
      leave[tree_indptr.back() + node] = clock;
    }
  }

  // A query's place among the keys; a tree node's is the keys before the tree plus its depth.
  static int64_t Place(const SequenceSpec& s, int row) {
    if (!s.positions.empty()) return s.positions[row];
    if (s.parents.empty()) return s.keys - s.queries + row;
    int64_t place = s.keys - std::ssize(s.parents) - 1;
    for (int node = s.parents.size() - s.queries + row; node >= 0; node = s.parents[node]) ++place;
    return place;
  }

  void BuildIndices(const Shape& shape) {
    const int size = shape.page_size;
    for (const SequenceSpec& s : sequences) {
      const int slots = s.keys + s.gap;
      q_indptr.push_back(q_indptr.back() + s.queries);
      kv_indptr.push_back(kv_indptr.back() + (size ? CeilDiv(slots, size) : slots));
      last.push_back(size && slots ? (slots - 1) % size + 1 : 0);
      starts.push_back(s.sink_tokens + s.gap);
      sinks.push_back(s.sink_tokens);
      first_keys.push_back(kFirstPosition);
      for (int row = 0; row < s.queries; ++row) positions.push_back(kFirstPosition + Place(s, row));
      enter.resize(enter.size() + s.parents.size());
      leave.resize(enter.size());
      depths.resize(enter.size());
      int clock = 0;
      Number(s, -1, clock);
      tree_indptr.push_back(enter.size());
      p.mask.by_position |= !s.positions.empty();
    }
    p.num_tokens = q_indptr.back();
    p.q_indptr = View(q_indptr);
    p.positions = {View(positions), View(first_keys)};
    if (!enter.empty()) {
      p.mask.tree_indptr = View(tree_indptr);
      p.mask.tree_enter = View(enter);
      p.mask.tree_leave = View(leave);
      p.mask.tree_depth = View(depths);
    }
    const int count = kv_indptr.back();
    p.table = {false, 1, count, View(kv_indptr)};
    if (size == 0) return;
    page_ids.resize(count);
    std::iota(page_ids.begin(), page_ids.end(), 0);
    std::shuffle(page_ids.begin(), page_ids.end(), std::mt19937(shape.placement));
    p.table = {true,           count,      size,         View(kv_indptr),
               View(page_ids), View(last), View(starts), View(sinks)};
  }

  Pages<const void> Allocate(Array& array, int dim) const {
    const int64_t heads = p.num_kv_heads, size = p.table.page_size;
    array = Array(p.kv_dtype, p.table.num_pages * heads * size * dim);
    if (!p.table.paged) return {array.data(), 0, dim, heads * dim};
    return {array.data(), heads * size * dim, size * dim, dim};
  }

  void BuildTensors(const Shape& shape) {
    const int64_t heads = p.num_qo_heads, rows = p.num_tokens * heads;
    q = Array(p.dtype, rows * p.qk_dim);
    out = Array(p.dtype, rows * p.v_dim);
    lse = Array(DType::kFloat32, rows);
    p.q = {q.data(), heads * p.qk_dim, p.qk_dim};
    p.out = {out.data(), heads * p.v_dim, p.v_dim};
    p.lse = {lse.floats(), heads, 1};
    p.k = Allocate(k, p.qk_dim);
    p.v = shape.latent ? p.k : Allocate(v, p.v_dim);
    for (int sequence = 0; sequence < p.num_sequences; ++sequence) {
      const SequenceSpec& s = sequences[sequence];
      std::mt19937 random(s.seed + 1000 * s.keys);
      const auto fill = [&](Array& array, int64_t offset, int64_t count) {
        for (int64_t i = 0; i < count; ++i) array.Set(offset + i, random() * 0x1p-30 - 2);
      };
      fill(q, p.q.Offset(q_indptr[sequence], 0), s.queries * heads * p.qk_dim);
      for (int key = 0; key < s.keys; ++key) {
        for (int head = 0; head < p.num_kv_heads; ++head) {
          fill(k, Offset(p.k, sequence, head, key), p.qk_dim);
          if (!shape.latent) fill(v, Offset(p.v, sequence, head, key), p.v_dim);
        }
      }
    }
  }

  bool Visible(const SequenceSpec& s, int row, int key) const {
    const int node = key - (s.keys - std::ssize(s.parents));
    const int first_row_node = std::ssize(s.parents) - s.queries;
    if (node >= 0) {
      if (!Descends(s, first_row_node + row, node)) return false;
      return p.mask.window == 0 || Place(s, row) - Place(s, node - first_row_node) < p.mask.window;
    }
    const int64_t place = p.mask.by_position ? Place(s, row) : s.keys - s.queries + row;
    return (!p.mask.causal || key <= place) && (p.mask.window == 0 || place - key < p.mask.window);
  }

  using Matrix = std::vector<std::vector<double>>;

  void CheckHead(int sequence, int kv_head) const {
    const SequenceSpec& s = sequences[sequence];
    Matrix keys, values;
    for (int key = 0; key < s.keys; ++key) {
      keys.push_back(RowOf(k, Offset(p.k, sequence, kv_head, key), p.qk_dim));
      values.push_back(RowOf(v.size() ? v : k, Offset(p.v, sequence, kv_head, key), p.v_dim));
      Rotate(p.rotation, kFirstPosition + key, keys.back());
    }
    for (int row = 0; row < s.queries; ++row) {
      for (int member = 0; member < p.GroupSize(); ++member) {
        CheckRow(sequence, row, kv_head * p.GroupSize() + member, keys, values);
      }
    }
  }

  void CheckRow(int sequence, int row, int head, const Matrix& keys, const Matrix& values) const {
    const int token = q_indptr[sequence] + row;
    std::vector<double> query = RowOf(q, p.q.Offset(token, head), p.qk_dim);
    Rotate(p.rotation, positions[token], query);
    std::vector<std::pair<int, double>> scores;
    double max = p.sinks ? p.sinks[head] : -kInf;
    for (int key = 0; key < std::ssize(keys); ++key) {
      if (!Visible(sequences[sequence], row, key)) continue;
      double score = std::inner_product(query.begin(), query.end(), keys[key].begin(), 0.0);
      score *= double{p.sm_scale} * p.k_scale;
      if (p.soft_cap != 0) score = p.soft_cap * std::tanh(score / p.soft_cap);
      scores.emplace_back(key, score);
      max = std::max(max, score);
    }
    double sum = p.sinks && max > -kInf ? std::exp(p.sinks[head] - max) : 0;
    std::vector<double> expected(p.v_dim);
    for (const auto& [key, score] : scores) {
      const double weight = std::exp(score - max);
      sum += weight;
      for (int d = 0; d < p.v_dim; ++d) expected[d] += weight * values[key][d] * p.v_scale;
    }
    const double got_lse = lse[p.lse.Offset(token, head)];
    if (sum == 0) {
      CHECK_EQ(got_lse, -kInf);
    } else {
      const double expected_lse = max / M_LN2 + std::log2(sum);
      CHECK_NEAR(got_lse, expected_lse, 1e-5 + 1e-6 * std::abs(expected_lse));
    }
    for (int d = 0; d < p.v_dim; ++d) {
      const double want = sum == 0 ? 0 : expected[d] / sum;
      const double got = out[p.out.Offset(token, head) + d];
      const double tolerance = sum == 0 ? 0 : 1e-5 + Epsilon(p.dtype) * std::abs(want);
      CHECK(std::abs(got - want) <= tolerance, "sequence ", sequence, ", row ", row, ", head ",
            head, ", feature ", d, " is ", got, ", not ", want);
    }
  }
};

}  // namespace ropewalk::cpu::testing
