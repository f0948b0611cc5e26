// Rotates, copies and stores new tokens in one pass.
#include <cuda_fp8.h>

#include <optional>
#include <utility>

#include "ropewalk/core/mask.h"
#include "ropewalk/cuda/primitives/divisor.h"
#include "ropewalk/cuda/primitives/rotation.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/memory.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWideVector = 8;

// A thread takes one block of pairs of one token, through `heads_per_thread` heads. Heads are
// numbered through q, k and v.
struct RopeJob {
  RopeParams params;
  int32_t q_end, k_end, v_end;
  int32_t heads_per_thread;
  Divisor blocks_per_head;
  Divisor threads_per_token;
  int32_t first_token, end_token;
};

template <class T, int kWidth>
struct Block {
  Vector<T, kWidth> first, second;
};

// Not through the read-only cache: under PDL the previous kernel still writes after this one
// starts.
template <class V, class T>
__device__ __forceinline__ V Load(const T* source) {
  return *reinterpret_cast<const V*>(source);
}

template <bool kEvictFirst, class V, class T>
__device__ __forceinline__ void Store(T* target, const V& vector) {
  if constexpr (kEvictFirst) {
#pragma unroll
    for (int i = 0; i < static_cast<int>(sizeof(V) / 16); ++i)
      __stcs(reinterpret_cast<uint4*>(target) + i, reinterpret_cast<const uint4*>(&vector)[i]);
  } else {
    *reinterpret_cast<V*>(target) = vector;
  }
}

template <class Stored, int kWidth>
__device__ __forceinline__ void ReadTurns(const RopeParams& p, int64_t position, int pair,
                                          Turn (&turns)[kWidth]) {
  const Stored* row =
      static_cast<const Stored*>(p.angles.data) + position * p.angles.row_stride + pair;
  const auto cos = Load<Vector<Stored, kWidth>>(row);
  const auto sin = Load<Vector<Stored, kWidth>>(row + p.rotation.dim / 2);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    turns[i] = {static_cast<float>(cos[i]), static_cast<float>(sin[i])};
}

template <class T, int kWidth>
__device__ __forceinline__ void FindTurns(const RopeParams& p, int64_t position, int pair,
                                          Turn (&turns)[kWidth]) {
  if (!p.angles.data) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      turns[i] = Turn::At(PhaseStep(p.rotation.turns[pair + i]), position, p.rotation.magnitude);
    }
  } else if (p.angles.dtype == DType::kFloat32) {
    ReadTurns<float>(p, position, pair, turns);
  } else {
    ReadTurns<T>(p, position, pair, turns);
  }
}

template <class T, int kWidth>
__device__ __forceinline__ void StoreInCache(void* pages, int64_t offset,
                                             const Vector<T, kWidth>& values, DType dtype,
                                             float scale) {
  if (dtype != DType::kFloat8E4M3) {
    *reinterpret_cast<Vector<T, kWidth>*>(static_cast<T*>(pages) + offset) = values;
    return;
  }
  Vector<uint8_t, kWidth> bytes;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    bytes[i] =
        __nv_cvt_float_to_fp8(static_cast<float>(values[i]) / scale, __NV_SATFINITE, __NV_E4M3);
  }
  *reinterpret_cast<Vector<uint8_t, kWidth>*>(static_cast<uint8_t*>(pages) + offset) = bytes;
}

template <class T, int kWidth, bool kEvictFirst = false>
__global__ void __launch_bounds__(kThreads) RopeKernel(const __grid_constant__ RopeJob job) {
  using Features = Vector<T, kWidth>;
  const RopeParams& p = job.params;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int token = job.first_token + job.threads_per_token.Quotient(thread);
  const int within_token = job.threads_per_token.Remainder(thread);
  const int block = job.blocks_per_head.Remainder(within_token);
  const int first_head = job.blocks_per_head.Quotient(within_token) * job.heads_per_thread;
  const int end_head = min(first_head + job.heads_per_thread, job.v_end);
  const BlockFeatures at = FeaturesOfBlock<kWidth>(p.rotation, block);
  const bool has_second = at.second < p.head_dim;

  const auto offset_of = [&](int head, const auto& q, const auto& k, const auto& v) {
    const auto& rows = head < job.q_end ? q : head < job.k_end ? k : v;
    return std::pair(rows.data, rows.Offset(token, head - (head < job.q_end   ? 0
                                                           : head < job.k_end ? job.q_end
                                                                              : job.k_end)));
  };
  const auto source_of = [&](int head) {
    const auto [data, offset] = offset_of(head, p.q, p.k, p.v);
    return static_cast<const T*>(data) + offset;
  };
  const auto load = [&](const T* source) {
    Block<T, kWidth> values;
    values.first = Load<Features>(source + at.first);
    values.second = Load<Features>(source + (has_second ? at.second : at.first));
    return values;
  };

  const T* source = source_of(first_head);
  // Attention follows a cache write, and can schedule while both kernels before it still run.
  if (p.cache.k) ptx::PdlTrigger();
  if (token >= job.end_token) return;
  Block<T, kWidth> next;
  const auto begin = [&] {
    ptx::PdlWaitAndTrigger();
    next = load(source);
  };
  // The angles are found before the PDL wait if they can be, and otherwise while the data travels.
  if (!p.constant_indices) begin();
  const TokenPlace place = PlaceOf(p, token);
  const bool turning = place.rotated && 2 * kWidth * block < p.rotation.dim;
  Turn turns[kWidth];
  if (turning && first_head < job.k_end) FindTurns<T>(p, place.position, block * kWidth, turns);
  if (p.constant_indices) begin();

#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    Block<T, kWidth> values = next;
    const T* origin = source;
    if (head + 1 < end_head) next = load(source = source_of(head + 1));
    const bool is_value = head >= job.k_end;
    const bool changed = turning && !is_value;
    if (changed) RotateBlock(values.first, values.second, turns, p.rotation.interleaved);

    const auto [out, offset] = offset_of(head, p.q_out, p.k_out, p.v_out);
    T* target = static_cast<T*>(out) + offset;
    if (out && (changed || target != origin)) {
      Store<kEvictFirst>(target + at.first, values.first);
      if (has_second) Store<kEvictFirst>(target + at.second, values.second);
    }
    const Pages<void>& pages = is_value ? p.cache.v : p.cache.k;
    if (place.stored && head >= job.q_end && pages) {
      const int64_t row = pages.Offset(place.slot.page, head - (is_value ? job.k_end : job.q_end),
                                       place.slot.index);
      const float scale = is_value ? p.cache.v_scale : p.cache.k_scale;
      StoreInCache(pages.data, row + at.first, values.first, p.cache.dtype, scale);
      if (has_second)
        StoreInCache(pages.data, row + at.second, values.second, p.cache.dtype, scale);
    }
  }
}

struct LengthJob {
  RopeParams params;
  double* turns;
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
    highest = Max<long long>(highest, ClampPosition(PlaceOf(p, token).position));
  }
  atomicMax(&shared_highest, highest);
  __syncthreads();
  for (int pair = threadIdx.x; pair < p.rotation.dim / 2; pair += kThreads) {
    job.turns[pair] = TurnsAtLength(p.rotation, p.length_rule, pair, shared_highest + 1);
  }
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
  return address_bits % 16 == 0 && size_bits % kWideVector == 0;
}

}  // namespace

void Run(const RopeParams& params, Stream stream) {
  RopeJob job{params};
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
      const LengthJob by_length{p, scratch.emplace(stream).header()->turns};
      Kernel(TurnsByLengthKernel, stream, kThreads).Launch(1, &by_length, p.overlap_launch);
      p.rotation.turns = by_length.turns;
      p.constant_indices = false;
    }
  }

  const bool wide = AllowsWideVectors(p);
  // Results that outgrow L2 cannot stay there for the next kernel, so they may as well leave first.
  const bool outgrows_l2 = int64_t{p.num_tokens} * job.v_end * p.head_dim * ByteSize(p.dtype) >
                           PropertiesOf(stream.device).l2_bytes;
  void (*function)(RopeJob) = nullptr;
  VisitElement(p.dtype, [&]<class T>(T) {
    function = !wide                       ? RopeKernel<T, 1>
               : outgrows_l2 && p.in_place ? RopeKernel<T, kWideVector, true>
                                           : RopeKernel<T, kWideVector>;
  });
  const Kernel kernel(function, stream, kThreads);
  const int blocks_per_head = CeilDiv(p.head_dim, wide ? 2 * kWideVector : 2);
  // Once the GPU is full, a thread saves work by using its angles for several heads.
  const int64_t threads = int64_t{p.num_tokens} * job.v_end * blocks_per_head;
  const int resident = kernel.ResidentBlocks() * kThreads;
  job.heads_per_thread = threads > 2 * resident ? 4 : threads > resident ? 2 : 1;
  job.blocks_per_head = Divisor::Of(blocks_per_head);
  job.threads_per_token = Divisor::Of(blocks_per_head * CeilDiv(job.v_end, job.heads_per_thread));
  const int tokens_per_launch = Max(1, kMaxCount / job.threads_per_token.value);
  for (; job.end_token < p.num_tokens; job.first_token = job.end_token) {
    const int tokens = Min(tokens_per_launch, p.num_tokens - job.first_token);
    job.end_token = job.first_token + tokens;
    kernel.Launch(CeilDiv(tokens * job.threads_per_token.value, kThreads), &job, p.overlap_launch);
  }
}

}  // namespace ropewalk::cuda
