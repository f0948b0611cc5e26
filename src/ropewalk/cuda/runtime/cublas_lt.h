// Matrix products by cuBLASLt, which is loaded at run time so that ropewalk works without it.
#pragma once

#include "ropewalk/core/layer_params.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda::cublas_lt {

// NVIDIA advises 32 MiB for Hopper, but each captured graph would hold that much.
inline constexpr size_t kWorkspaceBytes = size_t{4} << 20;

// The first call loads the library, and says on stderr if it is missing.
bool IsAvailable();

// out = x @ weight.T + bias + addend, summed in float32. Every row starts at a multiple of 16
// bytes.
struct Gemm {
  DType dtype, out_dtype;  // bias and addend need them equal
  int rows, in_features;
  Matrix<const void> x;
  Projection projection;
  Matrix<const void> addend;  // optional
  Matrix<void> out;
};

// The device must be current.
void Run(const Gemm& gemm, void* workspace, Stream stream);

}  // namespace ropewalk::cuda::cublas_lt
