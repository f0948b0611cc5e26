// Picks the kernels for an attention call.
#include <utility>

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/scratch.h"

namespace ropewalk::cuda {
namespace {

// Entries of up to this many packed rows are bound by memory, and have their keys split across the
// card.
constexpr int kMaxSplitRows = 32;
// One crew folds all pieces of its unit, which is slow for many pieces as wide as MLA's.
constexpr int kMaxLatentSplitKeys = 8192;

// The host sees no lengths, so it launches both kernels, the likelier first.
template <DType kType, int kDim>
void RunBoth(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  auto* leader = split::Launch<kType, kDim>;
  auto* follower = sm80::Launch<kType, kDim>;
  if (!TakesSplitKernel(job, CeilDiv(p.num_tokens, p.num_entries))) std::swap(leader, follower);
  // No other thread's kernel may come between the two.
  const Scratch held(stream);
  leader(job, stream);
  job.follows = true;
  follower(job, stream);
}

template <DType kType, int kDim>
void RunPadded(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  // Inline RoPE and FP8 must pass through registers, which Hopper's products do not read keys from.
  const bool hopper = UsesHopperPath(stream.device) && p.kv_dtype == p.dtype && p.rotation.dim == 0;
  job.max_split_tokens = kMaxSplitRows / job.group.value;
  if (kDim <= kMaxHeadDim) {
    job.max_split_tokens = Max(job.max_split_tokens, 1);
  } else if (!hopper) {
    job.max_split_tokens = kMaxCount;
  }
  // Hopper's kernel has products of its own for MLA, which an entry must meet in any batch.
  if (hopper && kDim > kMaxHeadDim) {
    job.max_split_keys = kMaxLatentSplitKeys;
    return sm90::Launch<kType, kDim>(job, stream);
  }
  if (TakesSplitKernel(job, p.q_indptr ? p.num_tokens : 1))
    return split::Launch<kType, kDim>(job, stream);
  if (hopper && kDim == 256 && p.qk_dim <= 192 && p.v_dim <= 128)
    return sm90::Launch<kType, 192>(job, stream);
  if (hopper) return sm90::Launch<kType, kDim>(job, stream);
  if constexpr (kDim <= kMaxHeadDim) RunBoth<kType, kDim>(job, stream);
}

template <DType kType>
void RunTyped(const AttentionJob& job, Stream stream) {
  const int dim = Max(job.params.qk_dim, job.params.v_dim);
  if (dim <= 64) return RunPadded<kType, 64>(job, stream);
  if (dim <= 128) return RunPadded<kType, 128>(job, stream);
  if (dim <= kMaxHeadDim) return RunPadded<kType, kMaxHeadDim>(job, stream);
  RunPadded<kType, kMaxLatentKeyDim>(job, stream);
}

}  // namespace

void Run(const AttentionParams& params, Stream stream) {
  if (params.num_tokens == 0 || params.num_entries == 0 || params.num_qo_heads == 0) return;
  DeviceScope scope(stream.device);
  AttentionJob job{params, ScoreRule::Of(params), Divisor::Of(params.GroupSize())};
  Rotation& rotation = job.params.rotation;
  if (rotation.dim > 0)
    rotation.turns = DeviceTurns(rotation.turns, rotation.dim / 2, stream.device);
  if (params.dtype == DType::kFloat32) return LaunchFloat32(job, stream);
  if (params.dtype == DType::kFloat16) return RunTyped<DType::kFloat16>(job, stream);
  RunTyped<DType::kBFloat16>(job, stream);
}

}  // namespace ropewalk::cuda
