// The norms and activations, for their own kernels and for linear layers.
#pragma once

#include "ropewalk/core/layer_params.h"
#include "ropewalk/cpu/kernels/softmax.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

template <class T>
ROPEWALK_INLINE const T* RowOf(Matrix<const void> matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.row_stride;
}

template <class T>
ROPEWALK_INLINE T* RowOf(Matrix<void> matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride;
}

ROPEWALK_INLINE Vec Abs(Vec x) { return BitCast<Vec>(BitCast<Words>(x) & ~kSignBit); }

// 1 / (1 + 2^-x).
ROPEWALK_INLINE Vec Sigmoid2(Vec x) {
  const Vec small = Exp2(-Abs(x));
  return (x < 0.0f ? small : Splat(1.0f)) / (1.0f + small);
}

// Within 2e-7. The polynomial is fitted to the log of the tail, and falls for ever.
ROPEWALK_INLINE Vec NormalCdf(Vec x) {
  const Vec tail =
      Exp2(Polynomial(Abs(x), -9.09291373e-7f, 1.51075255e-5f, -6.51885057e-5f, -4.41570504e-4f,
                      7.47318566e-3f, -0.052781906f, -0.459116936f, -1.1511147f, -1.0f));
  return x < 0.0f ? tail : 1.0f - tail;
}

ROPEWALK_INLINE Vec Activate(Activation activation, Vec x) {
  constexpr float kSlope = 2 * 0.797884561f * kLog2E;  // (1 + tanh(y)) / 2 is the sigmoid of 2y
  switch (activation) {
    case Activation::kRelu:
      return x < 0.0f ? Vec{} : x;
    case Activation::kSilu:
      return x * Sigmoid2(x * kLog2E);
    case Activation::kGelu:
      return x * NormalCdf(x);
    case Activation::kGeluTanh:
      return x * Sigmoid2(x * Polynomial(x * x, 0.044715f * kSlope, kSlope));
    default:
      return x;
  }
}

// Adds vectors that stand for one of 16 lanes, in the order in which SumOfLanes would.
template <int kCount = kParts>
ROPEWALK_INLINE Vec SumOfParts(const Vec* parts, int stride = 1) {
  if constexpr (kCount == 1) {
    return *parts;
  } else {
    return SumOfParts<kCount / 2>(parts, 2 * stride) +
           SumOfParts<kCount / 2>(parts + stride, 2 * stride);
  }
}

// One row as a norm leaves it, or as it is if there is none.
template <class T>
class NormedRow {
 public:
  NormedRow() = default;

  NormedRow(const Norm& norm, const T* x, int size) : x_(x) {
    if (norm.kind == NormKind::kNone) return;
    // Two passes, since the mean of squares would lose a small variance under a large mean.
    if (norm.kind == NormKind::kLayer) mean_ = Mean(size, [](Vec value) { return value; });
    const float variance =
        Mean(size, [mean = mean_](Vec value) { return (value - mean) * (value - mean); });
    scale_ = 1.0f / __builtin_sqrtf(variance + norm.eps);
  }

  // Before the rounding to T. Takes an optional count of lanes; the others hold anything.
  template <class... Count>
  ROPEWALK_INLINE Vec Normed(const Norm& norm, int i, Count... n) const {
    Vec value = (Load(x_ + i, n...) - mean_) * scale_;
    if (norm.weight)
      value *= Load(static_cast<const T*>(norm.weight) + i, n...) + norm.weight_offset;
    return norm.bias ? value + Load(static_cast<const T*>(norm.bias) + i, n...) : value;
  }

  // What a linear layer multiplies: zero from feature `size` on.
  ROPEWALK_INLINE Vec Input(const Norm& norm, int i, int size) const {
    if (i + kLanes <= size) return Rounded(norm, i);
    if (i >= size) return Vec{};
    return LaneNumbers() < size - i ? Rounded(norm, i, size - i) : Vec{};
  }

 private:
  template <class... Count>
  ROPEWALK_INLINE Vec Rounded(const Norm& norm, int i, Count... n) const {
    if (norm.kind == NormKind::kNone) return Load(x_ + i, n...);
    return Format<T>::Decode(Format<T>::Encode(Normed(norm, i, n...)));
  }

  template <class Term>
  ROPEWALK_INLINE float Mean(int size, Term term) const {
    constexpr int kSums = 2 * kParts;
    Vec sums[kSums] = {};
    int i = 0;
    for (; i + kSums * kLanes <= size; i += kSums * kLanes) {
      ROPEWALK_UNROLL
      for (int v = 0; v < kSums; ++v) sums[v] += term(Load(x_ + i + v * kLanes));
    }
    ROPEWALK_UNROLL
    for (int v = 0; v < kSums; ++v, i += kLanes) {
      if (i >= size) break;
      const int count = Min(kLanes, size - i);
      sums[v] += LaneNumbers() < count ? term(Load(x_ + i, count)) : Vec{};
    }
    return SumOfLanes(SumOfParts<kSums>(sums))[0] / static_cast<float>(size);
  }

  const T* x_ = nullptr;
  float mean_ = 0.0f;
  float scale_ = 1.0f;
};

}  // namespace ropewalk::cpu::ROPEWALK_ISA
