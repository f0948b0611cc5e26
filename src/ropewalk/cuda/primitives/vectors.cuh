// Loads and stores of neighbouring elements: one instruction where they are whole and aligned.
#pragma once

#include "ropewalk/core/views.h"
#include "ropewalk/cuda/primitives/alignment.h"
#include "ropewalk/cuda/primitives/elements.cuh"

namespace ropewalk::cuda {

template <class T>
__device__ __forceinline__ const T* RowOf(Matrix<const void> matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.row_stride;
}

template <class T>
__device__ __forceinline__ T* RowOf(Matrix<void> matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride;
}

// Reads the first `count` elements; the rest are 0. With kWhole, `source` is aligned and `count` is
// either at least kWidth or at most 0.
template <int kWidth, bool kWhole = false, class T>
__device__ __forceinline__ Vector<T, kWidth> LoadVector(const T* source, int count) {
  using V = Vector<T, kWidth>;
  V vector = {};
  if (count >= kWidth && (kWhole || reinterpret_cast<uintptr_t>(source) % alignof(V) == 0)) {
    vector = *reinterpret_cast<const V*>(source);
  } else if (!kWhole) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) vector[i] = source[i];
    }
  }
  return vector;
}

// Rounds and writes the first `count` values.
template <bool kWhole = false, class T, int kWidth>
__device__ __forceinline__ void StoreVector(T* target, int count, const float (&values)[kWidth]) {
  using V = Vector<T, kWidth>;
  V vector;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) vector[i] = static_cast<T>(values[i]);
  if (count >= kWidth && (kWhole || reinterpret_cast<uintptr_t>(target) % alignof(V) == 0)) {
    *reinterpret_cast<V*>(target) = vector;
  } else if (!kWhole) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) target[i] = vector[i];
    }
  }
}

}  // namespace ropewalk::cuda
