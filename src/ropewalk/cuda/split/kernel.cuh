// Attention for entries with few rows, such as decode: one persistent launch that reads each key
// once, at the speed of memory.
#pragma once

#include "ropewalk/cuda/attention_kernels.h"
#include "ropewalk/cuda/common/launch.h"
#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/split/feeder.cuh"
#include "ropewalk/cuda/split/math.cuh"

namespace ropewalk::cuda::split {

struct SplitJob {
  BoxedPages pages;
  AttentionJob job;
  Plan plan;
};

inline constexpr int kCrewThreads = kThreads + 32;

template <class Shape>
inline constexpr int kMaxCrews = Shape::kLatent ? 1 : 2;  // in a thread block

template <class Shape>
__global__ void __launch_bounds__(kMaxCrews<Shape>* kCrewThreads, 1)
    SplitKernel(const __grid_constant__ SplitJob launch) {
  extern __shared__ __align__(1024) char split_shared[];
  const int crews = blockDim.x / kCrewThreads;
  const int warp = Warp();
  const bool feeds = warp >= kWarps * crews;
  auto* signals = reinterpret_cast<Signals*>(split_shared + crews * launch.plan.crew_bytes);
  const auto crew = Crew<Shape>::Of(launch.job, launch.plan, signals, split_shared,
                                    feeds ? warp - kWarps * crews : warp / kWarps, crews);
  if (feeds) {
    crew.signals.Init();
    ptx::FenceAsyncProxy();
  } else {
    Prepare(launch.job, launch.pages);
  }
  __syncthreads();
  if (feeds) {
    FeedCrew(crew, launch.pages);
  } else {
    Compute<Shape, !Shape::kFp8 && !Shape::kLatent>(crew);
  }
  EndAttention(launch.job);
}

template <class Shape>
void LaunchShape(const AttentionJob& job, Stream stream) {
  static_assert(Shape::StagesWithin(kLeastSharedBytes - sizeof(Signals) - 1024) >=
                (Shape::kLatent ? 1 : 2));
  const Card& card = CardOf(stream.device);
  const Bounds<Shape> bounds(job);
  const auto stages_of = [&](int crews) {
    return Shape::StagesWithin(card.shared_bytes_per_block / crews - sizeof(Signals) - 1024);
  };
  const int most_crews = stages_of(kMaxCrews<Shape>) >= 2 ? kMaxCrews<Shape> : 1;
  const int crews = bounds.pieces > card.multiprocessors ? most_crews : 1;
  // A lone crew leaves room for the next launch to move in early, unless its pieces are so long
  // that a deeper ring gains more.
  const int stages = stages_of(bounds.has_long_pieces ? crews : most_crews);
  const int64_t most_blocks = bounds.pieces + job.params.num_entries - 1;
  const auto blocks = static_cast<int>(Min<int64_t>(card.multiprocessors, most_blocks));
  const Kernel kernel(SplitKernel<Shape>, stream, crews * kCrewThreads,
                      crews * (Shape::Bytes(stages) + sizeof(Signals)));
  const Scratch scratch(stream, {bounds.MailboxBytes(blocks * crews)});
  const SplitJob launch{
      UsesHopperPath(stream.device) && kernel.BuiltForHopper() ? bounds.Boxes(job) : BoxedPages{},
      job, bounds.PlanFor(job, scratch.mailboxes(), blocks * crews, stages)};
  kernel.Launch(blocks, &launch);
}

template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  if (job.params.kv_dtype == DType::kFloat8E4M3)
    return LaunchShape<Shape<Element<kType>, true, kDim>>(job, stream);
  LaunchShape<Shape<Element<kType>, false, kDim>>(job, stream);
}

}  // namespace ropewalk::cuda::split
