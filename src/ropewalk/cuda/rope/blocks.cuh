// What the RoPE kernels share. A thread takes one block of pairs of one token, through several
// heads.
#pragma once

#include <cuda_fp8.h>

#include <utility>

#include "ropewalk/core/rope_params.h"
#include "ropewalk/cuda/primitives/divisor.h"
#include "ropewalk/cuda/primitives/rotation.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"

namespace ropewalk::cuda::rope {

inline constexpr int kThreads = 128;

// Heads are numbered through q, k and v.
struct Job {
  int32_t q_end, k_end, v_end;
  int32_t heads_per_thread;
  Divisor threads_per_head;
  Divisor threads_per_token;
  int32_t first_token, end_token;
  RopeParams params;
  int32_t blocks_per_head;
  const float* magnitude;  // replaces the rotation's, where it depends on the positions
};

struct Work {
  int token, block, first_head, end_head;
};

__device__ __forceinline__ Work WorkOf(const Job& job) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int within_token = job.threads_per_token.Remainder(thread);
  const int first_head = job.threads_per_head.Quotient(within_token) * job.heads_per_thread;
  return {job.first_token + job.threads_per_token.Quotient(thread),
          job.threads_per_head.Remainder(within_token), first_head,
          min(first_head + job.heads_per_thread, job.v_end)};
}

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
                                          float magnitude, Turn (&turns)[kWidth]) {
  if (!p.angles.data) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      turns[i] = Turn::At(PhaseStep(p.rotation.turns[pair + i]), position, magnitude);
    }
  } else if (p.angles.dtype == DType::kFloat32) {
    ReadTurns<float>(p, position, pair, turns);
  } else {
    ReadTurns<T>(p, position, pair, turns);
  }
}

// The tensor that holds a head, and where the head lies in it.
template <class Data>
__device__ __forceinline__ std::pair<Data*, int64_t> Find(const Job& job, int token, int head,
                                                          const Rows<Data>& q, const Rows<Data>& k,
                                                          const Rows<Data>& v) {
  const auto& rows = head < job.q_end ? q : head < job.k_end ? k : v;
  const int first = head < job.q_end ? 0 : head < job.k_end ? job.q_end : job.k_end;
  return {rows.data, rows.Offset(token, head - first)};
}

template <class T>
__device__ __forceinline__ const T* SourceOf(const Job& job, int token, int head) {
  const auto [data, offset] = Find(job, token, head, job.params.q, job.params.k, job.params.v);
  return static_cast<const T*>(data) + offset;
}

// A head may end after a block's first vector, which is then loaded twice.
template <int kWidth, class T>
__device__ __forceinline__ Block<T, kWidth> LoadBlock(const T* row, BlockFeatures at,
                                                      int head_dim) {
  return {Load<Vector<T, kWidth>>(row + at.first),
          Load<Vector<T, kWidth>>(row + (at.second < head_dim ? at.second : at.first))};
}

template <bool kGeneral, class T, int kWidth>
__device__ __forceinline__ void StoreInCache(void* pages, int64_t offset,
                                             const Vector<T, kWidth>& values, DType dtype,
                                             float scale) {
  if (!IsFp8(dtype)) {
    *reinterpret_cast<Vector<T, kWidth>*>(static_cast<T*>(pages) + offset) = values;
    return;
  }
  Vector<uint8_t, kWidth> bytes;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float value = static_cast<float>(values[i]) / scale;
    bytes[i] = kGeneral && dtype == DType::kFloat8E5M2
                   ? __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2)
                   : __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  }
  *reinterpret_cast<Vector<uint8_t, kWidth>*>(static_cast<uint8_t*>(pages) + offset) = bytes;
}

// To the output and the cache. `current` is a row that holds these values already, if one does.
template <bool kGeneral, bool kEvictFirst, class T, int kWidth>
__device__ __forceinline__ void StoreBlock(const Job& job, int token, int head,
                                           const TokenPlace& place, BlockFeatures at,
                                           const Block<T, kWidth>& values, const T* current) {
  const RopeParams& p = job.params;
  const bool has_second = at.second < p.head_dim, is_value = head >= job.k_end;
  const auto [out, offset] = Find(job, token, head, p.q_out, p.k_out, p.v_out);
  T* target = static_cast<T*>(out) + offset;
  if (out && target != current) {
    Store<kEvictFirst>(target + at.first, values.first);
    if (has_second) Store<kEvictFirst>(target + at.second, values.second);
  }
  const Pages<void>& pages = is_value ? p.cache.v : p.cache.k;
  if (!place.stored || head < job.q_end || !pages) return;
  const int kv_head = head - (is_value ? job.k_end : job.q_end);
  const int64_t row = pages.Offset(place.slot.page, kv_head, place.slot.index);
  float scale = is_value ? p.cache.v_scale : p.cache.k_scale;
  if constexpr (kGeneral) scale *= (is_value ? p.cache.v_scales : p.cache.k_scales)[kv_head];
  StoreInCache<kGeneral>(pages.data, row + at.first, values.first, p.cache.dtype, scale);
  if (has_second)
    StoreInCache<kGeneral>(pages.data, row + at.second, values.second, p.cache.dtype, scale);
}

}  // namespace ropewalk::cuda::rope
