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
#define ROPEWALK_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ROPEWALK_D16(i) ROPEWALK_D4(i), ROPEWALK_D4(i + 4), ROPEWALK_D4(i + 8), ROPEWALK_D4(i + 12)
#define ROPEWALK_D_8 ROPEWALK_D4(0)
#define ROPEWALK_D_16 ROPEWALK_D4(0), ROPEWALK_D4(4)
#define ROPEWALK_D_32 ROPEWALK_D16(0)
#define ROPEWALK_D_64 ROPEWALK_D16(0), ROPEWALK_D16(16)
#define ROPEWALK_D_80 ROPEWALK_D_64, ROPEWALK_D4(32), ROPEWALK_D4(36)
#define ROPEWALK_D_96 ROPEWALK_D_64, ROPEWALK_D16(32)
#define ROPEWALK_D_112 ROPEWALK_D_96, ROPEWALK_D4(48), ROPEWALK_D4(52)
#define ROPEWALK_D_128 ROPEWALK_D_96, ROPEWALK_D16(48)
#define ROPEWALK_D_160 ROPEWALK_D_128, ROPEWALK_D16(64)
#define ROPEWALK_D_192 ROPEWALK_D_160, ROPEWALK_D16(80)
#define ROPEWALK_D_224 ROPEWALK_D_192, ROPEWALK_D16(96)
#define ROPEWALK_D_256 ROPEWALK_D_224, ROPEWALK_D16(112)
#define ROPEWALK_NAMES_8 "%0,%1,%2,%3"
#define ROPEWALK_NAMES_16 ROPEWALK_NAMES_8 ",%4,%5,%6,%7"
#define ROPEWALK_NAMES_32 ROPEWALK_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define ROPEWALK_NAMES_64 ROPEWALK_NAMES_32 \
                          ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ROPEWALK_NAMES_80 ROPEWALK_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define ROPEWALK_NAMES_96 ROPEWALK_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define ROPEWALK_NAMES_112 ROPEWALK_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define ROPEWALK_NAMES_128 ROPEWALK_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define ROPEWALK_NAMES_160 ROPEWALK_NAMES_128 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define ROPEWALK_NAMES_192 ROPEWALK_NAMES_160 \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define ROPEWALK_NAMES_224 ROPEWALK_NAMES_192 \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define ROPEWALK_NAMES_256 ROPEWALK_NAMES_224 \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define ROPEWALK_WGMMA_OF(TYPE, N, ADD, OPERANDS, ...)                                          \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                  \
               " {" ROPEWALK_NAMES_##N "}, " OPERANDS ";\n}" : ROPEWALK_D_##N : __VA_ARGS__)
#define ROPEWALK_WGMMA(N, ...)                                                                  \
  if constexpr (kWidth == N && std::is_same_v<T, half>) ROPEWALK_WGMMA_OF("f16", N, __VA_ARGS__); \
  else if constexpr (kWidth == N) ROPEWALK_WGMMA_OF("bf16", N, __VA_ARGS__)

// d[64 x kWidth] = a[64 x 16] * b, plus d if `add`. Each row of b's tile is a column of b.
template <class T, int kWidth>
__device__ __forceinline__ void Wgmma(float* d, uint64_t a, uint64_t b, bool add) {
  static_assert(kWidth == 8 || (kWidth != 48 && kWidth <= 256 && kWidth % (kWidth <= 128 ? 16 : 32) == 0));
  ROPEWALK_WGMMA(8, "%6", "%4, %5, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(16, "%10", "%8, %9, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(32, "%18", "%16, %17, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(64, "%34", "%32, %33, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(80, "%42", "%40, %41, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(96, "%50", "%48, %49, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(112, "%58", "%56, %57, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(128, "%66", "%64, %65, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(160, "%82", "%80, %81, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(192, "%98", "%96, %97, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(224, "%114", "%112, %113, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
  ROPEWALK_WGMMA(256, "%130", "%128, %129, add, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{add}));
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

// For 16 columns, of which `low` holds the first 8. With kTransposed, both tiles have a row for each
// term of the sum.
template <class T, bool kTransposed>
__device__ __forceinline__ void NarrowWgmma(float (&low)[4], float (&high)[4], uint64_t a, uint64_t b,
                                            bool add) {
#undef ROPEWALK_D_16
#define ROPEWALK_D_16 "+f"(low[0]), "+f"(low[1]), "+f"(low[2]), "+f"(low[3]), \
                      "+f"(high[0]), "+f"(high[1]), "+f"(high[2]), "+f"(high[3])
  constexpr int kWidth = 16;
  ROPEWALK_WGMMA(16, "%10", "%8, %9, add, 1, 1, %11, %11", "l"(a), "l"(b), "r"(int{add}),
                 "n"(int{kTransposed}));
}
// clang-format on

}  // namespace ropewalk::cuda::ptx
