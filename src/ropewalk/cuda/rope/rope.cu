// Rotary position embedding (RoFormer), fused with the cache write. A thread finds the angles of a
// few pairs of one token, and rotates them in several heads. The norm of q and k and the rarer
// options take general_kernel.cuh.
#include <bit>
#include <optional>

#include "ropewalk/core/mask.h"
#include "ropewalk/cuda/rope/general_kernel.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/memory.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda {
namespace {

using namespace rope;

constexpr int kWideVector = 8;

template <class T, int kWidth, bool kEvictFirst = false>
__global__ void __launch_bounds__(kThreads) RopeKernel(const __grid_constant__ Job job) {
  const RopeParams& p = job.params;
  const Work work = WorkOf(job);
  const BlockFeatures at = FeaturesOfBlock<kWidth>(p.rotation, work.block);

  const T* source = SourceOf<T>(job, work.token, work.first_head);
  // Attention follows a cache write, and can schedule while both kernels before it still run.
  if (p.cache.k) ptx::PdlTrigger();
  if (work.token >= job.end_token) return;
  Block<T, kWidth> next;
  const auto begin = [&] {
    ptx::PdlWaitAndTrigger();
    next = LoadBlock<kWidth>(source, at, p.head_dim);
  };
  // The angles are found before the PDL wait if they can be, and otherwise while the data travels.
  if (!p.constant_indices) begin();
  const TokenPlace place = PlaceOf<1>(p, work.token);
  const bool turning = place.rotated && 2 * kWidth * work.block < p.rotation.dim;
  Turn turns[kWidth];
  if (turning && work.first_head < job.k_end) {
    FindTurns<T>(p, place.position, work.block * kWidth, p.rotation.magnitude, turns);
  }
  if (p.constant_indices) begin();

#pragma unroll 1
  for (int head = work.first_head; head < work.end_head; ++head) {
    Block<T, kWidth> values = next;
    const T* origin = source;
    if (head + 1 < work.end_head) {
      source = SourceOf<T>(job, work.token, head + 1);
      next = LoadBlock<kWidth>(source, at, p.head_dim);
    }
    const bool changed = turning && head < job.k_end;
    if (changed) RotateBlock(values.first, values.second, turns, p.rotation.interleaved);
    StoreBlock<false, kEvictFirst>(job, work.token, head, place, at, values,
                                   changed ? nullptr : origin);
  }
}

struct LengthJob {
  RopeParams params;
  ScratchHeader* result;
};

// Picks frequencies by the highest position, which only the device knows.
__global__ void __launch_bounds__(kThreads)
    TurnsByLengthKernel(const __grid_constant__ LengthJob job) {
  const RopeParams& p = job.params;
  __shared__ long long shared_highest;
  if (threadIdx.x == 0) shared_highest = 0;
  __syncthreads();
  ptx::PdlWaitAndTrigger();
  long long highest = 0;
  for (int token = threadIdx.x; token < p.num_tokens; token += kThreads) {
    highest = Max<long long>(highest, ClampPosition(HighestPosition(p, token)));
  }
  atomicMax(&shared_highest, highest);
  __syncthreads();
  for (int pair = threadIdx.x; pair < p.rotation.dim / 2; pair += kThreads) {
    job.result->turns[pair] = TurnsAtLength(p.rotation, p.length_rule, pair, shared_highest + 1);
  }
  if (threadIdx.x == 0)
    job.result->magnitude = MagnitudeAtLength(p.rotation, p.length_rule, shared_highest + 1);
}

bool AllowsWideVectors(const RopeParams& p) {
  uint64_t address_bits = 0;
  uint64_t size_bits = p.head_dim | p.rotation.dim / 2;
  const auto add = [&](const void* data, int64_t strides) {
    address_bits |= reinterpret_cast<uintptr_t>(data);
    if (data) size_bits |= strides;
  };
  for (const auto& rows : {p.q, p.k, p.v}) add(rows.data, rows.token_stride | rows.head_stride);
  for (const auto& rows : {p.q_out, p.k_out, p.v_out})
    add(rows.data, rows.token_stride | rows.head_stride);
  for (const auto& pages : {p.cache.k, p.cache.v})
    add(pages.data, pages.page_stride | pages.head_stride | pages.slot_stride);
  add(p.angles.data, p.angles.row_stride);
  for (const void* weight : {p.norm.q_weight, p.norm.k_weight}) add(weight, 0);
  return address_bits % 16 == 0 && size_bits % kWideVector == 0;
}

bool NeedsGeneralKernel(const Job& job) {
  const RopeParams& p = job.params;
  return p.norm.enabled || p.sections.axes > 1 || p.query_scale || job.magnitude ||
         p.cache.dtype == DType::kFloat8E5M2 || p.cache.k_scales || p.cache.v_scales;
}

}  // namespace

void Run(const RopeParams& params, Stream stream) {
  Job job{.params = params};
  RopeParams& p = job.params;
  job.q_end = p.q ? p.num_qo_heads : 0;
  job.k_end = job.q_end + (p.k ? p.num_kv_heads : 0);
  job.v_end = job.k_end + (p.v ? p.num_kv_heads : 0);
  if (p.num_tokens == 0 || job.v_end == 0 || p.head_dim == 0) return;
  DeviceScope scope(stream.device);

  std::optional<Scratch> scratch;
  if (const int pairs = p.rotation.dim / 2; pairs > 0 && !p.angles.data) {
    p.rotation.turns = DeviceTurns(p.rotation.turns, pairs, stream.device);
    if (p.length_rule.kind == LengthRule::Kind::kSwitch) {
      p.length_rule.long_turns = DeviceTurns(p.length_rule.long_turns, pairs, stream.device);
    }
    if (p.length_rule.kind != LengthRule::Kind::kFixed) {
      const LengthJob by_length{p, scratch.emplace(stream).header()};
      Kernel(TurnsByLengthKernel, stream, kThreads).Launch(1, &by_length, p.overlap_launch);
      p.rotation.turns = by_length.result->turns;
      if (p.length_rule.long_magnitude > 0) job.magnitude = &by_length.result->magnitude;
      p.constant_indices = false;
    }
  }

  const bool general = NeedsGeneralKernel(job);
  const bool wide = AllowsWideVectors(p) && (!general || p.head_dim <= 32 * 2 * kWideVector);
  // Results that outgrow L2 cannot stay there for the next kernel, so they may as well leave first.
  const bool outgrows_l2 = int64_t{p.num_tokens} * job.v_end * p.head_dim * ByteSize(p.dtype) >
                           PropertiesOf(stream.device).l2_bytes;
  void (*function)(Job) = nullptr;
  VisitElement(p.dtype, [&]<class T>(T) {
    function = general ? (wide ? GeneralKernel<T, kWideVector> : GeneralKernel<T, 1>)
               : !wide ? RopeKernel<T, 1>
               : outgrows_l2 && p.in_place ? RopeKernel<T, kWideVector, true>
                                           : RopeKernel<T, kWideVector>;
  });
  const Kernel kernel(function, stream, kThreads);
  job.blocks_per_head = CeilDiv(p.head_dim, wide ? 2 * kWideVector : 2);
  const int threads_per_head =
      general ? static_cast<int>(std::bit_ceil<uint32_t>(Min(job.blocks_per_head, 32)))
              : job.blocks_per_head;
  // Once the GPU is full, a thread saves work by using its angles for several heads.
  const int64_t threads = int64_t{p.num_tokens} * job.v_end * threads_per_head;
  const int resident = kernel.ResidentBlocks() * kThreads;
  job.heads_per_thread = threads > 2 * resident ? 4 : threads > resident ? 2 : 1;
  job.threads_per_head = Divisor::Of(threads_per_head);
  job.threads_per_token = Divisor::Of(threads_per_head * CeilDiv(job.v_end, job.heads_per_thread));
  const int tokens_per_launch = Max(1, kMaxCount / job.threads_per_token.value);
  for (; job.end_token < p.num_tokens; job.first_token = job.end_token) {
    const int tokens = Min(tokens_per_launch, p.num_tokens - job.first_token);
    job.end_token = job.first_token + tokens;
    kernel.Launch(CeilDiv(tokens * job.threads_per_token.value, kThreads), &job, p.overlap_launch);
  }
}

}  // namespace ropewalk::cuda
