// Attention for sequences with many rows on Ampere and later, after FlashAttention-2. Four warps
// each own query rows of a work tile, load K and V by `cp.async`, and run both GEMMs on `mma.sync`.
// Blocks are persistent (scheduler/tile_scheduler.cuh). On Hopper it serves inline RoPE and FP8
// pages, which must pass through registers.
#pragma once

#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/attention/prefill_epilogue.cuh"
#include "ropewalk/cuda/attention/prefill_mask.cuh"
#include "ropewalk/cuda/attention/prologue.cuh"
#include "ropewalk/cuda/primitives/tile_rotator.cuh"
#include "ropewalk/cuda/runtime/launch.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda::sm80 {

struct PrefillJob {
  AttentionJob job;
  SchedulerParams scheduler;
};

template <class T, int kDim>
class PrefillBlock {
 public:
  static constexpr int kWarps = 4;
  // Two blocks of 16 rows a warp halve the reads of shared memory, where the registers allow it.
  static constexpr int kBlocks = kDim <= 128 ? 2 : 1;
  static constexpr int kWarpRows = 16 * kBlocks;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeys = kDim == 128 ? 32 : 64;
  using QueryTile = Tile<kRows, 2 * kDim>;
  using KvTile = Tile<kKeys, 2 * kDim>;
  static constexpr int kTileBytes = QueryTile::kBytes + 2 * KvTile::kBytes;

  __device__ __forceinline__ PrefillBlock(const AttentionJob& job, uint32_t shared,
                                          const WorkTile& work)
      : job_(job),
        p_(job.params),
        work_(work),
        queries_{shared},
        keys_{shared + QueryTile::kBytes},
        values_{shared + QueryTile::kBytes + KvTile::kBytes},
        row_(threadIdx.x / 32 * kWarpRows) {}

  // K and V alternate: each is loaded while the other is in use.
  __device__ __forceinline__ void Run() {
    GatherRows<kWarpRows>(
        queries_, row_,
        QuerySource(job_, work_.sequence, work_.kv_head, work_.first_row + row_ + Lane()),
        2 * p_.qk_dim);
    Slot slot = SlotOf(work_.first_key);
    Load(keys_, p_.k, p_.qk_dim, slot);
    RowMask<T, kKeys, true> masks[kBlocks];
    RowSoftmax softmax[kBlocks];
    float out[kBlocks][kDim / 2] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      masks[block].Begin(job_, work_, row_ + 16 * block);

    const int end_key = work_.first_key + work_.key_tiles * kKeys;
#pragma unroll 1
    for (int key = work_.first_key; key < end_key; key += kKeys) {
      ptx::WaitCopies<0>();
      __syncthreads();
      Load(values_, p_.v, p_.v_dim, slot);
      slot = SlotOf(key + kKeys);
      if (p_.rotation.dim > 0) Rotate(key);
      float scores[kBlocks][kKeys / 2] = {};
      Score(scores);
      ptx::WaitCopies<0>();
      __syncthreads();
      if (key + kKeys < end_key) Load(keys_, p_.k, p_.qk_dim, slot);
      uint32_t weights[kBlocks][kKeys / 16][4];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        masks[block].Apply(job_, work_, row_ + 16 * block, key, scores[block]);
        Rescale(out[block], softmax[block].Take(scores[block], job_.scores.scale_log2));
        PackWeights<T>(weights[block], scores[block]);
      }
      Accumulate(out, weights);
    }
    // The warp's own query rows are no longer needed.
    const QueryTile staging = queries_.From(row_);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      StageRows<T>(staging, out[block], FinishRows(job_, work_, row_ + 16 * block, softmax[block]));
      CopyRowsOut(job_, work_, row_ + 16 * block, staging, 0);
    }
  }

 private:
  static constexpr int kWarpKeys = kKeys / kWarps;

  // Page -1 for a key that is not loaded.
  __device__ __forceinline__ Slot SlotOf(int first_key) const {
    const int key = first_key + threadIdx.x / 32 * kWarpKeys + Lane() % kWarpKeys;
    return work_.loaded.Holds(key) ? Locate(p_.table, work_.sequence.keys, key) : Slot{-1, 0};
  }

  __device__ __forceinline__ void Load(KvTile tile, const Pages<const void>& pages, int dim,
                                       Slot slot) const {
    const int row = threadIdx.x / 32 * kWarpKeys;
    const char* source =
        slot.page < 0 ? nullptr : SlotSource(pages, slot, work_.kv_head, ByteSize(p_.kv_dtype));
    if (IsFp8(p_.kv_dtype)) {
      GatherWidenedRows<T, kWarpKeys>(tile, row, source, dim, job_.fp8);
    } else {
      GatherRows<kWarpKeys>(tile, row, source, 2 * dim);
    }
    ptx::CommitCopies();
  }

  __device__ __forceinline__ void Rotate(int key) const {
    WithTileRotator<T>(p_.rotation, [&](const auto& rotator) {
      if (key == work_.first_key) {
        rotator.RotateEach(queries_, 0, work_.end_row - work_.first_row, [&](int row) {
          return QueryPosition(p_, work_.sequence, job_.group.Quotient(work_.first_row + row));
        });
      }
      rotator.RotateRun(keys_, kKeys, FirstKeyPosition(p_, work_.sequence) + key);
    });
    __syncthreads();
  }

  __device__ __forceinline__ void Score(float (&scores)[kBlocks][kKeys / 2]) const {
    const int lane = Lane();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t a[kBlocks][4];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::LoadMatrices(a[block],
                          queries_.Chunk(row_ + 16 * block + lane % 16, 2 * step + lane / 16));
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t b[4];
        ptx::LoadMatrices(b, keys_.Chunk(key + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          MultiplySixteen(scores[block] + key / 2, a[block], b);
      }
    }
  }

  __device__ __forceinline__ void Accumulate(
      float (&out)[kBlocks][kDim / 2], const uint32_t (&weights)[kBlocks][kKeys / 16][4]) const {
    const int lane = Lane();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int feature = 0; feature < kDim; feature += 16) {
        uint32_t b[4];
        ptx::LoadMatricesTransposed(b,
                                    values_.Chunk(16 * step + lane % 16, feature / 8 + lane / 16));
#pragma unroll
        for (int block = 0; block < kBlocks; ++block)
          MultiplySixteen(out[block] + feature / 2, weights[block][step], b);
      }
    }
  }

  __device__ __forceinline__ static void MultiplySixteen(float* d, const uint32_t (&a)[4],
                                                         const uint32_t (&b)[4]) {
    ptx::Mma<T>(d, a, b[0], b[1]);
    ptx::Mma<T>(d + 4, a, b[2], b[3]);
  }

  const AttentionJob& job_;
  const AttentionParams& p_;
  const WorkTile& work_;
  const QueryTile queries_;
  const KvTile keys_, values_;
  const int row_;  // the warp's first
};

template <class Block>
__global__ void __launch_bounds__(32 * Block::kWarps)
    PrefillKernel(const __grid_constant__ PrefillJob launch) {
  extern __shared__ __align__(128) char prefill_shared[];
  auto& work = *reinterpret_cast<WorkTile*>(prefill_shared + Block::kTileBytes);
  AwaitInputs(launch.job);
  TileScheduler<Block::kKeys, false> scheduler(launch.job, launch.scheduler);
  for (bool first = true;; first = false) {
    if (threadIdx.x < 32) {
      const uint32_t tile_index =
          first ? scheduler.FirstTileIndex()
                : __shfl_sync(kAllLanes, Lane() == 0 ? scheduler.FetchTileIndex() : 0, 0);
      const WorkTile found = scheduler.FindAndForget(tile_index);
      if (Lane() == 0) work = found;
    }
    __syncthreads();
    if (work.key_tiles == 0) break;
    Block(launch.job, ptx::SharedAddress(prefill_shared), work).Run();
    __syncthreads();
  }
  if (threadIdx.x == 0) scheduler.Leave();
  EndAttention(launch.job);
}

template <class Block>
void LaunchBlocks(const AttentionJob& job, Stream stream) {
  static_assert(Block::kTileBytes + sizeof(WorkTile) <= kLeastSharedBytes);
  const Kernel kernel(PrefillKernel<Block>, stream, 32 * Block::kWarps,
                      Block::kTileBytes + sizeof(WorkTile));
  const Scratch scratch(stream);
  const PrefillJob launch{job,
                          SchedulerParams::Of(job, scratch.header()->scheduler, Block::kRows, 1)};
  const AttentionParams& p = job.params;
  const int64_t most_work_tiles =
      (CeilDiv<int64_t>(p.num_tokens * job.group.value, Block::kRows) + p.num_sequences - 1) *
      p.num_kv_heads;
  kernel.Launch(static_cast<int>(Min<int64_t>(most_work_tiles, kernel.ResidentBlocks())), &launch);
}

template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream) {
  LaunchBlocks<PrefillBlock<Element<kType>, kDim>>(job, stream);
}

}  // namespace ropewalk::cuda::sm80
