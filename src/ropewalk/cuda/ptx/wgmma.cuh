// Hopper's asynchronous warpgroup matrix products, on tiles with the 128-byte swizzle.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ropewalk::cuda::ptx {

// Describes a matrix in shared memory whose groups of 8 rows lie kGroupBytes apart. kPanelBytes
// matters only to a transposed operand wider than one panel.
template <uint32_t kGroupBytes, uint32_t kPanelBytes>
__device__ __forceinline__ uint64_t MatrixDescriptor(uint32_t address, uint32_t byte_offset) {
  constexpr uint64_t kStrideAndSwizzle = uint64_t{kGroupBytes >> 4} << 32 | uint64_t{1} << 62;
  return kStrideAndSwizzle | ((address >> 4 | kPanelBytes >> 4 << 16) + (byte_offset >> 4));
}

// The same for a single panel of 64 features, from `feature` on.
__device__ __forceinline__ uint64_t PanelDescriptor(uint32_t address, int feature) {
  return MatrixDescriptor<1024, 0>(address & 0x3ffff, 2 * feature);
}

// Describes a transposed matrix without swizzle, made of contiguous blocks of 8 x 8. They are
// kDeepBytes apart along the summed side, and kWideBytes along the other.
template <uint32_t kDeepBytes, uint32_t kWideBytes>
__device__ __forceinline__ uint64_t PlainDescriptor(uint32_t address, uint32_t byte_offset) {
  return uint64_t{kWideBytes >> 4} << 32 |
         ((address >> 4 | kDeepBytes >> 4 << 16) + (byte_offset >> 4));
}

// The same, not transposed, for 8 rows. Their blocks may overlap, if only the first rows matter.
__device__ __forceinline__ uint64_t PlainRowsDescriptor(uint32_t address, uint32_t deep_bytes) {
  return (address & 0x3ffff) >> 4 | deep_bytes >> 4 << 16;
}

__device__ __forceinline__ void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPendingGroups>
__device__ __forceinline__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

template <int kCount>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Keeps the compiler from moving uses of these registers across a wait.
template <int kCount>
__device__ __forceinline__ void FenceRegisters(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Tells the compiler that these registers' old values are not needed.
template <int kCount>
__device__ __forceinline__ void Forget(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(registers[i]));
}

template <int kSteps>
__device__ __forceinline__ void FenceRegisters(uint32_t (&registers)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(registers[i / 4][i % 4])::"memory");
}

// clang-format off
// The accumulators of each width, after the first four.
#define ROPEWALK_UP_TO_8(F)
#define ROPEWALK_UP_TO_16(F) ROPEWALK_UP_TO_8(F) F(4, 5, 6, 7)
#define ROPEWALK_UP_TO_24(F) ROPEWALK_UP_TO_16(F) F(8, 9, 10, 11)
#define ROPEWALK_UP_TO_32(F) ROPEWALK_UP_TO_24(F) F(12, 13, 14, 15)
#define ROPEWALK_UP_TO_40(F) ROPEWALK_UP_TO_32(F) F(16, 17, 18, 19)
#define ROPEWALK_UP_TO_48(F) ROPEWALK_UP_TO_40(F) F(20, 21, 22, 23)
#define ROPEWALK_UP_TO_56(F) ROPEWALK_UP_TO_48(F) F(24, 25, 26, 27)
#define ROPEWALK_UP_TO_64(F) ROPEWALK_UP_TO_56(F) F(28, 29, 30, 31)
#define ROPEWALK_UP_TO_72(F) ROPEWALK_UP_TO_64(F) F(32, 33, 34, 35)
#define ROPEWALK_UP_TO_80(F) ROPEWALK_UP_TO_72(F) F(36, 37, 38, 39)
#define ROPEWALK_UP_TO_88(F) ROPEWALK_UP_TO_80(F) F(40, 41, 42, 43)
#define ROPEWALK_UP_TO_96(F) ROPEWALK_UP_TO_88(F) F(44, 45, 46, 47)
#define ROPEWALK_UP_TO_104(F) ROPEWALK_UP_TO_96(F) F(48, 49, 50, 51)
#define ROPEWALK_UP_TO_112(F) ROPEWALK_UP_TO_104(F) F(52, 53, 54, 55)
#define ROPEWALK_UP_TO_120(F) ROPEWALK_UP_TO_112(F) F(56, 57, 58, 59)
#define ROPEWALK_UP_TO_128(F) ROPEWALK_UP_TO_120(F) F(60, 61, 62, 63)
#define ROPEWALK_UP_TO_136(F) ROPEWALK_UP_TO_128(F) F(64, 65, 66, 67)
#define ROPEWALK_UP_TO_144(F) ROPEWALK_UP_TO_136(F) F(68, 69, 70, 71)
#define ROPEWALK_UP_TO_152(F) ROPEWALK_UP_TO_144(F) F(72, 73, 74, 75)
#define ROPEWALK_UP_TO_160(F) ROPEWALK_UP_TO_152(F) F(76, 77, 78, 79)
#define ROPEWALK_UP_TO_168(F) ROPEWALK_UP_TO_160(F) F(80, 81, 82, 83)
#define ROPEWALK_UP_TO_176(F) ROPEWALK_UP_TO_168(F) F(84, 85, 86, 87)
#define ROPEWALK_UP_TO_184(F) ROPEWALK_UP_TO_176(F) F(88, 89, 90, 91)
#define ROPEWALK_UP_TO_192(F) ROPEWALK_UP_TO_184(F) F(92, 93, 94, 95)
#define ROPEWALK_UP_TO_200(F) ROPEWALK_UP_TO_192(F) F(96, 97, 98, 99)
#define ROPEWALK_UP_TO_208(F) ROPEWALK_UP_TO_200(F) F(100, 101, 102, 103)
#define ROPEWALK_UP_TO_216(F) ROPEWALK_UP_TO_208(F) F(104, 105, 106, 107)
#define ROPEWALK_UP_TO_224(F) ROPEWALK_UP_TO_216(F) F(108, 109, 110, 111)
#define ROPEWALK_UP_TO_232(F) ROPEWALK_UP_TO_224(F) F(112, 113, 114, 115)
#define ROPEWALK_UP_TO_240(F) ROPEWALK_UP_TO_232(F) F(116, 117, 118, 119)
#define ROPEWALK_UP_TO_248(F) ROPEWALK_UP_TO_240(F) F(120, 121, 122, 123)
#define ROPEWALK_UP_TO_256(F) ROPEWALK_UP_TO_248(F) F(124, 125, 126, 127)
#define ROPEWALK_NAMES(i, j, k, l) ",%" #i ",%" #j ",%" #k ",%" #l
#define ROPEWALK_SUMS(i, j, k, l) , "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l])
#define ROPEWALK_WGMMA_OF(TYPE, N, ADD, OPERANDS, ...)                                           \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\n"                              \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                   \
               " {%0,%1,%2,%3" ROPEWALK_UP_TO_##N(ROPEWALK_NAMES) "}, " OPERANDS ";\n}"          \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) ROPEWALK_UP_TO_##N(ROPEWALK_SUMS) \
               : __VA_ARGS__)
#define ROPEWALK_WGMMA(N, ...)                                                                  \
  if constexpr (kWidth == N && std::is_same_v<T, half>) ROPEWALK_WGMMA_OF("f16", N, __VA_ARGS__); \
  else if constexpr (kWidth == N) ROPEWALK_WGMMA_OF("bf16", N, __VA_ARGS__)

// d[64 x kWidth] = a[64 x 16] * b, plus d if `add`. Each row of b's tile is a column of b.
template <class T, int kWidth>
__device__ __forceinline__ void Wgmma(float* d, uint64_t a, uint64_t b, bool add) {
  static_assert(kWidth % 8 == 0 && kWidth <= 256);
#define ROPEWALK_CASE(N, A, B, ADD) \
  ROPEWALK_WGMMA(N, "%" #ADD, "%" #A ", %" #B ", add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}))
  ROPEWALK_CASE(8, 4, 5, 6); ROPEWALK_CASE(16, 8, 9, 10);
  ROPEWALK_CASE(24, 12, 13, 14); ROPEWALK_CASE(32, 16, 17, 18);
  ROPEWALK_CASE(40, 20, 21, 22); ROPEWALK_CASE(48, 24, 25, 26);
  ROPEWALK_CASE(56, 28, 29, 30); ROPEWALK_CASE(64, 32, 33, 34);
  ROPEWALK_CASE(72, 36, 37, 38); ROPEWALK_CASE(80, 40, 41, 42);
  ROPEWALK_CASE(88, 44, 45, 46); ROPEWALK_CASE(96, 48, 49, 50);
  ROPEWALK_CASE(104, 52, 53, 54); ROPEWALK_CASE(112, 56, 57, 58);
  ROPEWALK_CASE(120, 60, 61, 62); ROPEWALK_CASE(128, 64, 65, 66);
  ROPEWALK_CASE(136, 68, 69, 70); ROPEWALK_CASE(144, 72, 73, 74);
  ROPEWALK_CASE(152, 76, 77, 78); ROPEWALK_CASE(160, 80, 81, 82);
  ROPEWALK_CASE(168, 84, 85, 86); ROPEWALK_CASE(176, 88, 89, 90);
  ROPEWALK_CASE(184, 92, 93, 94); ROPEWALK_CASE(192, 96, 97, 98);
  ROPEWALK_CASE(200, 100, 101, 102); ROPEWALK_CASE(208, 104, 105, 106);
  ROPEWALK_CASE(216, 108, 109, 110); ROPEWALK_CASE(224, 112, 113, 114);
  ROPEWALK_CASE(232, 116, 117, 118); ROPEWALK_CASE(240, 120, 121, 122);
  ROPEWALK_CASE(248, 124, 125, 126); ROPEWALK_CASE(256, 128, 129, 130);
#undef ROPEWALK_CASE
}

// The same with a in registers. Here each row of b's tile is a row of b.
template <class T, int kWidth>
__device__ __forceinline__ void Wgmma(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {
  static_assert(kWidth == 64 || kWidth == 128);
#define ROPEWALK_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add})
  ROPEWALK_WGMMA(64, "%37", "{%32, %33, %34, %35}, %36, add, 1, 1, 1", ROPEWALK_INPUTS);
  ROPEWALK_WGMMA(128, "%69", "{%64, %65, %66, %67}, %68, add, 1, 1, 1", ROPEWALK_INPUTS);
#undef ROPEWALK_INPUTS
}

// For 16 columns, of which `d` holds the first 8. With kTransposed, both tiles have a row for each
// term of the sum.
template <class T, bool kTransposed>
__device__ __forceinline__ void NarrowWgmma(float (&d)[4], float (&high)[4], uint64_t a, uint64_t b,
                                            bool add) {
#undef ROPEWALK_SUMS
#define ROPEWALK_SUMS(...) , "+f"(high[0]), "+f"(high[1]), "+f"(high[2]), "+f"(high[3])
  constexpr int kWidth = 16;
  ROPEWALK_WGMMA(16, "%10", "%8, %9, add, 1, 1, %11, %11", "l"(a), "l"(b), "r"(int{add}),
                 "n"(int{kTransposed}));
}
// clang-format on

}  // namespace ropewalk::cuda::ptx
