// Merges two attention results by their LSE, as cascade attention does.
#include "ropewalk/cuda/attention/softmax.cuh"
#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 16;
constexpr int kRowsPerBlock = kThreads / kLanesPerRow;

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) MergeKernel(const __grid_constant__ MergeParams p) {
  using Features = Vector<T, kWidth>;
  const int row = blockIdx.x * kRowsPerBlock + threadIdx.x / kLanesPerRow;
  const int token = row / p.num_heads, head = row % p.num_heads;
  ptx::PdlWaitAndTrigger();
  if (token >= p.num_tokens) return;
  const auto read = [&](const Rows<const float>& rows) {
    const float lse = rows.data[rows.Offset(token, head)];
    return lse == INFINITY ? kMasked : lse;
  };
  const float a_lse = read(p.a_lse), b_lse = read(p.b_lse);
  const auto* a =
      reinterpret_cast<const Features*>(static_cast<const T*>(p.a.data) + p.a.Offset(token, head));
  const auto* b =
      reinterpret_cast<const Features*>(static_cast<const T*>(p.b.data) + p.b.Offset(token, head));
  auto* out = reinterpret_cast<Features*>(static_cast<T*>(p.out.data) + p.out.Offset(token, head));

  Softmax joined{a_lse, 1.0f};
  Softmax::Blend blend = joined.Merge({b_lse, 1.0f}, 1.0f);
  const float inverse = joined.sum == 0.0f ? 0.0f : 1.0f / joined.sum;
  blend = {blend.own * inverse, blend.other * inverse};
  for (int i = threadIdx.x % kLanesPerRow; i < p.head_dim / kWidth; i += kLanesPerRow) {
    Features x = a[i];
    const Features y = b[i];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      x[j] = static_cast<T>(blend(a_lse == kMasked ? 0.0f : static_cast<float>(x[j]),
                                  b_lse == kMasked ? 0.0f : static_cast<float>(y[j])));
    }
    out[i] = x;
  }
  // The LSE may be updated in place, so all of the row's lanes must have read it.
  __syncwarp(0xffffu << (Lane() & kLanesPerRow));
  if (p.out_lse && threadIdx.x % kLanesPerRow == 0)
    p.out_lse.data[p.out_lse.Offset(token, head)] = joined.Lse(1.0f);
}

template <class T>
bool HasWideRows(const Rows<T>& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
         (rows.token_stride | rows.head_stride) % 8 == 0;
}

}  // namespace

void Run(const MergeParams& p, Stream stream) {
  if (p.num_tokens == 0 || p.num_heads == 0) return;
  DeviceScope scope(stream.device);
  const bool wide =
      p.head_dim % 8 == 0 && HasWideRows(p.a) && HasWideRows(p.b) && HasWideRows(p.out);
  VisitElement(p.dtype, [&]<class T>(T) {
    Kernel(wide ? MergeKernel<T, 8> : MergeKernel<T, 1>, stream, kThreads)
        .Launch(CeilDiv(p.num_tokens * p.num_heads, kRowsPerBlock), &p);
  });
}

}  // namespace ropewalk::cuda
