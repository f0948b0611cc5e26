// The rotation of one head, for the RoPE kernel and for attention's inline RoPE.
#pragma once

#include "ropewalk/core/limits.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/cpu/kernels/convert.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

// Holds the angles of one position at a time.
class Rotator {
 public:
  explicit Rotator(const Rotation& rotation) : rotation_(rotation) {}

  void Compute(int64_t position);
  void Read(const AngleTable& table, int64_t position);
  // Takes from `other` the angles of the pairs that follow `axis`.
  void Take(const Rotator& other, const Sections& sections, int axis);

  // Writes all `size` features. `target` may be `source`.
  template <class From, class To>
  ROPEWALK_INLINE void Apply(const From* source, To* target, int size) const {
    const int dim = rotation_.dim, half = dim / 2;
    if (rotation_.interleaved) {
      ForEachVector(dim, [=, this](int i, auto... n) {
        const Vec x = Load(source + i, n...);
        Store(target + i, Turn(x, SwapRuns<1>(x), Load(cos_ + i), Load(sin_ + i)), n...);
      });
    } else {
      ForEachVector(half, [=, this](int i, auto... n) {
        const Vec x = Load(source + i, n...), y = Load(source + half + i, n...);
        const Vec cos = Load(cos_ + i), sin = Load(sin_ + i);
        Store(target + i, Turn(x, y, cos, -sin), n...);
        Store(target + half + i, Turn(y, x, cos, sin), n...);
      });
    }
    if (static_cast<const void*>(source) != target) Convert(source + dim, target + dim, size - dim);
  }

 private:
  static ROPEWALK_INLINE Vec Turn(Vec own, Vec partner, Vec cos, Vec sin) {
    return Fma(own, cos, partner * sin);
  }

  void Set(int first_pair, Vec cos, Vec sin);

  const Rotation& rotation_;
  // One for each pair; if interleaved, one for each feature, with the sign that it needs.
  alignas(64) float cos_[kMaxRotaryDim];
  alignas(64) float sin_[kMaxRotaryDim];
};

}  // namespace ropewalk::cpu::ROPEWALK_ISA
