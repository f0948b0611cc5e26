// A linear layer for over 128 rows on Hopper. It saves what cuBLASLt cannot: the pass for a gate or
// an activation, and through PDL the gaps between kernels.
//
// It is the usual persistent, warp-specialised GEMM. One producer warp loads x and the weights by
// TMA, and one or two consumer warpgroups each multiply 64 rows of x by the tile's weight rows. The
// two blocks of a cluster take neighbouring rows and multicast a half of the weights each, or else
// neighbouring features and a half of x. The sums start from the bias, and gate and up meet in the
// same thread.
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/linear/output_tile.cuh"
#include "ropewalk/cuda/primitives/activation.cuh"
#include "ropewalk/cuda/primitives/pipeline.cuh"
#include "ropewalk/cuda/primitives/tile.cuh"
#include "ropewalk/cuda/primitives/vectors.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/tma.cuh"
#include "ropewalk/cuda/ptx/wgmma.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/tma.h"

namespace ropewalk::cuda::linear {
namespace {

constexpr int kDepth = 64;  // input features of a stage
constexpr int kClusterSize = 2;
constexpr int kGroupRowTiles = 8;
constexpr double kProductsPerClock = 2048;  // of a multiprocessor
using Staging = Tile<16, kPanelWidth>;      // of a warp's output

struct Grid {
  int feature_tiles, row_tiles;  // of a cluster
  bool shares_x;
  int last_feature_tile;  // of a block
};

struct Job {
  CUtensorMap weights[kMaxProjections], x;
  LinearParams params;
  Grid grid;
};

template <class T, int kRows, int kWidth>
class Block {
 public:
  static constexpr int kConsumerWarps = kRows / 16;
  // Two consumer warpgroups need the registers of a third. One leaves room for the next kernel.
  static constexpr bool kTakesRegisters = kRows > 64;
  static constexpr int kThreads = 32 * kConsumerWarps + (kTakesRegisters ? 128 : 32);
  static constexpr int kHalf = kWidth / 2;
  static constexpr int kStageBytes = (kRows + kWidth) * kPanelWidth;
  static constexpr int kStages = 208 * 1024 / kStageBytes;
  using Tile = OutputTile<kHalf, kRows>;

  struct Shared {
    char stages[kStages][kStageBytes];
    char staging[kConsumerWarps][Staging::kBytes];
    Pipeline<kStages> pipeline;
  };

  __device__ __forceinline__ Block(const Job& job, Shared& shared)
      : job_(job),
        p_(job.params),
        grid_(job.grid),
        shared_(shared),
        rank_(blockIdx.x % kClusterSize),
        steps_(CeilDiv(p_.in_features, kDepth)) {}

  // For one thread. Constant weights fill the pipeline before the PDL wait.
  __device__ __forceinline__ void Produce() const {
    int early = p_.constant_weights ? min(kStages, steps_) : 0;
    const Tile first = TileAt(blockIdx.x / kClusterSize);
#pragma unroll 1
    for (int step = 0; step < early; ++step) LoadWeights(first, step, step);
    ptx::PdlWait();
    PipelineState state;
    ForEachTile([&](const Tile& tile) {
#pragma unroll 1
      for (int step = 0; step < steps_; ++step) {
        const PipelineState at = state.Advance(kStages);
        ptx::Barrier& full = shared_.pipeline.full[at.stage];
        shared_.pipeline.WaitUntilEmpty(at);
        full.ArriveExpecting(kStageBytes);
        if (step >= early) LoadWeights(tile, step, at.stage);
        LoadX(tile, step, at.stage);
      }
      early = 0;
    });
  }

  __device__ __forceinline__ void Consume(int warp) const {
    PipelineState state;
    ForEachTile([&](const Tile& tile) {
      const Line line{tile.first_row + 16 * warp + Lane() / 8, tile.first_column + Lane() % 8 * 8,
                      min(p_.projections[tile.projection].out_features - tile.first_feature,
                          tile.Features(p_.gated)) -
                          Lane() % 8 * 8};
      Sums sums;
      StartFromBias(sums, tile);
      Residual residual;
      LoadResidual(residual[0], line, 0);
      LoadResidual(residual[1], line, 64);
      Multiply(sums, state, warp / 4);
      const Staging staging{ptx::SharedAddress(shared_.staging[warp])};
      // Most layers are one of the first two. Unrolled, the rest would not fit the first 64 KiB.
      if (Likely(p_.gated && p_.activation == Activation::kSilu)) {
        Write<true>(sums, residual, staging, line, true, Activation::kSilu);
      } else if (Likely(!p_.gated && p_.activation == Activation::kNone)) {
        Write<true>(sums, residual, staging, line, false, Activation::kNone);
      } else {
        Write<false>(sums, residual, staging, line, p_.gated, p_.activation);
      }
    });
  }

 private:
  // Number i of lane 4g + t is for row g + i / 2 % 2 * 8 and column i / 4 * 8 + 2t + i % 2.
  using Sums = float[kWidth / 2];

  // The residual and the output travel in whole lines of 64 features, through the warp's staging
  // tile. A lane has 8 features of every fourth row.
  struct Line {
    int row, column, features_left;
  };
  using Residual = Vector<T, 8>[2][4];  // registers allow loading two lines ahead

  // Tiles that run together share few rows of x and few weights, so that L2 holds both.
  __device__ __forceinline__ Tile TileAt(uint32_t index) const {
    const uint32_t group_tiles = kGroupRowTiles * grid_.feature_tiles;
    const uint32_t first = index / group_tiles * kGroupRowTiles, within = index % group_tiles;
    const uint32_t rows = min(kGroupRowTiles, grid_.row_tiles - first);
    const int feature_tile = within / rows, row_tile = first + within % rows;
    return Tile::At(p_,
                    grid_.shares_x
                        ? min(feature_tile * kClusterSize + rank_, grid_.last_feature_tile)
                        : feature_tile,
                    grid_.shares_x ? row_tile : row_tile * kClusterSize + rank_);
  }

  template <class Visit>
  __device__ __forceinline__ void ForEachTile(Visit visit) const {
#pragma unroll 1
    for (uint32_t index = blockIdx.x / kClusterSize; index < grid_.row_tiles * grid_.feature_tiles;
         index += gridDim.x / kClusterSize)
      visit(TileAt(index));
  }

  // Weights are not read again soon, so they should not push other data out of L2.
  __device__ __forceinline__ void LoadWeights(const Tile& tile, int step, uint32_t stage) const {
    const auto load = [&](bool multicast, int half) {
      Load(multicast, stage, kRows + half * kHalf, job_.weights[tile.ProjectionOf(half)], step,
           tile.FeatureOf(half), ptx::CacheHint::kEvictFirst);
    };
    load(!grid_.shares_x, rank_);
    if (grid_.shares_x) load(false, rank_ ^ 1);
  }

  __device__ __forceinline__ void LoadX(const Tile& tile, int step, uint32_t stage) const {
    const int row = grid_.shares_x ? rank_ * kRows / kClusterSize : 0;
    Load(grid_.shares_x, stage, row, job_.x, step, tile.first_row + row,
         ptx::CacheHint::kEvictNormal);
  }

  __device__ __forceinline__ void Load(bool multicast, uint32_t stage, int stage_row,
                                       const CUtensorMap& matrix, int step, int row,
                                       ptx::CacheHint hint) const {
    const uint32_t target = ptx::SharedAddress(shared_.stages[stage]) + stage_row * kPanelWidth;
    ptx::Barrier& full = shared_.pipeline.full[stage];
    multicast ? ptx::TmaLoadMulticast(target, matrix, step * kDepth, row, full, hint)
              : ptx::TmaLoad(target, matrix, step * kDepth, row, full, hint);
  }

  __device__ __forceinline__ void StartFromBias(Sums& sums, const Tile& tile) const {
    Zero(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = p_.projections[tile.ProjectionOf(half)];
      if (!projection.bias) continue;
      const T* bias =
          static_cast<const T*>(projection.bias) + tile.FeatureOf(half) + Lane() % 4 * 2;
#pragma unroll
      for (int feature = 0; feature < kHalf; feature += 8) {
        const auto pair = LoadVector<2, true>(
            bias + feature, projection.out_features - tile.FeatureOf(half) - feature);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[(half * kHalf + feature) / 2 + i] = static_cast<float>(pair[i % 2]);
      }
    }
  }

  __device__ __forceinline__ void LoadResidual(Vector<T, 8> (&residual)[4], Line line,
                                               int first) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      residual[i] =
          LoadVector<8, true>(RowOf<T>(p_.residual, line.row + 4 * i) + line.column + first,
                              p_.residual ? line.features_left - first : 0);
    }
  }

  __device__ __forceinline__ void Multiply(Sums& sums, PipelineState& state, int group) const {
    PipelineState previous;
    ptx::FenceRegisters(sums);
    // ptxas serializes the products of a loop that might not run.
    __builtin_assume(steps_ > 0);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const PipelineState at = state.Advance(kStages);
      const uint32_t stage = ptx::SharedAddress(shared_.stages[at.stage]);
      shared_.pipeline.WaitUntilFull(at);
      ptx::WgmmaFence();
#pragma unroll
      for (int feature = 0; feature < kDepth; feature += 16) {
        ptx::Wgmma<T, kWidth>(sums, ptx::PanelDescriptor(stage + group * 64 * kPanelWidth, feature),
                              ptx::PanelDescriptor(stage + kRows * kPanelWidth, feature), true);
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<1>();
      if (step > 0) shared_.pipeline.ReleaseToCluster(previous, kClusterSize);
      previous = at;
    }
    ptx::WgmmaWait<0>();
    ptx::FenceRegisters(sums);
    shared_.pipeline.ReleaseToCluster(previous, kClusterSize);
  }

  // After each line the sums move down, so that the loop need not be unrolled.
  template <bool kUnrolled>
  __device__ __forceinline__ void Write(Sums& sums, Residual& residual, Staging staging, Line line,
                                        bool gated, Activation activation) const {
    const int features = gated ? kHalf : kWidth;
    const auto of_line = [&](int i) { return staging.Chunk(4 * i + Lane() / 8, Lane() % 8); };
    const auto of_matrices = [&](int step) {
      return staging.Chunk(Lane() % 16, 2 * step + Lane() / 16);
    };
#pragma unroll(kUnrolled ? 4 : 1)
    for (int first = 0; first < kWidth; first += 64) {
      if (first >= features) break;
      if (p_.residual) {
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::Shared<Vector<T, 8>>(of_line(i)) = residual[0][i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) residual[0][i] = residual[1][i];
      if (p_.residual && first + 128 < features) LoadResidual(residual[1], line, first + 128);
      __syncwarp();
      float values[32];
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = sums[i];
      Activate(activation, values);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (kUnrolled && first + 16 * step >= features) break;
        uint32_t pairs[4] = {};
        if (p_.residual) ptx::LoadMatrices(pairs, of_matrices(step));
        const auto result = [&](int i) {
          const float up = gated ? sums[Min(kHalf / 2 + 8 * step + i, kWidth / 2 - 1)] : 1.0f;
          return fmaf(values[8 * step + i], up,
                      static_cast<float>(reinterpret_cast<const T*>(pairs)[i]));
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = Pack<T>(result(2 * i), result(2 * i + 1));
        __syncwarp();
        ptx::StoreMatrices(of_matrices(step), pairs);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::StoreIf(first < line.features_left,
                     RowOf<T>(p_.out, line.row + 4 * i) + line.column + first,
                     ptx::Shared<uint4>(of_line(i)));
      }
      __syncwarp();
#pragma unroll
      for (int i = 32; i < kWidth / 2; ++i) sums[i - 32] = sums[i];
    }
  }

  const Job& job_;
  const LinearParams& p_;
  const Grid& grid_;
  Shared& shared_;
  const int rank_;  // in the cluster
  const int steps_;
};

template <class Block>
__global__ void __maxnreg__(Block::kTakesRegisters ? 168 : 208)
    ManyRowsKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char many_rows_shared[];
  auto& shared = *reinterpret_cast<Block::Shared*>(many_rows_shared);
  const Block block(job, shared);
  const int warp = Warp();
  if (warp == 0) {
    ptx::PrefetchTensorMap(Lane() < job.params.num_projections ? job.weights[Lane()] : job.x);
    shared.pipeline.Init(Block::kConsumerWarps * kClusterSize);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  ptx::SyncCluster();
  // A block stays while its partner may still arrive at its barriers.
  if (Likely(warp >= Block::kConsumerWarps)) {
    if constexpr (Block::kTakesRegisters) ptx::ShrinkRegisters<40>();
    if (warp == Block::kConsumerWarps && ptx::ElectOne()) block.Produce();
    __syncwarp();
    ptx::SyncCluster();
  } else {
    if constexpr (Block::kTakesRegisters) ptx::GrowRegisters<232>();
    ptx::PdlWaitAndTrigger();
    block.Consume(warp);
    ptx::SyncCluster();
  }
}

template <class Visit>
void ForEachTileShape(Visit visit) {
  visit.template operator()<128, 256>();
  visit.template operator()<128, 224>();
  visit.template operator()<128, 192>();
  visit.template operator()<128, 160>();
  visit.template operator()<128, 128>();
  visit.template operator()<64, 192>();
  visit.template operator()<64, 128>();
  visit.template operator()<64, 96>();
}

template <class Tile>
Grid GridOf(const LinearParams& p, bool shares_x) {
  const int features = Tile::Count(p), rows = Tile::RowTiles(p);
  return {.feature_tiles = CeilDiv(features, shares_x ? kClusterSize : 1),
          .row_tiles = CeilDiv(rows, shares_x ? 1 : kClusterSize),
          .shares_x = shares_x,
          .last_feature_tile = features - 1};
}

template <class T, int kRows, int kWidth>
void LaunchTiles(const LinearParams& p, bool shares_x, Stream stream) {
  using Instance = Block<T, kRows, kWidth>;
  Job job{.params = p, .grid = GridOf<typename Instance::Tile>(p, shares_x)};
  job.x = DescribeMatrix(p.x, p.num_rows, p.in_features, kRows / (shares_x ? kClusterSize : 1));
  for (int i = 0; i < p.num_projections; ++i)
    job.weights[i] = DescribeMatrix(p.projections[i].weight, p.projections[i].out_features,
                                    p.in_features, Instance::kHalf);
  const int clusters = Min(job.grid.feature_tiles * job.grid.row_tiles,
                           PropertiesOf(stream.device).multiprocessors / kClusterSize);
  Kernel(ManyRowsKernel<Instance>, stream, Instance::kThreads, sizeof(typename Instance::Shared))
      .Launch(clusters * kClusterSize, &job, true, kClusterSize);
}

bool Serves(const LinearParams& p) {
  bool serves = p.out_dtype == p.dtype && HasAlignedRows(p.out.data, p.out.row_stride, p.dtype) &&
                HasAlignedRows(p.residual.data, p.residual.row_stride, p.dtype);
  for (int i = 0; i < p.num_projections; ++i)
    serves &= HasAlignedRows(p.projections[i].bias, p.projections[i].out_features, p.dtype);
  return serves;
}

}  // namespace

ManyRowsPlan PlanManyRows(const LinearParams& p, int multiprocessors) {
  ManyRowsPlan plan;
  if (!Serves(p)) return plan;
  ForEachTileShape([&]<int kRows, int kWidth> {
    for (const bool shares_x : {false, true}) {
      const Grid grid = GridOf<typename Block<half, kRows, kWidth>::Tile>(p, shares_x);
      const double blocks = 1.0 * kClusterSize * grid.feature_tiles * grid.row_tiles;
      const double waves = std::ceil(blocks / (multiprocessors / kClusterSize * kClusterSize));
      const double steps = CeilDiv(p.in_features, kDepth);
      // The smallest tiles wait for their loads.
      const double step = Max(kRows * kWidth * kDepth / kProductsPerClock, 1.8 * (kRows + kWidth)) +
                          (shares_x ? 83 : 0);
      const int loaded = kRows + kWidth - (shares_x ? kRows : kWidth) / kClusterSize;
      // A block that takes all registers cannot start beside the kernel before it.
      const double clocks = waves * (steps * step + 14.4 * kWidth + 1300) +
                            0.46 * steps * loaded * blocks / multiprocessors +
                            (kRows > 64 ? 1880 : 0);
      if (clocks < plan.clocks) plan = {kRows, kWidth, shares_x, static_cast<int>(waves), clocks};
    }
  });
  return plan;
}

void LaunchManyRows(const LinearParams& p, const ManyRowsPlan& plan, Stream stream) {
  ForEachTileShape([&]<int kRows, int kWidth> {
    if (kRows != plan.rows || kWidth != plan.width) return;
    p.dtype == DType::kFloat16 ? LaunchTiles<half, kRows, kWidth>(p, plan.shares_x, stream)
                               : LaunchTiles<nv_bfloat16, kRows, kWidth>(p, plan.shares_x, stream);
  });
}

}  // namespace ropewalk::cuda::linear
