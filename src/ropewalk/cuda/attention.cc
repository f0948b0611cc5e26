// Picks the kernels for an attention call.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/scratch.h"

namespace ropewalk::cuda {
namespace {

bool UsesHopperKernels(int device) {
  static const std::string path = std::getenv("ROPEWALK_CUDA_PATH") ? std::getenv("ROPEWALK_CUDA_PATH") : "";
  if (!path.empty() && path != "sm80" && path != "sm90") {
    throw std::invalid_argument("ROPEWALK_CUDA_PATH is \"" + path + "\"; expected sm80 or sm90");
  }
  return path != "sm80" && CardOf(device).major == 9;
}

template <DType kType, int kDim>
void RunPrefill(const AttentionJob& job, Stream stream) {
  const AttentionParams& p = job.params;
  if constexpr (kDim <= kMaxHeadDim) {
    if (!UsesHopperKernels(stream.device) || p.kv_dtype != p.dtype || p.rotation.dim > 0) {
      return sm80::LaunchPrefill<kType, kDim>(job, stream);
    }
    if (kDim == 256 && p.qk_dim <= 192 && p.v_dim <= 128) return sm90::LaunchPrefill<kType, 192>(job, stream);
    sm90::LaunchPrefill<kType, kDim>(job, stream);
  }
}

// The host sees no lengths, so it launches each kernel that could have work, the likelier first.
template <DType kType, int kDim>
void RunPadded(AttentionJob job, Stream stream) {
  const AttentionParams& p = job.params;
  if (!p.q_indptr || TakesSplitKernel(job, p.num_tokens)) return sm80::LaunchSplit<kType, kDim>(job, stream);
  if (TakesSplitKernel(job, CeilDiv(p.num_tokens, p.num_entries))) {
    sm80::LaunchSplit<kType, kDim>(job, stream);
    if (Tune("NOFOLLOW", 0)) return;
    job.role = p.num_tokens <= p.num_entries ? Role::kIdleFollower : Role::kFollower;
    RunPrefill<kType, kDim>(job, stream);
  } else {
    RunPrefill<kType, kDim>(job, stream);
    job.role = p.num_entries == 1 ? Role::kIdleFollower : Role::kFollower;
    if (Tune("NOFOLLOW", 0)) return;
    sm80::LaunchSplit<kType, kDim>(job, stream);
  }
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
  if (rotation.dim > 0) rotation.turns = DeviceTurns(rotation.turns, rotation.dim / 2, stream.device);
  if (params.dtype == DType::kFloat32) return LaunchFloat32(job, stream);
  if (params.dtype == DType::kFloat16) return RunTyped<DType::kFloat16>(job, stream);
  RunTyped<DType::kBFloat16>(job, stream);
}

}  // namespace ropewalk::cuda
