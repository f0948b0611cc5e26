// Picks the kernels for an attention call.
#include <utility>

#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/memory.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda {
namespace {

// Sequences of up to this many packed rows are bound by memory, and take the decode kernel.
constexpr int kMaxDecodeRows = 32;
// One worker combines all splits of its unit, which is slow for many splits as wide as MLA's.
constexpr int kMaxMlaDecodeKeys = 8192;

// The host sees no lengths, so it launches both kernels, the likelier first.
template <DType kType, int kDim>
void RunBoth(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  auto* primary = decode::Launch<kType, kDim>;
  auto* secondary = sm80::Launch<kType, kDim>;
  if (!TakesDecodeKernel(job, CeilDiv(p.num_tokens, p.num_sequences)))
    std::swap(primary, secondary);
  // No other thread's kernel may come between the two.
  const Scratch held(stream);
  primary(job, stream);
  job.is_secondary = true;
  secondary(job, stream);
}

// Inline RoPE and FP8 keys must pass through registers, and `wgmma` reads keys from shared memory.
bool TakesHopperKernel(const AttentionParams& p, Stream stream) {
  return UsesHopperPath(stream.device) && p.kv_dtype == p.dtype && p.rotation.dim == 0;
}

template <DType kType, int kDim>
void RunNarrow(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  job.max_decode_tokens = Max(kMaxDecodeRows / job.group.value, 1);
  if (TakesDecodeKernel(job, p.q_indptr ? Min(p.num_tokens, p.most_tokens) : 1))
    return decode::Launch<kType, kDim>(job, stream);
  if (TakesHopperKernel(p, stream)) {
    if (kDim == 256 && p.qk_dim <= 192 && p.v_dim <= 128 && !p.bias)
      return sm90::Launch<kType, 192>(job, stream);
    return sm90::Launch<kType, kDim>(job, stream);
  }
  if (!TakesDecodeKernel(job, p.least_tokens)) return sm80::Launch<kType, kDim>(job, stream);
  RunBoth<kType, kDim>(job, stream);
}

template <DType kType, int kDim>
void RunWide(AttentionJob job, Stream stream) {
  constexpr bool kMla = kDim > kMaxHeadDim;
  const AttentionParams& p = job.params;
  if (!TakesHopperKernel(p, stream) || (kMla && (!job.values_are_keys || p.bias))) {
    job.max_decode_tokens = kMaxCount;
    return decode::Launch<kType, kDim>(job, stream);
  }
  // Hopper's kernel decodes wide heads on `wgmma`, which a sequence must get in any batch.
  job.max_decode_tokens = kMaxDecodeRows / job.group.value;
  if (kMla) job.max_decode_keys = kMaxMlaDecodeKeys;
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
