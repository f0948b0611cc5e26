// Attention for sequences with few rows, such as decode: one persistent launch that reads each key
// once, at the speed of memory. It is split-KV (Flash-Decoding) with a stream-K schedule
// (LeanAttention) and no second kernel.
//
// A block holds one or two workers. Each takes an equal range of the batch's key tiles
// (scheduler/stream_k.cuh). Its producer warp loads K and V (producer.cuh), and its four consumer
// warps run the online softmax (consumer.cuh). The worker with a unit's first split combines the
// others' partial results into its own (combine.cuh).
#pragma once

#include "ropewalk/cuda/attention/decode/bounds.cuh"
#include "ropewalk/cuda/attention/decode/consumer.cuh"
#include "ropewalk/cuda/attention/decode/producer.cuh"
#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda::decode {

struct DecodeJob {
  KvDescriptors pages;
  AttentionJob job;
  Plan plan;
};

inline constexpr int kWorkerThreads = kThreads + 32;

template <class Shape>
inline constexpr int kMaxWorkers = Shape::kWide ? 1 : 2;  // in a thread block

// The code for a bias spills, so narrow heads also have an instance without it.
template <class Shape, bool kMayBias>
__global__ void __launch_bounds__(kMaxWorkers<Shape>* kWorkerThreads, 1)
    DecodeKernel(const __grid_constant__ DecodeJob launch) {
  extern __shared__ __align__(1024) char decode_shared[];
  const int workers = blockDim.x / kWorkerThreads;
  const int warp = Warp();
  const bool is_producer = warp >= kWarps * workers;
  auto* signals = reinterpret_cast<Signals*>(decode_shared + workers * launch.plan.worker_bytes);
  const auto worker =
      Worker<Shape>::Of(launch.job, launch.plan, signals, decode_shared,
                        is_producer ? warp - kWarps * workers : warp / kWarps, workers);
  if (!is_producer) {
    Prepare(launch.job, launch.pages);
    worker.signals.Init();
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  if (is_producer) {
    Produce<32>(worker, launch.pages);
  } else {
    Consume<Shape, !Shape::kFp8 && !Shape::kWide, kMayBias>(worker);
  }
}

template <class Shape>
void LaunchShape(const AttentionJob& job, Stream stream) {
  static_assert(Shape::StagesWithin(kLeastSharedBytes - sizeof(Signals) - 1024) >=
                (Shape::kWide ? 1 : 2));
  const DeviceProperties& gpu = PropertiesOf(stream.device);
  const Bounds<Shape> bounds(job);
  const auto stages_of = [&](int workers) {
    return Shape::StagesWithin(gpu.shared_bytes_per_block / workers - sizeof(Signals) - 1024);
  };
  const int most_workers = stages_of(kMaxWorkers<Shape>) >= 2 ? kMaxWorkers<Shape> : 1;
  const int workers = bounds.splits > gpu.multiprocessors ? most_workers : 1;
  // A lone worker leaves room for the next kernel to start early under PDL, unless its splits are
  // so long that a deeper pipeline gains more.
  const int stages = stages_of(bounds.has_long_splits ? workers : most_workers);
  const int64_t most_blocks = bounds.splits + job.params.num_sequences - 1;
  const auto blocks = static_cast<int>(Min<int64_t>(gpu.multiprocessors, most_blocks));
  const Kernel kernel(
      job.params.bias ? DecodeKernel<Shape, true> : DecodeKernel<Shape, Shape::kWide>, stream,
      workers * kWorkerThreads, workers * (Shape::Bytes(stages) + sizeof(Signals)));
  const Scratch scratch(stream, {bounds.PartialBufferBytes(blocks * workers)});
  const DecodeJob launch{bounds.Descriptors(job, kernel, stream), job,
                         bounds.PlanFor(job, scratch.partial_buffers(), blocks * workers, stages,
                                        kernel.BuiltForHopper())};
  kernel.Launch(blocks, &launch);
}

template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  if (IsFp8(job.params.kv_dtype))
    return LaunchShape<Shape<Element<kType>, true, kDim>>(job, stream);
  LaunchShape<Shape<Element<kType>, false, kDim>>(job, stream);
}

}  // namespace ropewalk::cuda::decode
