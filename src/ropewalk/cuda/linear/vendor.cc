// A linear layer for many rows, as cuBLASLt's products and one pass for an activation or gate.
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/primitives/alignment.h"
#include "ropewalk/cuda/runtime/cublas_lt.h"

namespace ropewalk::cuda::linear {
namespace {

// Gate and up wait in scratch memory, for as many rows as fit into this.
constexpr int64_t kMaxGateBytes = int64_t{128} << 20;

template <class T>
Matrix<T> From(Matrix<T> matrix, int64_t row, int64_t column, DType dtype) {
  if (!matrix) return matrix;
  const int64_t bytes = (row * matrix.row_stride + column) * ByteSize(dtype);
  return {const_cast<char*>(static_cast<const char*>(matrix.data)) + bytes, matrix.row_stride};
}

bool HasSecondPass(const LinearParams& p) { return p.gated || p.activation != Activation::kNone; }

int64_t GateRowBytes(const LinearParams& p) {
  return int64_t{2} * p.OutFeatures() * ByteSize(p.dtype);
}

int RowsAtOnce(const LinearParams& p) {
  if (!p.gated) return p.num_rows;
  const int64_t passes = CeilDiv(p.num_rows * GateRowBytes(p), kMaxGateBytes);
  return static_cast<int>(
      Min<int64_t>(p.num_rows, CeilDiv<int64_t>(p.num_rows, passes * 256) * 256));
}

// Whether two projections are parts of one weight, and so take one product.
bool Continues(const Projection& first, const Projection& second, DType dtype) {
  return second.weight.row_stride == first.weight.row_stride &&
         second.weight.data == From(first.weight, first.out_features, 0, dtype).data &&
         second.bias == From<const void>({first.bias}, 0, first.out_features, dtype).data;
}

}  // namespace

size_t VendorBytes(const LinearParams& p) {
  // Its kernels for rows that are not aligned are slower than ours.
  const auto aligned = [](const auto& matrix, int features, DType dtype) {
    return HasAlignedRows(matrix.data, matrix.row_stride, dtype) &&
           (!matrix || matrix.row_stride >= features);
  };
  bool serves = aligned(p.x, p.in_features, p.dtype) &&
                aligned(p.out, p.OutFeatures(), p.out_dtype) &&
                aligned(p.residual, p.OutFeatures(), p.dtype);
  bool plain = !HasSecondPass(p) && !p.residual;
  for (int i = 0; i < p.num_projections; ++i) {
    const Projection& projection = p.projections[i];
    serves &= projection.out_features > 0 && aligned(projection.weight, p.in_features, p.dtype) &&
              HasAlignedRows(projection.bias, projection.out_features, p.dtype);
    plain &= !projection.bias;
  }
  if (!serves || (p.out_dtype != p.dtype && !plain) || !cublas_lt::IsAvailable()) return 0;
  return cublas_lt::kWorkspaceBytes + (p.gated ? RowsAtOnce(p) * GateRowBytes(p) : 0);
}

void LaunchVendor(const LinearParams& p, void* workspace, Stream stream) {
  const int features = p.OutFeatures();
  const Matrix<void> gate_and_up{static_cast<char*>(workspace) + cublas_lt::kWorkspaceBytes,
                                 2 * int64_t{features}};
  for (int row = 0, step = RowsAtOnce(p); row < p.num_rows; row += step) {
    const int rows = Min(step, p.num_rows - row);
    const Matrix<void> out = From(p.out, row, 0, p.out_dtype);
    const Matrix<const void> residual = From(p.residual, row, 0, p.dtype);
    const Matrix<void> sums = p.gated ? gate_and_up : out;
    for (int i = 0, column = 0; i < p.num_projections;) {
      Projection joined = p.projections[i];
      while (++i < p.num_projections && Continues(joined, p.projections[i], p.dtype))
        joined.out_features += p.projections[i].out_features;
      cublas_lt::Run({p.dtype, p.out_dtype, rows, p.in_features, From(p.x, row, 0, p.dtype), joined,
                      HasSecondPass(p) ? Matrix<const void>{} : From(residual, 0, column, p.dtype),
                      From(sums, 0, column, p.out_dtype)},
                     workspace, stream);
      column += joined.out_features;
    }
    if (!HasSecondPass(p)) continue;
    const Matrix<const void> gate{sums.data, sums.row_stride};
    const Matrix<const void> up = p.gated ? From(gate, 0, features, p.dtype) : Matrix<const void>{};
    LaunchGate({p.dtype, rows, features, p.activation, gate, up, out}, residual, stream);
  }
}

}  // namespace ropewalk::cuda::linear
