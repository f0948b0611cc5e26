// A checked tensor argument, and the kernels' views of it.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/overlap.h"
#include "ropewalk/core/views.h"

namespace ropewalk::adapter {

// Sizes are at most kMaxCount. An absent tensor has null `data`, rank 0 and zero strides; an empty
// one has a pointer that must not be read.
struct Layout {
  void* data;   // with the byte offset added
  DType dtype;  // unless it holds indices
  int element_bytes;
  int rank;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // an axis of size 1 gets the stride that a dense tensor has there

  explicit operator bool() const { return data != nullptr; }
  int32_t Size(int axis) const { return static_cast<int32_t>(sizes[axis]); }

  // [tokens, heads, features], [tokens, heads] of scalars, or [tokens, features] as one head.
  template <class T>
  Rows<T> AsRows(T* pointer) const {
    return {pointer, strides[0], strides[1]};
  }

  // [P, 2, H, S, D], of which `half` picks K (0) or V (1); [P, H, S, D]; or [P, S, D] as one head.
  template <class T>
  Pages<T> AsPages(T* pointer, int half = 0) const {
    if (rank == 5) return {Step(pointer, 1, half), strides[0], strides[2], strides[3]};
    if (rank == 4) return {pointer, strides[0], strides[1], strides[2]};
    return {pointer, strides[0], sizes[1] * strides[1], strides[1]};
  }

  // [tokens, heads, features] as the slots of a single page.
  template <class T>
  Pages<T> AsOnePage(T* pointer) const {
    return {pointer, 0, strides[1], strides[0]};
  }

  // `pointer`, moved `count` steps along an axis.
  template <class T>
  T* Step(T* pointer, int axis, int64_t count) const {
    const int64_t bytes = count * strides[axis] * element_bytes;
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
  }

  // For indices. A vector is its own row 0.
  Indices Row(int row) const {
    if (rank < 2) return {data, strides[0], Size(0), element_bytes == 8};
    return {Step(data, 0, row), strides[1], Size(1), element_bytes == 8};
  }
  Indices Column(int column) const {
    return {Step(data, 1, column), strides[0], Size(0), element_bytes == 8};
  }
};

}  // namespace ropewalk::adapter
