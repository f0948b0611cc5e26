// Attention for sequences with few rows, such as decode: one persistent launch that reads each key
// once, at the speed of memory. It is split-KV (Flash-Decoding) with a stream-K schedule
// (LeanAttention) and no second kernel.
//
// A block holds one or two workers. Each takes an equal range of the batch's key tiles
// (scheduler/stream_k.cuh). Its producer warp loads K and V (producer.cuh), and its four consumer
// warps run the online softmax (consumer.cuh). The worker with a unit's first split combines the
// others' partial results into its own (../partial.cuh).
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

// Memory would idle while the producers schedule, so the consumers start keys on their way to L2.
// Any will do. The blocks take theirs from all over the batch, each thread 256 bytes of one head.
template <class Shape>
__device__ __forceinline__ void PrefetchKeys(const AttentionJob& job) {
  constexpr int kBytes = 256, kStep = Max(kBytes / (Shape::kKeyDim * Shape::kElementBytes), 1);
  const AttentionParams& p = job.params;
  const float place = __fdividef((blockIdx.x + 0.5f) * p.num_sequences, gridDim.x);
  const int index = min(static_cast<int>(place), p.num_sequences - 1);
  const KeyList keys = KeysOf(p.table, index);
  const int seen = p.mask.window > 0 ? min(keys.size, p.mask.window) : keys.size;
  const int key = keys.size - 1 - static_cast<int>((place - index) * seen) -
                  threadIdx.x / p.num_kv_heads * kStep;
  if (key < 0) return;
  const Slot slot = Locate(p.table, keys, key);
  const int kv_head = threadIdx.x % p.num_kv_heads;
#pragma unroll
  for (int byte = 0; byte < kBytes; byte += 64) {
    ptx::PrefetchL2(SlotSource(p.k, slot, kv_head, Shape::kElementBytes) + byte);
    ptx::PrefetchL2(SlotSource(p.v, slot, kv_head, Shape::kElementBytes) + byte);
  }
}

// Narrow heads have a plain instance, without the code for a bias, inline RoPE and the rare masks.
template <class Shape, bool kPlain>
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
  if (is_producer) {
    PrefetchLengths(launch.job.params);
  } else {
    worker.signals.Init();
    ptx::FenceAsyncProxy();
    Prepare(launch.job, launch.pages);
  }
  __syncthreads();
  if (Likely(is_producer)) {
    Produce<kPlain>(worker, launch.pages);
  } else {
    if (!Shape::kWide && threadIdx.x < launch.plan.prefetched_rows) PrefetchKeys<Shape>(launch.job);
    Consume<Shape, kPlain, !kPlain && !Shape::kFp8 && !Shape::kWide, !kPlain>(worker);
  }
}

template <class Shape>
void LaunchShape(const AttentionJob& job, Stream stream) {
  static_assert(Shape::StagesWithin(kLeastSharedBytes - sizeof(Signals) - 1024) >=
                Shape::kLeastStages);
  const AttentionParams& p = job.params;
  const DeviceProperties& gpu = PropertiesOf(stream.device);
  const Bounds<Shape> bounds(job, gpu);
  const auto stages_of = [&](int workers) {
    return Shape::StagesWithin(gpu.shared_bytes_per_block / workers - sizeof(Signals) - 1024);
  };
  const int most_workers = stages_of(kMaxWorkers<Shape>) >= 2 ? kMaxWorkers<Shape> : 1;
  const int workers = bounds.splits > gpu.multiprocessors ? most_workers : 1;
  // A lone worker leaves room for the next kernel to start early under PDL, unless its splits are
  // so long that a deeper pipeline gains more.
  const int stages = stages_of(bounds.has_long_splits ? workers : most_workers);
  const int64_t most_blocks = bounds.splits + p.num_sequences - 1;
  const auto blocks = static_cast<int>(Min<int64_t>(gpu.multiprocessors, most_blocks));
  const bool plain = IsPlain(p.mask) && !p.bias && p.rotation.dim == 0;
  const Kernel kernel(plain ? DecodeKernel<Shape, !Shape::kWide> : DecodeKernel<Shape, false>,
                      stream, workers * kWorkerThreads,
                      workers * (Shape::Bytes(stages) + sizeof(Signals)));
  const Scratch scratch(stream, {bounds.PartialBytes(blocks * workers)});
  const DecodeJob launch{
      bounds.Descriptors(job, gpu.has_tma && kernel.BuiltForHopper()), job,
      bounds.PlanFor(job, scratch.partials(), blocks * workers, stages, kernel.BuiltForHopper())};
  kernel.Launch(blocks, &launch);
}

template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  if (IsFp8(job.params.kv_dtype))
    return LaunchShape<Shape<Element<kType>, true, kDim>>(job, stream);
  LaunchShape<Shape<Element<kType>, false, kDim>>(job, stream);
}

}  // namespace ropewalk::cuda::decode
