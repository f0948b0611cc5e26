// Two tensors share a byte when sum(step[i] * x[i]) = distance has a solution with each x[i]
// between 0 and a bound. That is hard in general, but the steps of slices of one array nest, so
// taking the largest step first leaves one or two choices at each level.
#include "ropewalk/core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace ropewalk {
namespace {

constexpr int kSearchBudget = 1 << 22;

class Equation {
 public:
  // Adds step * x for x in [0, bound].
  void Add(int64_t step, int64_t bound) {
    if (step == 0 || bound == 0) return;
    if (step < 0) {
      step = -step;
      shift_ += step * bound;
    }
    int at = 0;
    while (at < size_ && terms_[at].step > step) ++at;
    if (at < size_ && terms_[at].step == step) {
      terms_[at].bound += bound;
      return;
    }
    for (int i = size_++; i > at; --i) terms_[i] = terms_[i - 1];
    terms_[at] = {step, bound};
  }

  Overlap Solve(int64_t target) {
    int64_t reach = 0;
    for (int i = size_ - 1; i >= 0; --i) {
      terms_[i].later_reach = reach;
      reach += terms_[i].step * terms_[i].bound;
    }
    target += shift_;
    if (target < 0 || target > reach) return Overlap::kDisjoint;
    if (FallsBetweenMultiples(target)) return Overlap::kDisjoint;
    if (Search(0, target)) return Overlap::kPartial;
    return budget_ < 0 ? Overlap::kUnknown : Overlap::kDisjoint;
  }

 private:
  struct Term {
    int64_t step;
    int64_t bound;
    int64_t later_reach;  // the largest sum of the terms after this one
  };

  // The first terms add up to a multiple of their steps' common divisor, which the later ones may
  // be too small to make up for. This settles slices like x[::2, :n] and x[::3, n:] at once.
  bool FallsBetweenMultiples(int64_t target) const {
    if (size_ < 2 || terms_[0].later_reach < terms_[0].step) return false;  // the search is quick
    int64_t divisor = 0;
    for (int i = 0; i < size_; ++i) {
      divisor = std::gcd(divisor, terms_[i].step);
      if (target % divisor > terms_[i].later_reach) return true;
    }
    return false;
  }

  // Needs `target` within what the terms from `level` on can reach.
  bool Search(int level, int64_t target) {
    if (level == size_ || target == 0) return true;
    const Term& term = terms_[level];
    int64_t x = target < term.step ? 0 : std::min(term.bound, target / term.step);
    for (; x >= 0 && target - x * term.step <= term.later_reach; --x) {
      if (--budget_ < 0) return false;
      if (Search(level + 1, target - x * term.step)) return true;
    }
    return false;
  }

  Term terms_[2 * kMaxRank + 1];
  int size_ = 0;
  int64_t shift_ = 0;
  int budget_ = kSearchBudget;
};

bool IsEmpty(const Footprint& tensor) {
  return std::find(tensor.sizes, tensor.sizes + tensor.rank, 0) != tensor.sizes + tensor.rank;
}

bool AreIdentical(const Footprint& a, const Footprint& b) {
  if (a.address != b.address || a.element_bytes != b.element_bytes || a.rank != b.rank) {
    return false;
  }
  for (int i = 0; i < a.rank; ++i) {
    if (a.sizes[i] != b.sizes[i] || (a.sizes[i] > 1 && a.strides[i] != b.strides[i])) return false;
  }
  return true;
}

// Whether each axis steps over everything that the axes after it reach.
bool IsRowMajor(const Footprint& tensor) {
  int64_t reach = 0;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    if (tensor.sizes[i] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[i]);
    if (stride <= reach) return false;
    reach += stride * (tensor.sizes[i] - 1);
  }
  return true;
}

}  // namespace

Overlap Compare(const Footprint& a, const Footprint& b) {
  if (IsEmpty(a) || IsEmpty(b)) return Overlap::kDisjoint;
  if (AreIdentical(a, b)) return Overlap::kIdentical;
  Equation equation;
  // A contiguous last axis is just a longer run of bytes.
  const auto add_axes = [&equation](const Footprint& tensor, int64_t sign) {
    int64_t run = tensor.element_bytes;
    for (int i = 0; i < tensor.rank; ++i) {
      if (tensor.sizes[i] == 1) continue;
      if (i == tensor.rank - 1 && tensor.strides[i] == 1) {
        run *= tensor.sizes[i];
      } else {
        equation.Add(sign * tensor.strides[i] * tensor.element_bytes, tensor.sizes[i] - 1);
      }
    }
    equation.Add(sign, run - 1);
  };
  add_axes(a, 1);
  add_axes(b, -1);
  return equation.Solve(b.address - a.address);
}

Overlap CompareWithItself(const Footprint& tensor) {
  if (IsEmpty(tensor) || IsRowMajor(tensor)) return Overlap::kDisjoint;
  // Two elements differ first on some axis, by 1 or more, and by anything on the later ones.
  for (int first = 0; first < tensor.rank; ++first) {
    if (tensor.sizes[first] == 1) continue;
    Equation equation;
    equation.Add(tensor.strides[first], tensor.sizes[first] - 2);
    int64_t target = -tensor.strides[first];
    for (int i = first + 1; i < tensor.rank; ++i) {
      equation.Add(tensor.strides[i], 2 * (tensor.sizes[i] - 1));
      target += tensor.strides[i] * (tensor.sizes[i] - 1);
    }
    if (const Overlap overlap = equation.Solve(target); overlap != Overlap::kDisjoint) {
      return overlap;
    }
  }
  return Overlap::kDisjoint;
}

}  // namespace ropewalk
