// The two matrix products of attention, for a warpgroup's 64 rows. Each call starts one group of
// products and returns.
#pragma once

#include "ropewalk/cuda/common/tile.cuh"
#include "ropewalk/cuda/ptx/wgmma.cuh"

namespace ropewalk::cuda::sm90 {

template <class T, class QueryTile, class KeyTile, int kStep = 0>
__device__ __forceinline__ void StartScores(float (&scores)[KeyTile::kRows / 2], QueryTile queries,
                                            KeyTile keys) {
  if constexpr (kStep == 0) {
    ptx::Forget(scores);
    ptx::BeginProducts();
  }
  ptx::Wgmma<T, KeyTile::kRows>(
      scores,
      ptx::MatrixDescriptor(queries.address)
          .At(kStep / 4 * QueryTile::kPanelBytes + kStep % 4 * 32),
      ptx::MatrixDescriptor(keys.address).At(kStep / 4 * KeyTile::kPanelBytes + kStep % 4 * 32),
      kStep > 0);
  if constexpr (kStep + 1 < 4 * KeyTile::kPanels) {
    StartScores<T, QueryTile, KeyTile, kStep + 1>(scores, queries, keys);
  } else {
    ptx::CommitProducts();
  }
}

// Without `add`, what `out` holds is dropped.
template <class T, int kCount, class ValueTile>
__device__ __forceinline__ void StartOutput(float (&out)[kCount],
                                            const uint32_t (&weights)[ValueTile::kRows / 16][4],
                                            ValueTile values, bool add) {
  constexpr int kWidth = Min(2 * kCount, 128);
  const ptx::MatrixDescriptor descriptor(values.address, ValueTile::kPanelBytes);
  ptx::BeginProducts();
#pragma unroll
  for (int step = 0; step < ValueTile::kRows / 16; ++step) {
#pragma unroll
    for (int feature = 0; feature < 2 * kCount; feature += kWidth) {
      ptx::Wgmma<T, kWidth>(
          out + feature / 2, weights[step],
          descriptor.At(feature / 64 * ValueTile::kPanelBytes + step * 16 * kPanelWidth),
          add || step > 0);
    }
  }
  ptx::CommitProducts();
}

// The address of shared memory as descriptors take it, in a form that stays in a uniform register.
__device__ __forceinline__ uint32_t DescriptorBase(const void* shared) {
  return __shfl_sync(kAllLanes, ptx::SharedAddress(shared) & 0x3ffff, 0);
}

// `base`, for any step below 2^31. The compiler would otherwise work out every descriptor of a tile
// that never moves ahead of the loop, and spill them.
__device__ __forceinline__ uint32_t Varying(uint32_t base, uint32_t step) {
  return base + (step >> 31 << 4);
}

}  // namespace ropewalk::cuda::sm90
