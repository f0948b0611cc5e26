// The room that the pieces of a call may need, from its shapes alone.
#pragma once

#include "ropewalk/cuda/common/scratch.h"
#include "ropewalk/cuda/sm90/piece_results.cuh"

namespace ropewalk::cuda::sm90 {

template <int kDim>
inline constexpr CutRule kCutRule = kDim > kMaxHeadDim ? CutRule{1024, 512} : CutRule{2048, 0};

// False only if no entry of the call can be cut, whatever its index arrays hold. Ragged keys never
// are: they belong to prompts.
template <int kDim>
bool MayCut(const AttentionParams& p) {
  return p.table.paged && kCutRule<kDim>.MayCut(MostKeys(p.table), 1);
}

template <class Layout>
struct PieceBounds {
  static constexpr size_t kStripBytes = StripPart<Layout>::kStripWords * sizeof(float4);
  static constexpr size_t kMostSpreadBytes = size_t{Layout::kLatent ? 72 : 36} << 20;

  CutRule rule;
  int own_strips = 0;
  int spread_strips = 0;

  PieceBounds(const AttentionJob& job, int blocks, int team) {
    const AttentionParams& p = job.params;
    const int keys = MostKeys(p.table);
    if (!MayCut<Layout::kKeyDim>(p)) return;
    rule = kCutRule<Layout::kKeyDim>;
    own_strips = blocks * Layout::kStrips;
    // Where the shapes speak against spreading, its room would be held for nothing, in each graph.
    const bool like_decode = p.num_tokens <= p.num_entries && TakesSplitKernel(job, 1, keys);
    const bool like_prompts = keys / 2 < p.num_tokens;
    if (like_decode || like_prompts) return;
    spread_strips = static_cast<int>(
        Min<int64_t>(int64_t{p.num_entries} * team * kMaxEntryPieces * Layout::kStrips,
                     kMostSpreadBytes / kStripBytes));
  }

  size_t Bytes() const {
    return (spread_strips + own_strips) * kStripBytes +
           own_strips / Layout::kStrips * sizeof(PrefillItem);
  }

  PieceMemory MemoryIn(const Scratch& scratch) const {
    auto* strips = static_cast<float4*>(scratch.pieces());
    float4* end = strips + (spread_strips + own_strips) * StripPart<Layout>::kStripWords;
    return {strips, reinterpret_cast<PrefillItem*>(end), scratch.header()->fold};
  }
};

}  // namespace ropewalk::cuda::sm90
