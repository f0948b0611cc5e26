// The decode kernel's two GEMMs, on `mma.sync`. Both swap A and B, so that the few query rows take
// the narrow side of the instruction. The warps share out the keys for Q K^T, and the value
// features for P V.
#pragma once

#include "ropewalk/cuda/attention/decode/worker.cuh"
#include "ropewalk/cuda/ptx/math.cuh"

namespace ropewalk::cuda::decode {

template <class Shape, int kBlocks>
class Gemms {
 public:
  using T = Shape::T;
  static constexpr int kFragments = Shape::kFragments;
  static constexpr int kSixteens = Shape::kKeys / (16 * kWarps);  // of keys, for each warp

  __device__ __forceinline__ Gemms(int thread, const Fp8Format& fp8)
      : lane_(thread & 31), warp_(thread >> 5 & 3), fp8_(fp8) {}

  // Number i of lane 4g + t is for the warp's key g + i / 2 * 8, and for row 2t + i % 2.
  __device__ __forceinline__ void Score(float (&scores)[kBlocks][4 * kSixteens], Shape::KvTile keys,
                                        Shape::QueryTile queries, int blocks) const {
    // Two sums that do not wait for each other.
    float sums[kBlocks][2][4] = {};
#pragma unroll
    for (int step = 0; step < Shape::kKeyDim / 32; ++step) {
      uint32_t a[kSixteens][2][4];
#pragma unroll
      for (int i = 0; i < kSixteens; ++i) LoadKeys(a[i], keys, 16 * (warp_ * kSixteens + i), step);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block > 1 && block >= blocks) break;
        uint32_t b[4];
        LoadQueries(b, queries, kBlockRows * block, step);
#pragma unroll
        for (int i = 0; i < 2 * kSixteens; ++i) {
          const int half = i / kSixteens;
          ptx::Mma<T>(sums[block][i % 2], a[i % kSixteens][half], b[2 * half], b[2 * half + 1]);
        }
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4 * kSixteens; ++i) {
        scores[block][i] = kSixteens == 2 ? sums[block][i / 4][i % 4]
                                          : sums[block][0][i % 4] + sums[block][1][i % 4];
      }
    }
  }

  __device__ __forceinline__ void Accumulate(Shape::Result (&split)[kBlocks], Shape::KvTile values,
                                             const Shape::Exchange& exchange, int blocks) const {
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 32) {
      uint32_t a[kFragments][2][4];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) LoadValues(a[i], values, key, warp_ * kFragments + i);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block > 1 && block >= blocks) break;
        uint32_t b[4];
        ptx::LoadMatricesTransposed(b, ptx::SharedAddress(exchange.weights[block][key + lane_]));
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) {
          const int half = i / kFragments;
          ptx::Mma<T>(split[block].values[i % kFragments], a[i % kFragments][half], b[2 * half],
                      b[2 * half + 1]);
        }
      }
    }
  }

  // A weight of 0 does not hide a NaN, so the warp clears its features of the keys not in `rows`.
  __device__ __forceinline__ void ClearValuesOutside(Shape::KvTile values, KeyRange rows) const {
    constexpr int kChunks = kFragments * Shape::kElementBytes;
#pragma unroll 1
    for (int row = lane_; row < Shape::kKeys; row += 32) {
      if (rows.Holds(row)) continue;
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        ptx::Shared<uint4>(values.Chunk(row, warp_ * kChunks + i)) = {};
    }
    ptx::FenceAsyncProxy();
    __syncwarp();
  }

  // `values[fragment][2 * which + row]` is feature LaneFeature() + FeatureStep(fragment, which).
  __device__ __forceinline__ int LaneFeature() const {
    return 16 * kFragments * warp_ + lane_ / 4 * (Shape::kFp8 ? 2 : 1);
  }
  __device__ __forceinline__ static int FeatureStep(int fragment, int which) {
    return 16 * fragment + which * (Shape::kFp8 ? 1 : 8);
  }

 protected:
  const uint32_t lane_, warp_;

 private:
  // 16 keys by 32 features. From FP8 a lane gets 4 neighbouring features, in the order 0, 2, 1, 3.
  __device__ __forceinline__ void LoadKeys(uint32_t (&a)[2][4], Shape::KvTile keys, int key,
                                           int step) const {
    if constexpr (Shape::kFp8) {
      uint32_t bytes[4];
      ptx::LoadMatrices(bytes, keys.From(key).Chunk(lane_ % 16, 2 * step + lane_ / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i / 2][i % 2] = WidenBytes<T, 0, 2>(bytes[i], fp8_);
        a[i / 2][i % 2 + 2] = WidenBytes<T, 1, 3>(bytes[i], fp8_);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ptx::LoadMatrices(a[i], keys.From(key).Chunk(lane_ % 16, 4 * step + 2 * i + lane_ / 16));
    }
  }

  // 8 rows by 32 features, in the order of the keys' features.
  __device__ __forceinline__ void LoadQueries(uint32_t (&b)[4], Shape::QueryTile queries, int row,
                                              int step) const {
    if constexpr (Shape::kFp8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 four =
            ptx::Shared<uint2>(queries.Byte(row + lane_ / 4, 64 * step + 32 * i + lane_ % 4 * 8));
        b[2 * i] = LowHalves(four.x, four.y);
        b[2 * i + 1] = HighHalves(four.x, four.y);
      }
    } else {
      ptx::LoadMatrices(b, queries.Chunk(row + lane_ % 8, 4 * step + lane_ / 8));
    }
  }

  // 16 features by 32 keys.
  __device__ __forceinline__ void LoadValues(uint32_t (&a)[2][4], Shape::KvTile values, int key,
                                             int sixteen) const {
    if constexpr (Shape::kFp8) {
      uint32_t bytes[4];
      ptx::LoadMatricesTransposed(bytes, values.From(key).Chunk(lane_, sixteen));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i / 2][i % 2 * 2] = WidenBytes<T, 0, 2>(bytes[i], fp8_);
        a[i / 2][i % 2 * 2 + 1] = WidenBytes<T, 1, 3>(bytes[i], fp8_);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::LoadMatricesTransposed(
            a[i], values.From(key + 16 * i)
                      .Chunk(lane_ / 16 * 8 + lane_ % 8, 2 * sixteen + lane_ / 8 % 2));
      }
    }
  }

  const Fp8Format& fp8_;
};

}  // namespace ropewalk::cuda::decode
