// Barriers within a thread block, and on Hopper within a cluster.
#pragma once

#include <cstdint>

#include "ropewalk/cuda/ptx/memory.cuh"

namespace ropewalk::cuda::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHopper = true;
#else
inline constexpr bool kHopper = false;
#endif

// The same shared-memory address in another block of the cluster.
__device__ __forceinline__ uint32_t InBlock(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The two halves of a cluster barrier that also orders shared memory. Exited threads count as
// arrived.
__device__ __forceinline__ void ArriveCluster() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
}
__device__ __forceinline__ void WaitCluster() {
  if constexpr (kHopper) asm volatile("barrier.cluster.wait;" ::: "memory");
}
// These two order the set-up of barriers, and no other memory.
__device__ __forceinline__ void ArriveClusterAfterInit() {
  if constexpr (kHopper)
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                     : "memory");
}
__device__ __forceinline__ void SyncCluster() {
  ArriveClusterAfterInit();
  WaitCluster();
}
// For a thread that has only read, and has used what it read.
__device__ __forceinline__ void ArriveClusterRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Reads the shared memory of block `rank` of the cluster.
__device__ __forceinline__ float4 LoadFromBlock(uint32_t address, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(InBlock(address, rank))
               : "memory");
  return v;
}

// True in one lane of a whole warp.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// Lives in shared memory. A phase ends when all arrivals and all announced bytes are in.
class Barrier {
 public:
  __device__ __forceinline__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(Address()), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(Address())
                 : "memory");
  }
  // Holds the phase open until this thread's CopyAsync calls have landed.
  __device__ __forceinline__ void AwaitCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(Address()) : "memory");
  }
  // Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ __forceinline__ void ArriveAt(int rank) {
    if constexpr (kHopper)
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(Address(), rank))
                   : "memory");
  }
  // Writes a word in block `rank`, and counts its 4 bytes at this barrier's twin there.
  __device__ __forceinline__ void Send(int rank, const uint32_t* target, uint32_t word) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            InBlock(SharedAddress(target), rank)),
        "r"(word), "r"(InBlock(Address(), rank))
        : "memory");
  }
  // Before Hopper, `bytes` must be 0.
  __device__ __forceinline__ void ArriveExpecting(uint32_t bytes) {
    if constexpr (kHopper) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(Address()), "r"(bytes)
                   : "memory");
    } else {
      Arrive();
    }
  }
  __device__ __forceinline__ void Wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        // This test never suspends the warp, which would take issue slots from those at work.
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n@!done nanosleep.u32 32;\n"
#endif
        "@!done bra again;\n}" ::"r"(Address()),
        "r"(parity)
        : "memory");
  }
  // Whether the phase ends within about `clocks`.
  __device__ __forceinline__ bool EndsSoon(uint32_t parity, uint32_t clocks) {
    uint32_t done;
    const uint32_t start = clock();
    do {
      asm volatile(
          "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, "
          "p;\n}"
          : "=r"(done)
          : "r"(Address()), "r"(parity)
          : "memory");
    } while (!done && static_cast<uint32_t>(clock()) - start < clocks);
    return done;
  }
  __device__ __forceinline__ uint32_t Address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

__device__ __forceinline__ void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Shows this thread's ordinary shared-memory writes to `wgmma` and TMA.
__device__ __forceinline__ void FenceAsyncProxy() {
  if constexpr (kHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace ropewalk::cuda::ptx
