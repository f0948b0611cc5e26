// The split kernel's two products for MLA, on Hopper's tensor cores. They read the wide tile
// themselves, where a crew's warps would take twice as long to pass it through their registers.
#pragma once

#include "ropewalk/cuda/sm90/products.cuh"
#include "ropewalk/cuda/split/products.cuh"

namespace ropewalk::cuda::sm90 {

template <class Shape, int kBlocks>
class LatentProducts : public split::Products<Shape, kBlocks> {
  using Base = split::Products<Shape, kBlocks>;
  using T = Shape::T;
  static_assert(kBlocks == 2 && Shape::kKeys == 64);

 public:
  using Base::Base;

  __device__ __forceinline__ void Score(float (&scores)[2][4], Shape::KvTile keys,
                                        Shape::QueryTile queries, int) const {
    keys.address = DescriptorBase(keys.address);
    queries.address = DescriptorBase(queries.address);
    ptx::FenceAsyncProxy();  // for rows that were gathered
    for (auto& block : scores) ptx::Forget(block);
    ptx::BeginProducts();
#pragma unroll
    for (int feature = 0; feature < Shape::kKeyDim; feature += 16) {
      ptx::NarrowWgmma<T, false>(scores[0], scores[1], MatrixAt(keys, 0, feature),
                                 MatrixAt(queries, 0, feature), feature > 0);
    }
    ptx::CommitProducts();
    ptx::WaitProducts<0>();
    for (auto& block : scores) ptx::Pin(block);
  }

  __device__ __forceinline__ void Accumulate(Shape::Result (&piece)[2], Shape::KvTile values,
                                             const Shape::Exchange& exchange, int) const {
    constexpr uint32_t kKeyBytes = sizeof(exchange.weights[0][0]);
    values.address = DescriptorBase(values.address);
    const uint32_t weights = DescriptorBase(ptx::SharedAddress(exchange.weights));
    Pin(piece);
    ptx::BeginProducts();
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
#pragma unroll
      for (int i = 0; i < Shape::kFragments; ++i) {
        ptx::NarrowWgmma<T, true>(piece[0].values[i], piece[1].values[i],
                                  MatrixAt(values, key, 64 * i),
                                  ptx::DescribePlain<8 * kKeyBytes, sizeof(exchange.weights[0])>(
                                      weights, key * kKeyBytes),
                                  true);
      }
    }
    ptx::CommitProducts();
    ptx::WaitProducts<0>();
    Pin(piece);
  }

  __device__ __forceinline__ int LaneFeature() const { return 16 * this->warp_ + this->lane_ / 4; }
  __device__ __forceinline__ static int FeatureStep(int fragment, int which) {
    return 64 * fragment + 8 * which;
  }

 private:
  __device__ __forceinline__ static void Pin(Shape::Result (&piece)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kFragments; ++i) ptx::Pin(piece[i % 2].values[i / 2]);
  }
};

}  // namespace ropewalk::cuda::sm90
