// The fused epilogue of the linear kernels for few rows.
#pragma once

#include "ropewalk/cuda/linear/output_tile.cuh"
#include "ropewalk/cuda/primitives/activation.cuh"
#include "ropewalk/cuda/primitives/vectors.cuh"

namespace ropewalk::cuda::linear {

inline constexpr int kEpilogueThreads = 256;

// Adds bias, activation, gate and residual to a tile's sums, and writes it. Each of
// kEpilogueThreads threads keeps to four features, and takes kBatch rows at a time. Made before the
// main loop, it has its set-up and its first loads hidden.
template <class T, int kHalf, int kRows, int kBatch>
class Epilogue {
 public:
  // `parts` blocks share out the rows.
  __device__ __forceinline__ Epilogue(const LinearParams& p, const OutputTile<kHalf, kRows>& tile,
                                      int part = 0, int parts = 1)
      : p_(p) {
    const uint32_t row_threads = tile.Features(p.gated) / kWidth;
    column_ = (threadIdx.x & row_threads - 1) * kWidth;
    const int feature = tile.first_feature + column_;
    count_ = p.projections[tile.projection].out_features - feature;
    row_ = threadIdx.x / row_threads * parts + part;
    row_step_ = kEpilogueThreads / row_threads * parts;
    rows_ = count_ > 0 ? min(kRows, p.num_rows - tile.first_row) : 0;
    const int out_column = tile.first_column + column_, out_bytes = ByteSize(p.out_dtype);
    out_ = static_cast<char*>(p.out.data) +
           ((tile.first_row + row_) * p.out.row_stride + out_column) * out_bytes;
    residual_ = RowOf<T>(p.residual, tile.first_row + row_) + out_column;
    whole_ = count_ >= kWidth &&
             (reinterpret_cast<uintptr_t>(out_) & kWidth * out_bytes - 1) == 0 &&
             reinterpret_cast<uintptr_t>(residual_) % sizeof(Features) == 0 &&
             (p.out.row_stride | p.residual.row_stride) % kWidth == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const void* bias =
          half == 0 || p.gated ? p.projections[tile.projection + half].bias : nullptr;
      biases_[half] = LoadVector<kWidth>(static_cast<const T*>(bias) + feature, bias ? count_ : 0);
    }
    LoadResiduals<true, kBatch>(whole_);
  }

  // This thread's rows of the tile, and its first column. The second half's columns begin at kHalf.
  __device__ __forceinline__ int Row(int i) const { return row_ + i * row_step_; }
  __device__ __forceinline__ bool Has(int i) const { return Row(i) < rows_; }
  __device__ __forceinline__ int Column() const { return column_; }

  // `sums(row, column)` gives four sums.
  template <class Sums>
  __device__ __forceinline__ void Write(Sums sums) {
    if (__builtin_expect(whole_, true)) {
#pragma unroll 1
      while (Has(0)) WriteRows<true, kBatch>(sums);
    } else {
#pragma unroll 1
      while (Has(0)) {
        LoadResiduals<false, 1>(true);
        WriteRows<false, 1>(sums);
      }
    }
  }

 private:
  static constexpr int kWidth = 4;
  using Features = Vector<T, kWidth>;

  template <bool kWhole, int kCount>
  __device__ __forceinline__ void LoadResiduals(bool wanted, int first = 0) {
#pragma unroll
    for (int i = first; i < first + kCount; ++i) {
      residuals_[i - first] =
          LoadVector<kWidth, kWhole>(residual_ + i * row_step_ * p_.residual.row_stride,
                                     wanted && p_.residual && Has(i) ? count_ : 0);
    }
  }

  // Roundings are spelled out, so that instances for any number of rows give the same bits.
  template <bool kWhole, int kCount, class Sums>
  __device__ __forceinline__ void WriteRows(Sums sums) {
    const auto read = [&](float* values, int i, int half) {
      const float4 four = sums(min(Row(i), kRows - 1), half * kHalf + column_);
#pragma unroll
      for (int j = 0; j < kWidth; ++j)
        values[j] = (&four.x)[j] + static_cast<float>(biases_[half][j]);
    };
    Features residuals[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) residuals[i] = residuals_[i];
    // The next rows' travel meanwhile.
    if (kWhole && p_.residual && Has(kCount)) LoadResiduals<true, kCount>(true, kCount);
    float values[kCount * kWidth];
#pragma unroll
    for (int i = 0; i < kCount; ++i) read(values + i * kWidth, i, 0);
    Activate(p_.activation, values);
    if (p_.gated) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float ups[kWidth];
        read(ups, i, 1);
#pragma unroll
        for (int j = 0; j < kWidth; ++j)
          values[i * kWidth + j] = __fmul_rn(values[i * kWidth + j], ups[j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount * kWidth; ++i)
      values[i] = __fadd_rn(values[i], static_cast<float>(residuals[i / kWidth][i % kWidth]));
    const auto store = [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, out_ += row_step_ * p_.out.row_stride * sizeof(Out)) {
        const float* row = values + i * kWidth;
        const float four[kWidth] = {row[0], row[1], row[2], row[3]};
        StoreVector<kWhole>(reinterpret_cast<Out*>(out_), Has(i) ? count_ : 0, four);
      }
    };
    p_.out_dtype == DType::kFloat32 ? store(float{}) : store(T{});
    row_ = Row(kCount);
    residual_ += kCount * row_step_ * p_.residual.row_stride;
  }

  const LinearParams& p_;
  int column_, count_;
  int row_, row_step_, rows_;
  bool whole_;  // all four features exist, and are aligned
  char* out_;
  const T* residual_;
  Features biases_[2], residuals_[kBatch];
};

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

}  // namespace ropewalk::cuda::linear
