// A linear layer for few rows on Hopper, which streams the weights at the speed of memory. Its
// taller tiles also serve prompts whose length fits those of many_rows_sm90.cu badly.
//
// A and B are swapped: 128 weight rows take the wide side of `wgmma`, and the rows of x the narrow
// one. One producer warp loads both by TMA, and two consumer warpgroups multiply 64 weight rows
// each. Where that gives too few blocks, a cluster shares a tile by split-K and reduces through
// distributed shared memory. The splits depend on the weights' shape alone, so a row has the same
// bits in any batch. With enough rows to fill the GPU, one block takes them in series.
//
// PDL keeps memory busy between layers. A block has a multiprocessor to itself and triggers the
// next kernel shortly before its end. That kernel's blocks start on the idle multiprocessors, and
// fill their pipelines with constant weights while they wait.
#include <array>
#include <utility>

#include "ropewalk/cuda/linear/epilogue.cuh"
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/norm/row_norm.cuh"
#include "ropewalk/cuda/primitives/pipeline.cuh"
#include "ropewalk/cuda/primitives/tile.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/tma.cuh"
#include "ropewalk/cuda/ptx/wgmma.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/tma.h"

namespace ropewalk::cuda::linear {
namespace {

constexpr int kHalf = 64;   // weight rows of a consumer warpgroup
constexpr int kDepth = 64;  // input features of a stage
constexpr int kConsumerThreads = kEpilogueThreads;
constexpr int kThreads = kConsumerThreads + 32;
constexpr int kMaxSplits = 4;
constexpr int kHalfBytes = kHalf * kPanelWidth;
constexpr int kSumsStride = 2 * kHalf + 4;  // floats; the padding avoids bank conflicts
constexpr int kMaxNormRows = 2;
// The rows of the tiles that can take splits in series.
constexpr int kLeastSerialRows = 16, kMostSerialRows = 64;
// A deeper pipeline gains nothing. The GPU would stack blocks of half this size in pairs, and leave
// other multiprocessors idle.
constexpr int kSharedBytes = 180 * 1024;
constexpr int kLeastBlockBytes = 115 * 1024;
constexpr int kLeastStages = 5;  // for which the tallest tiles take more
constexpr int kMaxStages = kSharedBytes / (2 * kHalfBytes);

struct Job {
  CUtensorMap weights[kMaxProjections], x;
  LinearParams params;
  int splits;
  int split_steps;  // stages' worth of input features
  int sum_steps;    // that are summed apart; fewer where the block has several splits in series
  int stages;
  int normed_start, signals_start;  // in shared memory
  int pace;                         // clocks between early loads
  int lead;                         // steps before the last at which the next kernel is triggered
};

struct Signals {
  Pipeline<kMaxStages> pipeline;
  ptx::Barrier inputs_ready;
  NormSums<kMaxNormRows> norm_sums;
};

// With kNorms, the consumers normalise x into shared memory, where it stays. Otherwise each stage
// holds x after its weights. `wgmma` reads kRows rows however many there are, and what it finds in
// the others reaches only sums that are never written out.
template <class T, int kRows, bool kNorms>
class Block {
 public:
  using Tile = OutputTile<kHalf, kRows>;
  static constexpr int kStageBytes = 2 * kHalfBytes + (kNorms ? 0 : kRows * kPanelWidth);
  static constexpr int kSumsBytes = kRows * kSumsStride * sizeof(float);

  __device__ __forceinline__ Block(const Job& job, char* shared)
      : job_(job),
        p_(job.params),
        signals_(*reinterpret_cast<Signals*>(shared + job.signals_start)),
        base_(ptx::SharedAddress(shared)),
        split_(blockIdx.x % job.splits),
        tile_(Tile::At(p_, blockIdx.x / job.splits)),
        first_(split_ * job.split_steps * kDepth),
        steps_(Clamp(CeilDiv(p_.in_features - first_, kDepth), 0, job.split_steps)) {}

  // Lanes 0 and 1 load the halves of the weights, and lane 2 loads x.
  __device__ __forceinline__ void Produce() const {
    const CUtensorMap& weights = job_.weights[tile_.ProjectionOf(Lane() % 2)];
    ptx::PrefetchTensorMap(Lane() < 2 || kNorms ? weights : job_.x);
    signals_.pipeline.Init(kConsumerThreads / 32);
    if (Lane() == 0) signals_.inputs_ready.Init(1);
    ptx::FenceAsyncProxy();
    __syncwarp();
    ptx::SyncNamed(2, kThreads);
    // Weights are not read again soon, so they should not push other data out of L2.
    const auto load_weights = [&](int step, uint32_t stage) {
      if (Lane() >= 2) return;
      ptx::TmaLoad(base_ + stage * kStageBytes + Lane() * kHalfBytes, weights,
                   first_ + step * kDepth, tile_.FeatureOf(Lane()), signals_.pipeline.full[stage],
                   ptx::CacheHint::kEvictFirst);
    };
    const int early = p_.constant_weights ? min(job_.stages, steps_) : 0;
#pragma unroll 1
    for (int step = 0; step < early; ++step) {
      load_weights(step, step);
      // A burst would queue up in front of the loads that the previous kernel is waiting for.
      signals_.inputs_ready.EndsSoon(0, job_.pace);
      __syncwarp();
    }
    if (p_.constant_weights && early + job_.lead >= steps_) ptx::PdlTrigger();
    ptx::PdlWait();
    PipelineState state;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      if (step + 1 + job_.lead >= steps_) ptx::PdlTrigger();
      const PipelineState at = state.Advance(job_.stages);
      signals_.pipeline.WaitUntilEmpty(at);
      if (step >= early) load_weights(step, at.stage);
      if (Lane() == 2) {
        ptx::Barrier& full = signals_.pipeline.full[at.stage];
        if constexpr (!kNorms) {
          ptx::TmaLoad(base_ + at.stage * kStageBytes + 2 * kHalfBytes, job_.x,
                       first_ + step * kDepth, tile_.first_row, full, ptx::CacheHint::kEvictNormal);
        }
        full.ArriveExpecting(2 * kHalfBytes + (kNorms ? 0 : min(kRows, p_.num_rows) * kPanelWidth));
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void Consume() const {
    if constexpr (kNorms) PrefetchNormWeightsToL2<T>(p_.norm, p_.in_features);
    ptx::SyncNamed(2, kThreads);
    ptx::PdlWait();
    if (threadIdx.x == 0) signals_.inputs_ready.Arrive();
    if constexpr (kNorms) Normalise();
    Output output(p_, tile_, split_, job_.splits);
    float sums[kRows / 2];
    Multiply(sums);

    // The sums take the place of the stages, which both warpgroups must have read.
    ptx::SyncNamed(1, kConsumerThreads);
    const uint32_t column = threadIdx.x / 32 * 16 + Lane() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      ptx::Shared<float>(SumAt(i / 4 * 8 + Lane() % 4 * 2 + i % 2, column + i / 2 % 2 * 8)) =
          sums[i];
    if (job_.splits == 1) {
      ptx::SyncNamed(1, kConsumerThreads);
    } else {
      ptx::ArriveCluster();
      ptx::WaitCluster();
      ReduceSplits(output);
      __syncwarp();
      ptx::ArriveClusterRelaxed();
    }
    output.Write([&](int row, int first) { return ptx::Shared<float4>(SumAt(row, first)); });
    __syncwarp();
    // A block stays while others may read its sums.
    if (job_.splits > 1) ptx::WaitCluster();
  }

 private:
  static constexpr int kBatch = kRows >= 64 ? 4 : kRows == 32 ? 2 : 1;
  using Output = Epilogue<T, kHalf, kRows, kBatch>;

  __device__ __forceinline__ uint32_t SumAt(int row, int column) const {
    return base_ + (row * kSumsStride + column) * sizeof(float);
  }

  // Adds up, in the order of the splits, the sums that this thread will write.
  __device__ __forceinline__ void ReduceSplits(const Output& output) const {
#pragma unroll 1
    for (int half = 0; half <= p_.gated; ++half) {
      const int column = half * kHalf + output.Column();
#pragma unroll 1
      for (int first = 0; output.Has(first); first += kBatch) {
        float4 parts[kBatch][kMaxSplits];
#pragma unroll
        for (int i = 0; i < kBatch * kMaxSplits; ++i) {
          const int row = i / kMaxSplits, split = i % kMaxSplits;
          const bool present = output.Has(first + row) && split < job_.splits;
          parts[row][split] =
              present ? ptx::LoadFromBlock(SumAt(output.Row(first + row), column), split)
                      : float4{};
        }
#pragma unroll
        for (int row = 0; row < kBatch; ++row) {
          float4 total = parts[row][0];
#pragma unroll
          for (int split = 1; split < kMaxSplits; ++split) total = total + parts[row][split];
          if (output.Has(first + row))
            ptx::Shared<float4>(SumAt(output.Row(first + row), column)) = total;
        }
      }
    }
  }

  // Each 8 features of all rows lie together.
  __device__ __forceinline__ uint32_t NormedAt(int row, int feature) const {
    return base_ + job_.normed_start + ((feature - first_) / 8 * p_.num_rows + row) * kChunkBytes;
  }

  __device__ __forceinline__ void Normalise() const {
    PrefetchNormWeightsToL1<T>(p_.norm, p_.in_features);
    const RowNorm<T, kMaxNormRows, true> norm(p_.norm, p_.x, p_.num_rows, p_.in_features,
                                              signals_.norm_sums);
    norm.Apply(first_, first_ + steps_ * kDepth,
               [&](int row, int feature, const float (&values)[kNormWidth]) {
                 StoreVector<true>(&ptx::Shared<T>(NormedAt(row, feature)), kNormWidth, values);
               });
    ptx::FenceAsyncProxy();
    ptx::SyncNamed(1, kConsumerThreads);
  }

  __device__ __forceinline__ void Multiply(float (&total)[kRows / 2]) const {
    PipelineState state;
    if constexpr (kRows < kLeastSerialRows || kRows > kMostSerialRows) {
      MultiplySplit(total, 0, steps_, state);
    } else {
      Zero(total);
#pragma unroll 1
      for (int step = 0; step < steps_; step += job_.sum_steps) {
        float sums[kRows / 2];
        MultiplySplit(sums, step, min(step + job_.sum_steps, steps_), state);
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) total[i] += sums[i];
      }
    }
  }

  __device__ __forceinline__ void MultiplySplit(float (&sums)[kRows / 2], int begin, int end,
                                                PipelineState& state) const {
    const uint32_t half = Warp() / 4 * kHalfBytes;
    Zero(sums);
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      const PipelineState at = state.Advance(job_.stages);
      const uint32_t stage = base_ + at.stage * kStageBytes;
      signals_.pipeline.WaitUntilFull(at);
      ptx::FenceRegisters(sums);
      ptx::WgmmaFence();
#pragma unroll
      for (int feature = 0; feature < kDepth; feature += 16) {
        const uint64_t x =
            kNorms ? ptx::PlainRowsDescriptor(NormedAt(0, first_ + step * kDepth + feature),
                                              p_.num_rows * kChunkBytes)
                   : ptx::PanelDescriptor(stage + 2 * kHalfBytes, feature);
        ptx::Wgmma<T, kRows>(sums, ptx::PanelDescriptor(stage + half, feature), x, true);
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<0>();
      ptx::FenceRegisters(sums);
      if (Lane() == 0) signals_.pipeline.Release(at);
    }
  }

  const Job& job_;
  const LinearParams& p_;
  Signals& signals_;
  const uint32_t base_;
  const int split_;
  const Tile tile_;
  const int first_;  // input feature
  const int steps_;
};

template <class Block>
__global__ void __launch_bounds__(kThreads, Block::kSumsBytes < 16384 ? 2 : 1)
    FewRowsKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char few_rows_shared[];
  const Block block(job, few_rows_shared);
  if (Warp() == kConsumerThreads / 32) {
    block.Produce();
  } else {
    block.Consume();
  }
}

int FeatureTiles(const LinearParams& p) { return OutputTile<kHalf, 8>::Count(p); }

int MostSplits(const LinearParams& p) { return Clamp(p.in_features / (2 * kDepth), 1, kMaxSplits); }

// 96 blocks saturate memory. It is a constant, so that the bits do not depend on the GPU's size.
int InvariantSplits(const LinearParams& p) { return Clamp(96 / FeatureTiles(p), 1, MostSplits(p)); }

int SplitSteps(const LinearParams& p, int splits) {
  return CeilDiv(p.in_features, kDepth * splits);
}

int64_t NormedBytes(const LinearParams& p) {
  return int64_t{p.num_rows} * SplitSteps(p, InvariantSplits(p)) * kPanelWidth;
}

template <class T, int kRows, bool kNorms = false>
void LaunchRows(const LinearParams& p, int splits, Stream stream) {
  using Instance = Block<T, kRows, kNorms>;
  using Tile = Instance::Tile;
  Job job{.params = p, .splits = splits, .split_steps = SplitSteps(p, splits)};
  job.sum_steps = SplitSteps(p, p.num_rows <= kMaxInvariantRows ? InvariantSplits(p) : splits);
  for (int i = 0; i < p.num_projections; ++i)
    job.weights[i] = DescribeMatrix(p.projections[i].weight, p.projections[i].out_features,
                                    p.in_features, kHalf);
  if (!kNorms) job.x = DescribeMatrix(p.x, p.num_rows, p.in_features, Min(kRows, p.num_rows));
  const int blocks = Tile::Count(p) * Tile::RowTiles(p) * job.splits;
  const int multiprocessors = PropertiesOf(stream.device).multiprocessors;
  const int normed_bytes = kNorms ? NormedBytes(p) + kPanelWidth : 0;
  job.stages = Min(Max((kSharedBytes - normed_bytes) / Instance::kStageBytes, kLeastStages),
                   job.split_steps);
  job.normed_start = Max(job.stages * Instance::kStageBytes, Instance::kSumsBytes);
  job.signals_start = Max(job.normed_start + normed_bytes, kLeastBlockBytes);
  job.pace = 7 * Min(blocks, multiprocessors);  // a little over the speed of memory
  job.lead = Max(8, job.split_steps / 4);
  Kernel(FewRowsKernel<Instance>, stream, kThreads, job.signals_start + sizeof(Signals))
      .Launch(blocks, &job, true, job.splits);
}

// From 80 rows on, a tile that fits closely saves time and power.
constexpr std::array kTileRows{16,  32,  64,  80,  88,  96,  104, 112, 120, 128,
                               136, 144, 152, 160, 168, 176, 184, 192, 200, 208};

template <class T>
void LaunchTyped(const LinearParams& p, const FewRowsPlan& plan, Stream stream) {
  if (p.norm.kind != NormKind::kNone) return LaunchRows<T, 8, true>(p, plan.splits, stream);
  if (p.num_rows <= 8) return LaunchRows<T, 8>(p, plan.splits, stream);
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((plan.rows == kTileRows[kIndex] ? LaunchRows<T, kTileRows[kIndex]>(p, plan.splits, stream)
                                     : void()),
     ...);
  }(std::make_index_sequence<kTileRows.size()>());
}

}  // namespace

// Every block repeats the norm and keeps its share of the result, which pays only for a row or two.
bool FusesNorm(const LinearParams& p) {
  return p.num_rows <= kMaxNormRows && NormedBytes(p) <= 32 * 1024 &&
         HasWholeVectors(p.norm, p.in_features, p.dtype);
}

// Small weights give few blocks, and then shorter tiles of rows use more of the GPU.
FewRowsPlan PlanFewRows(const LinearParams& p, int multiprocessors) {
  const bool invariant = p.num_rows <= kMaxInvariantRows;
  const double feature_tiles = FeatureTiles(p);
  FewRowsPlan plan;
  for (int splits = 1; splits <= MostSplits(p); ++splits) {
    const bool serial = invariant && splits != InvariantSplits(p);
    if (serial && (splits > 1 || p.num_rows <= kLeastSerialRows)) continue;
    // Clusters of over two blocks cannot use every multiprocessor.
    const int room = splits > 2 ? multiprocessors * 7 / 8 : multiprocessors;
    const double steps = SplitSteps(p, splits);
    for (const int rows : kTileRows) {
      if (serial && rows > kMostSerialRows) break;
      const double blocks = feature_tiles * CeilDiv(p.num_rows, rows) * splits;
      const double ending = 2170 + 22 * rows + (splits > 1 ? 480 + 33 * rows : 0);
      const double step = Max(294 + 0.7 * rows, 3.9 * rows);
      const double waves = std::ceil(blocks / room);
      const double clocks =
          waves * (steps * step + ending) + 152 * steps * blocks / multiprocessors;
      if (clocks < plan.clocks) plan = {rows, splits, static_cast<int>(waves), clocks};
      if (rows >= p.num_rows) break;
    }
  }
  return plan;
}

void LaunchFewRows(const LinearParams& p, const FewRowsPlan& plan, Stream stream) {
  p.dtype == DType::kFloat16 ? LaunchTyped<half>(p, plan, stream)
                             : LaunchTyped<nv_bfloat16>(p, plan, stream);
}

}  // namespace ropewalk::cuda::linear
