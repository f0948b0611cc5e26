// RMS norm and layer norm: a block for each row.
#include "ropewalk/cuda/norm/row_norm.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

template <class T, bool kWhole>
__global__ void __launch_bounds__(kNormThreads) NormKernel(const __grid_constant__ NormParams p) {
  __shared__ NormSums<1> sums;
  // A linear layer follows, and can prefetch its weights while both kernels before it still run.
  ptx::PdlTrigger();
  PrefetchNormWeightsToL2<T>(p.norm, p.num_features);
  ptx::PdlWait();
  // Many blocks would queue at the same few lines of L2.
  if (gridDim.x <= 32) PrefetchNormWeightsToL1<T>(p.norm, p.num_features);
  const RowNorm<T, 1, kWhole> norm(p.norm, {RowOf<T>(p.x, blockIdx.x)}, 1, p.num_features, sums);
  norm.Apply(0, p.num_features, [&](int, int feature, const float (&values)[kNormWidth]) {
    StoreVector<kWhole>(RowOf<T>(p.out, blockIdx.x) + feature, p.num_features - feature, values);
  });
}

}  // namespace

void Run(const NormParams& p, Stream stream) {
  const DeviceScope scope(stream.device);
  const bool whole = HasWholeVectors(p.norm, p.num_features, p.dtype) &&
                     HasAlignedRows(p.x.data, p.x.row_stride, p.dtype) &&
                     HasAlignedRows(p.out.data, p.out.row_stride, p.dtype);
  VisitElement(p.dtype, [&]<class T>(T) {
    Kernel(whole ? NormKernel<T, true> : NormKernel<T, false>, stream, kNormThreads)
        .Launch(p.num_rows, &p);
  });
}

}  // namespace ropewalk::cuda
