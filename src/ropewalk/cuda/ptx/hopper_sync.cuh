// Hopper's barriers, tensor copies and register reallocation.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ropewalk/cuda/ptx/memory.cuh"

namespace ropewalk::cuda::ptx {

// The same shared-memory address in another block of the cluster.
__device__ __forceinline__ uint32_t InBlock(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Orders the set-up of barriers, and no other memory.
__device__ __forceinline__ void SyncCluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of a whole warp.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// Lives in shared memory. A phase ends when all arrivals and all announced bytes are in.
class Barrier {
 public:
  __device__ __forceinline__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(Address()), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Address()) : "memory");
  }
  // Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ __forceinline__ void ArriveAt(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(InBlock(Address(), rank)) : "memory");
  }
  // Writes a word in block `rank`, and counts its 4 bytes at this barrier's twin there.
  __device__ __forceinline__ void Send(int rank, const uint32_t* target, uint32_t word) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(InBlock(SharedAddress(target), rank)), "r"(word), "r"(InBlock(Address(), rank)) : "memory");
  }
  __device__ __forceinline__ void ArriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Address()), "r"(bytes) : "memory");
  }
  __device__ __forceinline__ void Wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(Address()), "r"(parity) : "memory");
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

// Shows this thread's ordinary shared-memory writes to the tensor cores and the copy engine.
__device__ __forceinline__ void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies one box of a four-dimensional tensor. What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void CopyBox(uint32_t target, const CUtensorMap& map, int x, int y, int z, int w, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(done.Address()) : "memory");
}

// The same, to the same place in both blocks of a cluster of two.
__device__ __forceinline__ void CopyBoxToPair(uint32_t target, const CUtensorMap& map, int x, int y, int z, int w, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(done.Address()), "h"(uint16_t{3}) : "memory");
}

template <int kCount>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace ropewalk::cuda::ptx
