// The two GEMMs of attention, for a warpgroup's 64 rows. Each call commits one `wgmma` group and
// returns.
#pragma once

#include "ropewalk/cuda/primitives/tile.cuh"
#include "ropewalk/cuda/ptx/wgmma.cuh"

namespace ropewalk::cuda::prefill {

// The matrix that starts at `row` and `feature` of a tile.
template <class Tile>
__device__ __forceinline__ uint64_t MatrixAt(Tile tile, int row, int feature) {
  return ptx::MatrixDescriptor<Tile::RowOffset(8), Tile::kPanelBytes>(
      tile.address, Tile::RowOffset(row) + feature / 64 * Tile::kPanelBytes + feature % 64 * 2);
}

template <class T, class QueryTile, class KeyTile>
__device__ __forceinline__ void StartScores(float (&scores)[KeyTile::kRows / 2], QueryTile queries,
                                            KeyTile keys) {
  ptx::Forget(scores);
  ptx::WgmmaFence();
#pragma unroll
  for (int feature = 0; feature < 64 * KeyTile::kPanels; feature += 16) {
    ptx::Wgmma<T, KeyTile::kRows>(scores, MatrixAt(queries, 0, feature), MatrixAt(keys, 0, feature),
                                  feature > 0);
  }
  ptx::WgmmaCommit();
}

// Without `add`, what `out` holds is dropped.
template <class T, int kCount, class ValueTile>
__device__ __forceinline__ void StartOutput(float (&out)[kCount],
                                            const uint32_t (&weights)[ValueTile::kRows / 16][4],
                                            ValueTile values, bool add, int first_feature = 0) {
  constexpr int kWidth = Min(2 * kCount, 128);
  ptx::WgmmaFence();
#pragma unroll
  for (int key = 0; key < ValueTile::kRows; key += 16) {
#pragma unroll
    for (int feature = 0; feature < 2 * kCount; feature += kWidth) {
      ptx::Wgmma<T, kWidth>(out + feature / 2, weights[key / 16],
                            MatrixAt(values, key, first_feature + feature), add || key > 0);
    }
  }
  ptx::WgmmaCommit();
}

// A shared-memory address as descriptors take it, in a form that stays in a uniform register.
__device__ __forceinline__ uint32_t DescriptorBase(uint32_t address) {
  return __shfl_sync(kAllLanes, address & 0x3ffff, 0);
}

// `base`, for any step below 2^31. The compiler would otherwise work out every descriptor of a tile
// that never moves ahead of the loop, and spill them.
__device__ __forceinline__ uint32_t Varying(uint32_t base, uint32_t step) {
  return base + (step >> 31 << 4);
}

}  // namespace ropewalk::cuda::prefill
