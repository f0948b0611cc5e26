// Argmax and sampling, by the steps of core/sampling.h.
#include "ropewalk/core/sampling.h"
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/layers.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

using namespace sampling;

template <class T>
int Peak(const T* logits, int size) {
  Vec highest = Splat(-kInfinity);
  Ints places{}, any_nan{};
  ForEachVector(size, [&](int i, auto... n) {
    Vec logit = Load(logits + i, n...);
    ((logit = LaneNumbers() < n ? logit : Splat(-kInfinity)), ...);
    places = logit > highest ? LaneNumbers() + i : places;
    highest = Larger(logit, highest);
    any_nan |= logit != logit;
  });
  int peak = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!any_nan[lane]) continue;
    while (!__builtin_isnan(LoadOne(logits + peak))) ++peak;
    return peak;
  }
  const float top = MaxOfLanes(highest)[0];
  peak = size;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (highest[lane] == top) peak = Min(peak, places[lane]);
  }
  return peak;
}

// The highest key from which on the weights of the tokens reach `wanted(the weight of them all)`.
// Only keys from `least` up count. It is found a few bits at a time.
template <class Weight, class Wanted>
uint32_t Cutoff(const uint32_t* keys, int size, uint32_t least, Weight weight, Wanted wanted) {
  constexpr int kBits = 11, kBins = 1 << kBits;
  uint64_t missing = 0, first = 0;
  for (int shift = 2 * kBits; shift >= 0; shift -= kBits) {
    uint64_t bins[kBins] = {};
    for (int token = 0; token < size; ++token) {
      const uint32_t key = keys[token];
      const uint64_t bin = (key - first) >> shift;
      if (bin < kBins && key >= least) bins[bin] += weight(token);
    }
    if (missing == 0) {
      for (const uint64_t sum : bins) missing += sum;
      missing = wanted(missing);
    }
    uint64_t bin = kBins - 1;
    while (bins[bin] < missing) missing -= bins[bin--];
    first += bin << shift;
  }
  return static_cast<uint32_t>(first);
}

int Draw(const SampleParams& p, int row, const float* logits, int peak_token) {
  const int size = p.vocab_size;
  const float peak = logits[peak_token], temperature = p.temperature;
  auto* keys = reinterpret_cast<uint32_t*>(Scratch(Use::kStates, size));
  for (int token = 0; token < size; ++token) keys[token] = OrderKey(logits[token]);
  uint32_t least = 0;
  if (p.top_k > 0 && p.top_k < size) {
    least = Cutoff(keys, size, least, [](int) { return 1; }, [&](uint64_t) { return p.top_k; });
  }
  if (p.top_p < 1) {
    least = Cutoff(
        keys, size, least, [=](int token) { return Mass(Score(logits[token], peak, temperature)); },
        [&](uint64_t total) { return MassWanted(total, p.top_p); });
  }
  const uint64_t state = RowState(p.seed, p.counters[row]);
  int winner = peak_token;
  float best = Gumbel(Hash(state, peak_token));
  for (int token = 0; token < size; ++token) {
    if (keys[token] < least) continue;
    const float score = Score(logits[token], peak, temperature);
    const uint64_t bits = Hash(state, token);
    // Few tokens are lucky enough to be worth two logarithms.
    if (score + 0.7f * static_cast<float>(__builtin_clzll(bits | 1) + 1) < best) continue;
    const float value = score + Gumbel(bits);
    if (value > best || (value == best && token < winner)) best = value, winner = token;
  }
  return winner;
}

}  // namespace

void SampleRows(const SampleParams& p, int first_row, int end_row) {
  WithType(p.dtype, [&]<class T>(T) {
    for (int row = first_row; row < end_row; ++row) {
      const T* logits = RowOf<T>(p.logits, row);
      int token = Peak(logits, p.vocab_size);
      if (p.temperature > 0 && IsFinite(OrderKey(LoadOne(logits + token)))) {
        float* floats = Scratch(Use::kTiles, p.vocab_size);
        Convert(logits, floats, p.vocab_size);
        token = Draw(p, row, floats, token);
      }
      if (p.out_is_int64) {
        static_cast<int64_t*>(p.out)[row] = token;
      } else {
        static_cast<int32_t*>(p.out)[row] = token;
      }
    }
  });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
