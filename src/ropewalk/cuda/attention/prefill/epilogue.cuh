// The epilogue of the prefill kernels: a warp normalises its 16 rows and writes them, with their
// LSE.
#pragma once

#include "ropewalk/cuda/attention/addressing.cuh"
#include "ropewalk/cuda/attention/scheduler/tile_scheduler.cuh"
#include "ropewalk/cuda/attention/softmax.cuh"
#include "ropewalk/cuda/primitives/tile.cuh"

namespace ropewalk::cuda {

// Writes the rows' LSE, and returns what their output must be multiplied by.
__device__ __forceinline__ float2 FinishRows(const AttentionJob& job, const WorkTile& work, int row,
                                             RowSoftmax softmax, bool writes_lse = true) {
  const AttentionParams& p = job.params;
  RowResult results[2];
  const int packed = work.first_row + row + Lane() / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i)
    results[i] = FinishRow(job, softmax.rows[i], [&] {
      return Unpack(job, work.sequence, work.kv_head, packed + 8 * i).head;
    });
  // Two of a row pair's four lanes write one row each.
  if (const int i = Lane() % 4; p.lse && writes_lse && i < 2 && packed + 8 * i < work.end_row) {
    const PackedRow to = Unpack(job, work.sequence, work.kv_head, packed + 8 * i);
    p.Lse(work.sequence.index, to.token, to.head) = i ? results[1].lse : results[0].lse;
  }
  return {results[0].factor, results[1].factor};
}

// The output passes through the warp's own staging tile, so that it leaves in whole lines.
template <class T, class Staging>
__device__ __forceinline__ void StageRows(Staging staging, const float* out, float2 factors) {
#pragma unroll
  for (int step = 0; step < 4 * staging.kPanels; ++step) {
    uint32_t packed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? factors.y : factors.x;
      packed[i] = Pack<T>(out[8 * step + 2 * i] * factor, out[8 * step + 2 * i + 1] * factor);
    }
    ptx::StoreMatrices(staging.Chunk(Lane() % 16, 2 * step + Lane() / 16), packed);
  }
}

template <class Staging>
__device__ __forceinline__ void CopyRowsOut(const AttentionJob& job, const WorkTile& work, int row,
                                            Staging staging, int first_feature) {
  const AttentionParams& p = job.params;
  const int feature = first_feature + Lane() % 8 * 8;
  __syncwarp();
#pragma unroll 1
  for (int i = Lane() / 8; i < 16; i += 4) {
    const int packed = work.first_row + row + i;
    const PackedRow to = Unpack(job, work.sequence, work.kv_head, packed);
    uint16_t* line = static_cast<uint16_t*>(p.out.data) +
                     p.OutOffset(work.sequence.index, to.token, to.head) + feature;
    const int features = packed < work.end_row ? p.v_dim - feature : 0;
#pragma unroll
    for (int panel = 0; panel < staging.kPanels; ++panel) {
      ptx::StoreIf(64 * panel < features, line + 64 * panel,
                   ptx::Shared<uint4>(staging.Chunk(i, 8 * panel + Lane() % 8)));
    }
  }
  __syncwarp();
}

}  // namespace ropewalk::cuda
