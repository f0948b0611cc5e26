// Folds the spread pieces, once all blocks have computed theirs. A warp takes a few columns of one
// strip at a time, through all the pieces.
#pragma once

#include "ropewalk/cuda/sm90/piece_results.cuh"

namespace ropewalk::cuda::sm90 {

inline constexpr int kFoldColumns = 4;

// The pieces pass through a ring in shared memory, which keeps many loads under way in a short
// loop.
template <class T, class Layout>
__device__ __forceinline__ void FoldColumns(const PrefillJob& launch, const PrefillItem& item,
                                            int strip, int first_column, uint32_t ring) {
  constexpr int kRingPieces = 8;
  constexpr int kWordBytes = 32 * sizeof(float4), kPieceBytes = (1 + kFoldColumns) * kWordBytes;
  static_assert(kRingPieces * kPieceBytes <= kTileBytes / kMathWarps);
  using Part = StripPart<Layout>;
  const AttentionJob& job = launch.job;
  const AttentionParams& p = job.params;
  const Spread& spread = item.spread;
  const auto place = [ring](uint32_t piece, int word) {
    return ring + piece % kRingPieces * kPieceBytes + word * kWordBytes + Lane() * sizeof(float4);
  };
  RowSoftmax softmax;
  float4 totals[kFoldColumns];
#pragma unroll 1
  for (int piece = 1 - kRingPieces; piece < spread.pieces; ++piece) {
    if (const int ahead = piece + kRingPieces - 1; ahead < spread.pieces) {
      const Part part(launch.pieces.strips, spread.first_strip + ahead * spread.strips + strip,
                      first_column / Part::kColumns);
      ptx::CopyAsync<16>(place(ahead, kFoldColumns), part.SoftmaxWord(), true);
#pragma unroll
      for (int i = 0; i < kFoldColumns; ++i)
        ptx::CopyAsync<16>(place(ahead, i), part.Column(first_column % Part::kColumns + i), true);
    }
    ptx::CommitCopies();
    if (piece < 0) continue;
    ptx::WaitCopies<kRingPieces - 1>();
    const RowSoftmax next = Part::SoftmaxOf(ptx::Shared<float4>(place(piece, kFoldColumns)));
    const PieceFold fold(softmax, next, job.scores.unit);
    if (piece == 0) softmax = next;
#pragma unroll
    for (int i = 0; i < kFoldColumns; ++i) {
      const float4 word = ptx::Shared<float4>(place(piece, i));
      totals[i] = piece == 0 ? word : fold(totals[i], word);
    }
  }
  const int row = kStripRows * strip;
  const float2 factors = FinishRows(job, item, row, softmax, first_column == 0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int packed = item.first_row + row + Lane() / 4 + 8 * half;
    const PackedRow to = Unpack(job, item.entry, item.kv_head, packed);
    T* line = static_cast<T*>(p.out.data) + p.out.Offset(to.token, to.head) + Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kFoldColumns; ++i) {
      const int feature = 8 * (first_column + i);
      const float4 total = totals[i];
      if (packed < item.end_row && feature < p.v_dim) {
        *reinterpret_cast<uint32_t*>(line + feature) =
            half ? Pack<T>(total.z * factors.y, total.w * factors.y)
                 : Pack<T>(total.x * factors.x, total.y * factors.x);
      }
    }
  }
}

// The warps that share the folding.
struct Folders {
  uint32_t count, rank;
};

// For every math warp of the grid. A block that waited while another had yet to start could keep it
// off the card for good, so it may only leave; then the count is 0.
__device__ __forceinline__ Folders MeetOtherWarps(uint32_t* counters, bool may_wait) {
  constexpr uint32_t kWaiting = 1 << 16;  // the low half counts the warps that have arrived
  Folders folders{};
  __syncwarp();
  if (Lane() == 0) {
    ptx::FenceAcrossBlocks();
    uint32_t word = atomicAdd(counters, may_wait ? kWaiting + 1 : 1);
    if (may_wait) {
      folders.rank = word / kWaiting;
      for (word += kWaiting + 1; word % kWaiting < gridDim.x * kMathWarps;
           word = ptx::LoadRelaxed(counters))
        __nanosleep(100);
      ptx::FenceAcrossBlocks();
      folders.count = word / kWaiting;
    }
  }
  return {__shfl_sync(kAllLanes, folders.count, 0), __shfl_sync(kAllLanes, folders.rank, 0)};
}

template <class T, class Layout>
__device__ __forceinline__ void FoldSpreadPieces(const PrefillJob& launch, Layout& shared,
                                                 int warp) {
  constexpr uint32_t kStripTasks = Layout::kValueDim / 8 / kFoldColumns;
  const Ending ending = shared.ending;
  if (__builtin_expect(ending.spread_units == 0, true)) return;
  uint32_t* counters = launch.pieces.counters;
  const Folders folders = MeetOtherWarps(counters, ending.may_wait);
  if (folders.count == 0) return;
  __syncwarp();
  const uint32_t passed = Lane() == 0 ? atomicInc(counters + 1, folders.count - 1) : 0;
  const uint32_t ring = ptx::SharedAddress(shared.tiles) + warp * (kTileBytes / kMathWarps);
  const uint32_t tasks = ending.spread_units * Layout::kStrips * kStripTasks;
#pragma unroll 1
  for (uint32_t task = folders.rank; task < tasks; task += folders.count) {
    const uint32_t strips = task / kStripTasks, column = task % kStripTasks * kFoldColumns;
    const int strip = strips / ending.spread_units;
    const PrefillItem item = launch.pieces.units[strips % ending.spread_units];
    if (item.first_row + kStripRows * strip < item.end_row && 8 * column < launch.job.params.v_dim)
      FoldColumns<T, Layout>(launch, item, strip, column, ring);
  }
  if (Lane() == 0 && passed == folders.count - 1) counters[0] = 0;
}

}  // namespace ropewalk::cuda::sm90
