// The operations whose rows are independent. Attention and linear layers have schedules of their
// own.
#include "ropewalk/cpu/executor.h"

#include <limits>

#include "ropewalk/core/limits.h"

namespace ropewalk::cpu {
namespace {

// The call's highest position + 1.
int64_t LengthOf(const RopeParams& p) {
  int64_t highest = -1;
  for (int token = 0; token < p.num_tokens; ++token) {
    highest = std::max(highest, HighestPosition(p, token));
  }
  return std::min(highest, std::numeric_limits<int64_t>::max() - 1) + 1;
}

}  // namespace

void Executor::Run(const RopeParams& params) const {
  RopeParams p = params;
  double turns[kMaxRotaryDim / 2];
  if (p.length_rule.kind != LengthRule::Kind::kFixed && !p.angles.data) {
    const int64_t length = LengthOf(p);
    for (int pair = 0; pair < p.rotation.dim / 2; ++pair) {
      turns[pair] = TurnsAtLength(p.rotation, p.length_rule, pair, length);
    }
    p.rotation.turns = turns;
    p.rotation.magnitude = MagnitudeAtLength(p.rotation, p.length_rule, length);
  }
  const int heads = (p.q ? p.num_qo_heads : 0) + (!!p.k + !!p.v) * p.num_kv_heads;
  ForRuns(pool, p.num_tokens, 1.0 * heads * p.head_dim * sizeof(float),
          [&](int first, int end) { kernels.rope(p, first, end); });
}

void Executor::Run(const MergeParams& p) const {
  ForRuns(pool, p.num_tokens * p.num_heads, 2.0 * p.head_dim * sizeof(float),
          [&](int first, int end) { kernels.merge(p, first, end); });
}

void Executor::Run(const NormParams& p) const {
  ForRuns(pool, p.num_rows, 2.0 * p.num_features * sizeof(float),
          [&](int first, int end) { kernels.norm(p, first, end); });
}

void Executor::Run(const GateParams& p) const {
  ForRuns(pool, p.num_rows, 3.0 * p.num_features * sizeof(float),
          [&](int first, int end) { kernels.gate(p, first, end); });
}

void Executor::Run(const SampleParams& p) const {
  const double passes = p.temperature > 0 ? 16 : 1;
  ForRuns(pool, p.num_rows, passes * p.vocab_size * sizeof(float),
          [&](int first, int end) { kernels.sample(p, first, end); });
}

}  // namespace ropewalk::cpu
