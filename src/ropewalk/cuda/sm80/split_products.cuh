// The split kernel's two matrix products. Both are transposed, so that the few query rows take
// the narrow side of the instruction. The warps share out the keys for the first product, and the
// value features for the second.
#pragma once

#include "ropewalk/cuda/common/tile.cuh"
#include "ropewalk/cuda/ptx/math.cuh"
#include "ropewalk/cuda/sm80/split_partial.cuh"

namespace ropewalk::cuda::sm80 {

template <class T, bool kFp8, int kDim, int kBlocks>
struct SplitProducts {
  static constexpr int kValueDim = Min(kDim, kMaxLatentValueDim);
  static constexpr int kFragments = kValueDim / (16 * kSplitWarps);
  using KvTile = Tile<kSplitKeys, kDim * (kFp8 ? 1 : 2)>;
  using QueryTile = Tile<kBlockRows * kBlocks, kDim * 2>;
  // For each block of rows and each key, 8 weights.
  using Weights = uint32_t[kBlocks][kSplitKeys][4];

  // Lane 4g + t gets the warp's keys g and g + 8, each for rows 2t and 2t + 1 of every block.
  __device__ __forceinline__ static void Score(float (&scores)[kBlocks][4], KvTile keys, QueryTile queries, int blocks) {
    const int lane = Lane(), key = threadIdx.x / 32 * 16 + lane % 16;
    float sums[2][kBlocks][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 32; ++step) {
      uint32_t a[2][4];
      if constexpr (kFp8) {
        // A lane gets 4 neighbouring features, in the order 0, 2, 1, 3; the queries follow suit.
        uint32_t bytes[4];
        ptx::LoadMatrices(bytes, keys.Chunk(key, 2 * step + lane / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[i / 2][i % 2] = WidenEvenBytes<T>(bytes[i]);
          a[i / 2][i % 2 + 2] = WidenOddBytes<T>(bytes[i]);
        }
      } else {
        ptx::LoadMatrices(a[0], keys.Chunk(key, 4 * step + lane / 16));
        ptx::LoadMatrices(a[1], keys.Chunk(key, 4 * step + 2 + lane / 16));
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block > 0 && block >= blocks) break;
        uint32_t b[4];
        if constexpr (kFp8) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint2 four = ptx::Shared<uint2>(queries.Byte(kBlockRows * block + lane / 4, 64 * step + 32 * i + lane % 4 * 8));
            b[2 * i] = LowHalves(four.x, four.y);
            b[2 * i + 1] = HighHalves(four.x, four.y);
          }
        } else {
          ptx::LoadMatrices(b, queries.Chunk(kBlockRows * block + lane % 8, 4 * step + lane / 8));
        }
        ptx::Mma<T>(sums[0][block], a[0], b[0], b[1]);
        ptx::Mma<T>(sums[1][block], a[1], b[2], b[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) scores[i / 4][i % 4] = sums[0][i / 4][i % 4] + sums[1][i / 4][i % 4];
  }

  __device__ __forceinline__ static void Accumulate(Partial<kFragments> (&piece)[kBlocks], KvTile values, const Weights& weights, int blocks) {
    const int lane = Lane();
#pragma unroll
    for (int key = 0; key < kSplitKeys; key += 32) {
      uint32_t b[kBlocks][4];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block == 0 || block < blocks) ptx::LoadMatricesTransposed(b[block], ptx::SharedAddress(weights[block][key + lane]));
      }
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const int sixteen = threadIdx.x / 32 * kFragments + fragment;
        uint32_t a[2][4];
        if constexpr (kFp8) {
          uint32_t bytes[4];
          ptx::LoadMatricesTransposed(bytes, values.Chunk(key + lane, sixteen));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            a[i / 2][i % 2 * 2] = WidenEvenBytes<T>(bytes[i]);
            a[i / 2][i % 2 * 2 + 1] = WidenOddBytes<T>(bytes[i]);
          }
        } else {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            ptx::LoadMatricesTransposed(a[i], values.Chunk(key + 16 * i + lane / 16 * 8 + lane % 8, 2 * sixteen + lane / 8 % 2));
          }
        }
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          if (block > 0 && block >= blocks) break;
          ptx::Mma<T>(piece[block].values[fragment], a[0], b[block][0], b[block][1]);
          ptx::Mma<T>(piece[block].values[fragment], a[1], b[block][2], b[block][3]);
        }
      }
    }
  }

  // Which feature `values[fragment][2 * which + row]` is.
  __device__ __forceinline__ static int Feature(int fragment, int which) {
    return 16 * (threadIdx.x / 32 * kFragments + fragment) + (kFp8 ? Lane() / 4 * 2 + which : Lane() / 4 + 8 * which);
  }
};

}  // namespace ropewalk::cuda::sm80
