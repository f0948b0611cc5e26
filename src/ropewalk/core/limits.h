// The largest sizes that the kernels accept. Callers refuse anything beyond them.
#pragma once

#include <cstdint>

namespace ropewalk {

inline constexpr int kHeadDimStep = 8;
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxInlineRopeDim = 256;
// Keys may be wider, as MLA's are.
inline constexpr int kMaxLatentKeyDim = 576;
inline constexpr int kMaxLatentValueDim = 512;
inline constexpr int kMaxRotaryDim = 1024;
inline constexpr int kMaxHeads = 4096;
inline constexpr int kMaxPageSize = 1 << 24;
inline constexpr int kMaxSequences = 1 << 20;
inline constexpr int kMaxSequenceLength = 1 << 26;
// Bounds tokens x heads, pages, and the length of every index array.
inline constexpr int kMaxCount = 1 << 30;

}  // namespace ropewalk
