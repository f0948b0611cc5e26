// Gated activations, and what cuBLASLt leaves of a linear layer's epilogue.
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/primitives/activation.cuh"
#include "ropewalk/cuda/primitives/vectors.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;

struct GateJob {
  GateParams params;
  Matrix<const void> residual;
  uint32_t blocks_per_row;
};

template <class T>
__global__ void __launch_bounds__(kThreads) GateKernel(const __grid_constant__ GateJob job) {
  const GateParams& p = job.params;
  const int row = blockIdx.x / job.blocks_per_row;
  const int feature = (blockIdx.x % job.blocks_per_row * kThreads + threadIdx.x) * kWidth;
  const int count = p.num_features - feature;
  const auto load = [&](Matrix<const void> matrix) {
    return LoadVector<kWidth>(RowOf<T>(matrix, row) + feature, matrix ? count : 0);
  };
  ptx::PdlWaitAndTrigger();
  if (count <= 0) return;
  const Vector<T, kWidth> gate = load(p.gate), up = load(p.up), residual = load(job.residual);
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = static_cast<float>(gate[i]);
  Activate(p.activation, values);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (p.up) values[i] *= static_cast<float>(up[i]);
    if (job.residual) values[i] += static_cast<float>(residual[i]);
  }
  StoreVector(RowOf<T>(p.out, row) + feature, count, values);
}

}  // namespace

void linear::LaunchGate(const GateParams& p, Matrix<const void> residual, Stream stream) {
  const GateJob job{p, residual, CeilDiv<uint32_t>(p.num_features, kThreads * kWidth)};
  VisitElement(p.dtype, [&]<class T>(T) {
    Kernel(GateKernel<T>, stream, kThreads).Launch(p.num_rows * job.blocks_per_row, &job);
  });
}

void Run(const GateParams& p, Stream stream) {
  const DeviceScope scope(stream.device);
  linear::LaunchGate(p, {}, stream);
}

}  // namespace ropewalk::cuda
