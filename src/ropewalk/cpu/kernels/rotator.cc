#include "ropewalk/cpu/kernels/rotator.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

using Doubles = double __attribute__((vector_size(4 * kLanes)));
using HalfVec = float __attribute__((vector_size(2 * kLanes)));

constexpr int FirstHalfTwice(int lane) { return lane / 2; }
constexpr int SecondHalfTwice(int lane) { return (kLanes + lane) / 2; }

ROPEWALK_INLINE HalfVec LessWholeTurns(Doubles turns) {
  constexpr double kRounder = 0x1.8p52;
  // The second round is for angles of 2^51 turns and more, which the first leaves whole turns of.
  turns -= (turns + kRounder) - kRounder;
  turns -= (turns + kRounder) - kRounder;
  return __builtin_convertvector(turns, HalfVec);
}

// Angles in turns, from -1/2 to 1/2. Whole turns go in double precision, so that the error does
// not grow with the position.
ROPEWALK_INLINE Vec Angles(const double* turns, int count, double position) {
  double padded[kLanes];
  if (count < kLanes) {
    for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? turns[i] : 0;
    turns = padded;
  }
  const HalfVec low = LessWholeTurns(LoadRaw<Doubles>(turns) * position);
  const HalfVec high = LessWholeTurns(LoadRaw<Doubles>(turns + kLanes / 2) * position);
#define ROPEWALK_JOINED(i) (i < kLanes / 2 ? low : high)[i % (kLanes / 2)]
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(low, high, ROPEWALK_EACH_LANE(int));
#else
  return Vec{ROPEWALK_EACH_LANE(ROPEWALK_JOINED)};
#endif
}

ROPEWALK_INLINE Vec FlipSign(Vec x, Words flip) {
  return BitCast<Vec>(BitCast<Words>(x) ^ (flip & kSignBit));
}

}  // namespace

void Rotator::Compute(int64_t position) {
  constexpr float kRounder = 0x1.8p23f;
  const int pairs = rotation_.dim / 2;
  for (int i = 0; i < pairs; i += kLanes) {
    const Vec angle = Angles(rotation_.turns + i, pairs - i, static_cast<double>(position));
    const Vec rounded = Fma(angle, Splat(4.0f), Splat(kRounder));
    const Words quarters = BitCast<Words>(rounded);
    const Vec rest = Fma(rounded - kRounder, Splat(-0.25f), angle);
    const Vec square = rest * rest;
    const Vec sin = rest * Polynomial(square, -75.4018402f, 81.5925446f, -41.3416634f, 6.28318548f);
    const Vec cos = Polynomial(square, 59.4241905f, -85.4488220f, 64.9393692f, -19.7392082f, 1.0f);
    const Ints swapped = (quarters & 1) != 0;
    Set(i, FlipSign(swapped ? sin : cos, (quarters + 1) << 30) * rotation_.magnitude,
        FlipSign(swapped ? cos : sin, quarters << 30) * rotation_.magnitude);
  }
}

void Rotator::Read(const AngleTable& table, int64_t position) {
  const int pairs = rotation_.dim / 2;
  WithType(table.dtype, [&]<class T>(T) {
    const T* row = static_cast<const T*>(table.data) + position * table.row_stride;
    ForEachVector(
        pairs, [&](int i, auto... n) { Set(i, Load(row + i, n...), Load(row + pairs + i, n...)); });
  });
}

void Rotator::Take(const Rotator& other, const Sections& sections, int axis) {
  const int shift = rotation_.interleaved;
  for (int i = 0; i < rotation_.dim / 2 << shift; ++i) {
    if (sections.AxisOf(i >> shift) != axis) continue;
    cos_[i] = other.cos_[i];
    sin_[i] = other.sin_[i];
  }
}

ROPEWALK_INLINE void Rotator::Set(int first_pair, Vec cos, Vec sin) {
  if (!rotation_.interleaved) {
    Store(cos_ + first_pair, cos);
    Store(sin_ + first_pair, sin);
    return;
  }
  const int first = 2 * first_pair;
  const Words even_lanes = BitCast<Words>(LaneNumbers() + 1) << 31;
  Store(cos_ + first, Shuffle<FirstHalfTwice>(cos, cos));
  Store(cos_ + first + kLanes, Shuffle<SecondHalfTwice>(cos, cos));
  Store(sin_ + first, FlipSign(Shuffle<FirstHalfTwice>(sin, sin), even_lanes));
  Store(sin_ + first + kLanes, FlipSign(Shuffle<SecondHalfTwice>(sin, sin), even_lanes));
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
