// Picks the kernels for an attention call.
#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/runtime/device.h"
#include "ropewalk/cuda/runtime/memory.h"

namespace ropewalk::cuda {
namespace {

// Sequences of up to this many packed rows are bound by memory, and take the decode kernel.
constexpr int kMaxDecodeRows = 32;
// One worker combines all groups of its unit, which is slow for many splits as wide as MLA's.
constexpr int kMaxMlaDecodeKeys = 8192;
constexpr SplitRule kNarrowSplits{512, 64}, kWideSplits{1024, 512};

// Whether the prefill kernel's short splits beat the decode kernel's few.
bool PrefersShortSplits(const AttentionJob& job) { return job.split_rule.short_splits >= 16; }

// No rule if no sequence of the call can be split, whatever its index arrays hold. Ragged
// keys never are: they belong to prompts.
SplitRule RuleFor(const AttentionParams& p, SplitRule rule) {
  if (!IsBatchInvariant()) rule.short_splits = kMaxSequenceSplits / p.num_sequences;
  const bool may_split = p.table.paged && rule.MaySplit(MostKeys(p.table, 1), p.least_tokens);
  return may_split ? rule : SplitRule{};
}

template <DType kType, int kDim>
void RunNarrow(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  const bool fp8 = IsFp8(p.kv_dtype);
  // Inline RoPE passes through registers, and `wgmma` reads keys from shared memory.
  const bool portable =
      !PropertiesOf(stream.device).has_wgmma || p.rotation.dim > 0 || (fp8 && p.bias);
  // Hopper's instance for a bias does not split.
  if (portable || !p.bias) job.split_rule = RuleFor(p, kNarrowSplits);
  job.max_decode_tokens = Max(kMaxDecodeRows / job.group.value, 1);
  // Over half as many rows get few splits there. Hopper's prefill is faster as soon as it splits.
  const int widest = p.mask.window > 0 ? p.mask.window : kMaxCount;
  if (!portable && !fp8 && job.split_rule.MaySplit(widest, 1)) {
    SplitRule rule = job.split_rule;
    if (rule.short_splits < kLeastUnitSplits * p.num_kv_heads) rule.short_splits = 0;
    job.max_decode_keys = rule.LeastSplitKeys() - 1;
    job.max_long_decode_tokens = Max(kMaxDecodeRows / 2 / job.group.value, 1);
  }
  if (TakesDecodeKernel(job, p.q_indptr ? Min(p.num_tokens, p.most_tokens) : 1,
                        MostKeys(p.table, 1)))
    return decode::Launch<kType, kDim>(job, stream);
  if (portable) return sm80::Launch<kType, kDim>(job, stream);
  if (kDim == 256 && p.qk_dim <= 192 && p.v_dim <= 128 && !p.bias && !fp8)
    return sm90::Launch<kType, 192>(job, stream);
  sm90::Launch<kType, kDim>(job, stream);
}

template <DType kType, int kDim>
void RunWide(AttentionJob job, Stream stream) {
  constexpr bool kMla = kDim > kMaxHeadDim;
  const AttentionParams& p = job.params;
  if (!PropertiesOf(stream.device).has_wgmma || IsFp8(p.kv_dtype) || p.rotation.dim > 0 ||
      (kMla && (!job.values_are_keys || p.bias))) {
    job.max_decode_tokens = kMaxCount;
    return decode::Launch<kType, kDim>(job, stream);
  }
  // Hopper's kernel decodes wide heads on `wgmma`, which a sequence must get in any batch.
  job.max_decode_tokens = kMaxDecodeRows / job.group.value;
  job.split_rule = RuleFor(p, kWideSplits);
  if (kMla)
    job.max_decode_keys = PrefersShortSplits(job) ? kMaxMlaDecodeKeys / 8 : kMaxMlaDecodeKeys;
  sm90::Launch<kType, kDim>(job, stream);
}

template <DType kType>
void RunTyped(const AttentionJob& job, Stream stream) {
  const int dim = Max(job.params.qk_dim, job.params.v_dim);
  if (dim <= 64) return RunNarrow<kType, 64>(job, stream);
  if (dim <= 128) return RunNarrow<kType, 128>(job, stream);
  if (dim <= kMaxNarrowDim) return RunNarrow<kType, kMaxNarrowDim>(job, stream);
  if (dim <= kMaxHeadDim && (!job.values_are_keys || job.params.bias))
    return RunWide<kType, kMaxHeadDim>(job, stream);
  RunWide<kType, kMaxLatentKeyDim>(job, stream);
}

}  // namespace

void Run(const AttentionParams& params, Stream stream) {
  if (params.num_tokens == 0 || params.num_sequences == 0 || params.num_qo_heads == 0) return;
  DeviceScope scope(stream.device);
  AttentionJob job{params, ScoreRule::Of(params), Divisor::Of(params.GroupSize()),
                   Fp8Format::Of(params.kv_dtype, params.dtype)};
  Rotation& rotation = job.params.rotation;
  if (rotation.dim > 0)
    rotation.turns = DeviceTurns(rotation.turns, rotation.dim / 2, stream.device);
  if (params.dtype == DType::kFloat32) return LaunchFloat32(job, stream);
  if (params.dtype == DType::kFloat16) return RunTyped<DType::kFloat16>(job, stream);
  RunTyped<DType::kBFloat16>(job, stream);
}

}  // namespace ropewalk::cuda
