// Hopper's Tensor Memory Accelerator (TMA), on boxes of matrices and of five-dimensional tensors.
// The middle coordinate of the latter is always 0.
#pragma once

#include <cuda.h>

#include "ropewalk/cuda/ptx/sync.cuh"

namespace ropewalk::cuda::ptx {

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How long L2 should keep what a copy reads: the policies "evict normally" and "evict first".
enum class CacheHint : uint64_t {
  kEvictNormal = 0x1000000000000000,
  kEvictFirst = 0x12f0000000000000
};

__device__ __forceinline__ void TmaPrefetch(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, 0, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

// What lies outside the tensor arrives as zeros. On sm_120, `shared::cluster` would be a system
// call.
__device__ __forceinline__ void TmaLoad(uint32_t target, const CUtensorMap& map, int4 at,
                                        Barrier& done, CacheHint cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, 0, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.Address()),
      "l"(static_cast<uint64_t>(cache_hint))
      : "memory");
}

// The same for a matrix.
__device__ __forceinline__ void TmaLoad(uint32_t target, const CUtensorMap& map, int column,
                                        int row, Barrier& done, CacheHint cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(done.Address()), "l"(static_cast<uint64_t>(cache_hint))
      : "memory");
}

// The same, to the same place in both blocks of a cluster of two.
__device__ __forceinline__ void TmaLoadMulticast(uint32_t target, const CUtensorMap& map, int4 at,
                                                 Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3, 0, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.Address()), "h"(uint16_t{3})
      : "memory");
}

__device__ __forceinline__ void TmaLoadMulticast(uint32_t target, const CUtensorMap& map,
                                                 int column, int row, Barrier& done,
                                                 CacheHint cache_hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(done.Address()), "h"(uint16_t{3}),
      "l"(static_cast<uint64_t>(cache_hint))
      : "memory");
}

__device__ __forceinline__ void TmaStore(const CUtensorMap& map, int4 at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, 0, %3, %4}], "
      "[%5];\ncp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source)
      : "memory");
}

// Returns when this thread's TmaStore calls have read their sources.
__device__ __forceinline__ void TmaStoreWaitRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace ropewalk::cuda::ptx
