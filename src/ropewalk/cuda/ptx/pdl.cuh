// Programmatic dependent launch (PDL): a kernel may start while the one before it still runs.
#pragma once

namespace ropewalk::cuda::ptx {

// Returns once the previous kernel has ended and its writes are visible.
__device__ __forceinline__ void PdlWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void PdlTrigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Empties L1 of what was read while the previous kernel could still write.
__device__ __forceinline__ void ForgetCachedReads() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// What a kernel calls before it first touches its tensors. In this order, waiting kernels do not
// pile up on the GPU.
__device__ __forceinline__ void PdlWaitAndTrigger() {
  PdlWait();
  PdlTrigger();
}

}  // namespace ropewalk::cuda::ptx
