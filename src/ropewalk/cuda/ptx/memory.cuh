// Loads, stores and asynchronous copies. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cstdint>

namespace ropewalk::cuda::ptx {

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// If `wanted`, copies 16 or 8 bytes, or writes zeros without reading when `present` is 0. Both are
// words, since a masked bit takes fewer instructions than a bool.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source, uint32_t present = 1,
                                          uint32_t wanted = 1) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{\n.reg .pred p, q;\nsetp.eq.b32 p, %2, 0;\nsetp.ne.b32 q, %3, 0;\n"
        "@q cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;\n}" ::"r"(target),
        "l"(source), "r"(present), "r"(wanted)
        : "memory");
  } else {
    asm volatile(
        "{\n.reg .pred p, q;\nsetp.eq.b32 p, %2, 0;\nsetp.ne.b32 q, %3, 0;\n"
        "@q cp.async.ca.shared.global [%0], [%1], 8, p;\n}" ::"r"(target),
        "l"(source), "r"(present), "r"(wanted)
        : "memory");
  }
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPendingGroups>
__device__ __forceinline__ void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

__device__ __forceinline__ void PrefetchL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void PrefetchL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the row addresses of matrix i.
__device__ __forceinline__ void LoadMatrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void StoreMatrices(uint32_t address, const uint32_t (&r)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = __shfl_sync(~0u, address, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(word), "r"(r[i]) : "memory");
  }
#endif
}

template <class T>
__device__ __forceinline__ T& Shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// 16 bytes that L1 need not keep, or zeros.
__device__ __forceinline__ uint4 LoadOnceIf(bool wanted, const void* address) {
  uint4 v{};
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int{wanted}));
  return v;
}

// Global stores under a predicate, where the compiler would branch.
__device__ __forceinline__ void StoreIf(bool wanted, void* address, uint4 v) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::
          "l"(address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int{wanted}));
}

__device__ __forceinline__ void StoreIf(bool wanted, void* address, uint16_t v) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.b16 [%0], %1;\n}" ::"l"(address),
      "h"(v), "r"(int{wanted}));
}

// Between a thread's data and the count that announces it, on both sides.
__device__ __forceinline__ void FenceAcrossBlocks() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// For words that another block reads or writes during the kernel.
__device__ __forceinline__ uint32_t LoadRelaxed(const uint32_t* address) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

__device__ __forceinline__ void StoreRelaxed(float4* address, float4 v) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

}  // namespace ropewalk::cuda::ptx
