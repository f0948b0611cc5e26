// A linear layer for few rows on Ampere and later, and for float32 anywhere.
//
// Each weight is used once, so it goes from memory straight to registers. A block multiplies a tile
// of weight rows. Its eight warps take the input features in alternating runs (split-K), and their
// sums are added in order through shared memory. 16-bit types run on `mma.sync` with A and B
// swapped, and float32 on FMAs.
#include "ropewalk/cuda/linear/epilogue.cuh"
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/ptx/math.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/sync.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda::linear {
namespace {

constexpr int kWarps = kEpilogueThreads / 32;

// Lane 4g + t reads 16 bytes of weight rows g, g + 8 and so on. A sum may take its terms in any
// order, so those bytes serve as the fragments of two MMAs as they lie, given the same bytes of x.
template <class T, int kTileRows>
class Block {
 public:
  static constexpr bool kFloat = std::is_same_v<T, float>;
  static constexpr int kRows = kTileRows;
  static constexpr int kHalf = kFloat ? 8 : 16;
  static constexpr int kSumsStride = 2 * kHalf + 4;  // the padding avoids bank conflicts
  using Sums = float[kWarps][kRows][kSumsStride];
  using Tile = OutputTile<kHalf, kRows>;

  __device__ __forceinline__ Block(const LinearParams& p, const Tile& tile)
      : p_(p), first_row_(tile.first_row) {
    // Rows past the end repeat the last one, and are never written.
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const Projection& projection = p.projections[tile.ProjectionOf(8 * i / kHalf)];
      const int row = tile.FeatureOf(8 * i / kHalf) + 8 * i % kHalf + Lane() / 4;
      weights_[i] = RowOf<T>(projection.weight, min(row, projection.out_features - 1));
    }
  }

  __device__ __forceinline__ void Prefetch() const {
    for (const T* row : weights_) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (const int feature = FeatureOf(0, load); feature < p_.in_features)
          ptx::PrefetchL2(row + feature);
      }
    }
  }

  __device__ __forceinline__ void Multiply(Sums& shared) const {
    float sums[kRows / 8][kFloat ? 16 : 8] = {};
#pragma unroll 1
    for (int first = 0; first + Warp() * kRun < p_.in_features; first += kWarps * kRun) {
      uint4 weights[kLoads][kLaneRows];
#pragma unroll
      for (int i = 0; i < kLoads * kLaneRows; ++i) {
        const int feature = FeatureOf(first, i % kLoads);
        weights[i % kLoads][i / kLoads] =
            ptx::LoadOnceIf(feature < p_.in_features, weights_[i / kLoads] + feature);
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
#pragma unroll
        for (int group = 0; group < kRows / 8; ++group)
          MultiplyAdd(sums[group], weights[load], 8 * group, FeatureOf(first, load));
      }
    }
#pragma unroll
    for (int group = 0; group < kRows / 8; ++group) Share(shared[Warp()] + 8 * group, sums[group]);
  }

 private:
  static constexpr int kLaneRows = 2 * kHalf / 8;
  static constexpr int kLaneFeatures = 16 / sizeof(T);
  static constexpr int kLoads = 4;  // of each row, in flight together
  static constexpr int kRun = kLoads * 4 * kLaneFeatures;

  __device__ __forceinline__ static int FeatureOf(int first, int load) {
    return first + threadIdx.x / 32 * kRun + (4 * load + Lane() % 4) * kLaneFeatures;
  }

  __device__ __forceinline__ uint4 LoadX(int row, int feature) const {
    const bool present = first_row_ + row < p_.num_rows && feature < p_.in_features;
    return present ? *reinterpret_cast<const uint4*>(RowOf<T>(p_.x, first_row_ + row) + feature)
                   : uint4{};
  }

  // For 8 rows of x.
  __device__ __forceinline__ void MultiplyAdd(float* sums, const uint4 (&weights)[kLaneRows],
                                              int first_row, int feature) const {
    if constexpr (kFloat) {
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const uint4 x = LoadX(first_row + row, feature);
#pragma unroll
        for (int i = 0; i < 4 * kLaneRows; ++i) {
          float& sum = sums[2 * row + i / 4];
          sum = fmaf(__uint_as_float((&weights[i / 4].x)[i % 4]), __uint_as_float((&x.x)[i % 4]),
                     sum);
        }
      }
    } else {
      const uint4 x = LoadX(first_row + Lane() / 4, feature);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 low = weights[2 * half], high = weights[2 * half + 1];
        ptx::Mma<T>(sums + 4 * half, {low.x, high.x, low.y, high.y}, x.x, x.y);
        ptx::Mma<T>(sums + 4 * half, {low.z, high.z, low.w, high.w}, x.z, x.w);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void Share(float (*rows)[kSumsStride],
                                               const float (&sums)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float sum = sums[i];
      if constexpr (kFloat) {
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (Lane() % 4 == 0) rows[i / 2][i % 2 * 8 + Lane() / 4] = sum;
      } else {
        rows[Lane() % 4 * 2 + i % 2][i / 2 * 8 + Lane() / 4] = sum;
      }
    }
  }

  const LinearParams& p_;
  const int first_row_;
  const T* weights_[kLaneRows];
};

template <class T, int kRows>
__global__ void __launch_bounds__(kEpilogueThreads, kRows <= 32 ? 2 : 1)
    LinearKernel(const __grid_constant__ LinearParams p) {
  using Instance = Block<T, kRows>;
  extern __shared__ __align__(16) char portable_shared[];
  auto& sums = *reinterpret_cast<Instance::Sums*>(portable_shared);
  const auto tile = Instance::Tile::At(p, blockIdx.x);
  const Instance math(p, tile);
  if (ptx::kHopper) math.Prefetch();
  ptx::PdlWait();
  math.Multiply(sums);
  ptx::PdlTrigger();
  Epilogue<T, Instance::kHalf, kRows, 1> epilogue(p, tile);
  __syncthreads();
  epilogue.Write([&](int row, int column) {
    float4 total{};
    for (const auto& of_warp : sums)
      total = total + reinterpret_cast<const float4&>(of_warp[row][column]);
    return total;
  });
}

template <class T, int kRows>
void LaunchRows(const LinearParams& p, Stream stream) {
  using Instance = Block<T, kRows>;
  static_assert(sizeof(typename Instance::Sums) <= kLeastSharedBytes);
  Kernel(LinearKernel<T, kRows>, stream, kEpilogueThreads, sizeof(typename Instance::Sums))
      .Launch(Instance::Tile::Count(p) * Instance::Tile::RowTiles(p), &p);
}

}  // namespace

void LaunchPortable(const LinearParams& p, Stream stream) {
  VisitElement(p.dtype, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, float>) {
      if (p.num_rows > 32) return LaunchRows<T, 64>(p, stream);
      if (p.num_rows > 16) return LaunchRows<T, 32>(p, stream);
      if (p.num_rows > 8) return LaunchRows<T, 16>(p, stream);
    }
    LaunchRows<T, 8>(p, stream);
  });
}

}  // namespace ropewalk::cuda::linear
