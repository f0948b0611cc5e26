// RMS norm and layer norm of a few rows, by 256 threads. The norm kernel and the linear kernel that
// fuses a norm both use it, and so give the same bits.
#pragma once

#include "ropewalk/core/layer_params.h"
#include "ropewalk/cuda/primitives/vectors.cuh"
#include "ropewalk/cuda/ptx/sync.cuh"

namespace ropewalk::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kNormWidth = 8;  // features that a thread takes at a time

// Lives in shared memory: for the mean and the variance of each row, a sum from each warp.
template <int kRows>
struct alignas(16) NormSums {
  float sums[2][kRows][kNormThreads / 32];
};

// For the block's first kNormThreads threads, which meet at the named barrier 1. With kWhole, rows
// are aligned and a multiple of kNormWidth long.
template <class T, int kRows, bool kWhole>
class RowNorm {
 public:
  // `rows` is from 1 to kRows.
  __device__ __forceinline__ RowNorm(const Norm& norm, Matrix<const void> x, int rows, int features,
                                     NormSums<kRows>& shared)
      : norm_(norm), x_(x), rows_(rows), features_(features) {
    Zero(means_);
    // Two passes, since the mean of the squares less the square of the mean would cancel.
    if (norm.kind == NormKind::kLayer) Average<false>(means_, shared.sums[0]);
    Average<true>(scales_, shared.sums[1]);
#pragma unroll
    for (float& scale : scales_) scale = rsqrtf(scale + norm.eps);
  }

  // Calls `write(row, feature, values)` for the features from `begin`, a multiple of kNormWidth, to
  // `end`. Values past the row's end are 0.
  template <class Write>
  __device__ __forceinline__ void Apply(int begin, int end, Write write) const {
#pragma unroll(kRows == 1 ? 2 : 1)
    for (int feature = begin + threadIdx.x * kNormWidth; feature < end; feature += kStep) {
      Features x[kRows];
      Load(x, feature);
      const Features weight = LoadOptional(norm_.weight, feature);
      const Features bias = LoadOptional(norm_.bias, feature);
      const float offset = norm_.weight ? norm_.weight_offset : 1.0f;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows_) break;
        float values[kNormWidth];
#pragma unroll
        for (int i = 0; i < kNormWidth; ++i) {
          const float normed = __fmul_rn(static_cast<float>(x[row][i]) - means_[row], scales_[row]);
          const float value = __fmaf_rn(normed, static_cast<float>(weight[i]) + offset,
                                        static_cast<float>(bias[i]));
          values[i] = feature < features_ ? value : 0.0f;
        }
        write(row, feature, values);
      }
    }
  }

 private:
  static constexpr int kStep = kNormThreads * kNormWidth;
  using Features = Vector<T, kNormWidth>;

  __device__ __forceinline__ Features LoadOptional(const void* vector, int feature) const {
    return LoadVector<kNormWidth, kWhole>(static_cast<const T*>(vector) + feature,
                                          vector ? features_ - feature : 0);
  }

  __device__ __forceinline__ void Load(Features (&x)[kRows], int feature) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      x[row] = LoadVector<kNormWidth, kWhole>(RowOf<T>(x_, row) + feature,
                                              row < rows_ ? features_ - feature : 0);
  }

  template <bool kSquares>
  __device__ __forceinline__ void Average(float (&averages)[kRows],
                                          float (&shared)[kRows][kNormThreads / 32]) const {
    // Loads that travel together. Their number changes no bits.
    constexpr int kBatch = kRows <= 2 ? 2 : 1;
    float sums[kRows];
    Zero(sums);
#pragma unroll 1
    for (int first = threadIdx.x * kNormWidth; first < features_; first += kBatch * kStep) {
      Features x[kBatch][kRows];
#pragma unroll
      for (int step = 0; step < kBatch; ++step) Load(x[step], first + step * kStep);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows_) break;
#pragma unroll
        for (int i = 0; i < kBatch * kNormWidth; ++i) {
          const int step = i / kNormWidth, j = i % kNormWidth;
          if (first + step * kStep + (kWhole ? 0 : j) >= features_) continue;
          const float value = static_cast<float>(x[step][row][j]) - means_[row];
          sums[row] = kSquares ? __fmaf_rn(value, value, sums[row]) : sums[row] + value;
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int step = 16; step > 0; step /= 2)
        sums[row] += __shfl_xor_sync(kAllLanes, sums[row], step);
      if (Lane() == 0) shared[row][threadIdx.x / 32] = sums[row];
    }
    ptx::SyncNamed(1, kNormThreads);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float total = 0.0f;
#pragma unroll
      for (const float sum : shared[row]) total += sum;
      averages[row] = __fdiv_rn(total, features_);
    }
  }

  const Norm& norm_;
  const Matrix<const void> x_;
  const int rows_, features_;
  float means_[kRows], scales_[kRows];
};

// The weights then travel with x, and not after it.
template <class T>
__device__ __forceinline__ void PrefetchNormWeightsToL1(const Norm& norm, int features) {
  for (int feature = threadIdx.x * 16; feature < features; feature += kNormThreads * 16) {
    if (norm.weight) ptx::PrefetchL1(static_cast<const T*>(norm.weight) + feature);
    if (norm.bias) ptx::PrefetchL1(static_cast<const T*>(norm.bias) + feature);
  }
}

// A step reads these once, so they are never in L2. The first block's threads ask for them.
template <class T>
__device__ __forceinline__ void PrefetchNormWeightsToL2(const Norm& norm, int features) {
  if (blockIdx.x > 0) return;
  for (int i = threadIdx.x * (32 / sizeof(T)); i < features; i += kNormThreads * (32 / sizeof(T))) {
    if (norm.weight) ptx::PrefetchL2(static_cast<const T*>(norm.weight) + i);
    if (norm.bias) ptx::PrefetchL2(static_cast<const T*>(norm.bias) + i);
  }
}

inline bool HasWholeVectors(const Norm& norm, int features, DType dtype) {
  return features % kNormWidth == 0 && HasAlignedRows(norm.weight, 0, dtype) &&
         HasAlignedRows(norm.bias, 0, dtype);
}

}  // namespace ropewalk::cuda
