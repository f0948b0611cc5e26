// The decode kernel's two GEMMs for wide heads, on `wgmma`. It reads the wide tile from shared
// memory, where `mma.sync` would take twice as long to pass it through registers.
#pragma once

#include "ropewalk/cuda/attention/decode/gemms.cuh"
#include "ropewalk/cuda/attention/prefill/gemms_sm90.cuh"

namespace ropewalk::cuda::prefill {

template <class Shape, int kBlocks>
class WideGemms : public decode::Gemms<Shape, kBlocks> {
  using Base = decode::Gemms<Shape, kBlocks>;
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
    ptx::WgmmaFence();
#pragma unroll
    for (int feature = 0; feature < Shape::kKeyDim; feature += 16) {
      ptx::NarrowWgmma<T, false>(scores[0], scores[1], MatrixAt(keys, 0, feature),
                                 MatrixAt(queries, 0, feature), feature > 0);
    }
    ptx::WgmmaCommit();
    ptx::WgmmaWait<0>();
    for (auto& block : scores) ptx::FenceRegisters(block);
  }

  __device__ __forceinline__ void Accumulate(Shape::Result (&split)[2], Shape::KvTile values,
                                             const Shape::Exchange& exchange, int) const {
    constexpr uint32_t kKeyBytes = sizeof(exchange.weights[0][0]);
    values.address = DescriptorBase(values.address);
    const uint32_t weights = DescriptorBase(ptx::SharedAddress(exchange.weights));
    FenceRegisters(split);
    ptx::WgmmaFence();
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
#pragma unroll
      for (int i = 0; i < Shape::kFragments; ++i) {
        ptx::NarrowWgmma<T, true>(split[0].values[i], split[1].values[i],
                                  MatrixAt(values, key, 64 * i),
                                  ptx::PlainDescriptor<8 * kKeyBytes, sizeof(exchange.weights[0])>(
                                      weights, key * kKeyBytes),
                                  true);
      }
    }
    ptx::WgmmaCommit();
    ptx::WgmmaWait<0>();
    FenceRegisters(split);
  }

  __device__ __forceinline__ int LaneFeature() const { return 16 * this->warp_ + this->lane_ / 4; }
  __device__ __forceinline__ static int FeatureStep(int fragment, int which) {
    return 64 * fragment + 8 * which;
  }

 private:
  __device__ __forceinline__ static void FenceRegisters(Shape::Result (&split)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kFragments; ++i) ptx::FenceRegisters(split[i % 2].values[i / 2]);
  }
};

}  // namespace ropewalk::cuda::prefill
