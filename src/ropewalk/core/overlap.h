// Whether two strided tensors share memory.
#pragma once

#include <cstdint>

namespace ropewalk {

inline constexpr int kMaxRank = 5;

// The bytes of a tensor. Its reach, the sum of (size - 1) * |stride|, must be under 2^60 bytes.
struct Footprint {
  // Sizes and strides as DLPack has them. Strides count elements and may be zero or negative.
  Footprint(const void* data, int element_bytes, int rank, const int64_t* sizes,
            const int64_t* strides)
      : address(reinterpret_cast<intptr_t>(data)),
        element_bytes(element_bytes),
        rank(rank),
        sizes(sizes),
        strides(strides) {}

  int64_t address;
  int element_bytes;
  int rank;  // at most kMaxRank
  const int64_t* sizes;
  const int64_t* strides;
};

enum class Overlap : uint8_t {
  kDisjoint,   // no byte in common, though the address ranges may interleave
  kIdentical,  // the same elements at the same indices
  kPartial,
  kUnknown,  // strides so irregular that the search gave up
};

Overlap Compare(const Footprint& a, const Footprint& b);

// kDisjoint if no two elements of the tensor share an address.
Overlap CompareWithItself(const Footprint& tensor);

}  // namespace ropewalk
