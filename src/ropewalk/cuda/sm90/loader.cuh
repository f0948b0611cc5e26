// How one warp fills a tile on Hopper: by the copy engine wherever a box fits, and by gathering
// rows elsewhere.
#pragma once

#include "ropewalk/cuda/common/prefill_queue.cuh"
#include "ropewalk/cuda/common/tile.cuh"
#include "ropewalk/cuda/ptx/hopper_sync.cuh"
#include "ropewalk/cuda/sm90/tensor_maps.h"

namespace ropewalk::cuda::sm90 {

__device__ __forceinline__ void FinishGather() {
  ptx::CommitCopies();
  ptx::WaitCopies<0>();
  ptx::FenceAsyncProxy();
  __syncwarp();
}

// Rows past the item's end get whatever follows them. They are never written out.
template <int kRows, int kRowBytes>
__device__ __forceinline__ void LoadQueries(const AttentionJob& job, const BoxedTensor& q, const PrefillItem& item,
                                            Tile<kRows, kRowBytes> tile, ptx::Barrier& full) {
  if (q.box_rows == 0) {
#pragma unroll 1
    for (int row = 0; row < kRows; row += 8) {
      GatherRows<8>(tile, row, QuerySource(job, item.entry, item.kv_head, item.first_row + row + Lane() % 8), 2 * job.params.qk_dim);
    }
    FinishGather();
  } else if (Lane() == 0) {
    const PackedRow first = Unpack(job, item.entry, item.kv_head, item.first_row);
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      ptx::CopyBox(tile.address + panel * tile.kPanelBytes, q.map, 64 * panel, first.head, first.token, 0, full);
    }
  }
  if (Lane() == 0) full.ArriveExpecting(q.box_rows * kPanelWidth * tile.kPanels);
}

// One tile of K or V. Lane i looks after box i. It is planned before the wait for a free stage,
// which hides the loads of the page ids.
template <int kKeys>
class KvLoad {
 public:
  __device__ __forceinline__ KvLoad(const AttentionParams& p, const BoxedTensor& tensor, const PrefillItem& item, int first_key)
      : p_(p), tensor_(tensor), item_(item), first_key_(first_key), rows_(tensor.box_rows ? tensor.box_rows : 8) {
    const KeyList& keys = item.entry.keys;
    const int begin = first_key + Lane() * rows_, end = begin + rows_;
    const bool exists = Lane() * rows_ < kKeys;
    const bool whole = item.loaded.begin <= begin && end <= item.loaded.end && (keys.gap == 0 || begin >= keys.sink_tokens);
    // A box of unused slots is read from outside the tensor, which gives zeros.
    const bool unused = end <= item.loaded.begin || begin >= item.loaded.end;
    const bool boxed = exists && tensor.box_rows > 0 && (whole || unused);
    slot_ = boxed && whole ? Locate(p.table, keys, begin) : Slot{0, -rows_};
    boxed_ = __ballot_sync(kAllLanes, boxed);
    gathered_ = __ballot_sync(kAllLanes, exists && !boxed);
  }

  // The blocks of a team each copy every other box, to both.
  template <int kRowBytes>
  __device__ __forceinline__ void Start(Tile<kKeys, kRowBytes> tile, const Pages<const void>& pages, int dim, ptx::Barrier& full, int team) const {
    const int kv_head = item_.kv_head;
    for (unsigned boxes = team == 1 ? boxed_ : boxed_ & 0x55555555u << blockIdx.x % 2; boxes; boxes &= boxes - 1) {
      const int box = __ffs(boxes) - 1;
      const int page = __shfl_sync(kAllLanes, slot_.page, box), index = __shfl_sync(kAllLanes, slot_.index, box);
      if (!ptx::ElectOne()) continue;
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        const uint32_t target = tile.address + panel * tile.kPanelBytes + box * rows_ * kPanelWidth;
        if (team == 1) {
          ptx::CopyBox(target, tensor_.map, 64 * panel, index, kv_head, page, full);
        } else {
          ptx::CopyBoxToPair(target, tensor_.map, 64 * panel, index, kv_head, page, full);
        }
      }
    }
    if (gathered_) Gather(tile, pages, dim);
    if (Lane() == 0) full.ArriveExpecting(__popc(boxed_) * rows_ * kPanelWidth * tile.kPanels);
  }

 private:
  template <int kRowBytes>
  __device__ __forceinline__ void Gather(Tile<kKeys, kRowBytes> tile, const Pages<const void>& pages, int dim) const {
#pragma unroll 1
    for (int first = 0; first < kKeys; first += 32) {
      const unsigned wanted = __ballot_sync(kAllLanes, gathered_ >> (first + Lane()) / rows_ & 1);
      if (!wanted) continue;
      const int key = first_key_ + first + Lane();
      const bool loaded = item_.loaded.begin <= key && key < item_.loaded.end;
      const char* source = loaded ? SlotSource(pages, Locate(p_.table, item_.entry.keys, key), item_.kv_head, 2) : nullptr;
#pragma unroll 1
      for (int row = 0; row < 32; row += 8) {
        if (wanted >> row & 1) GatherRows<8>(tile, first + row, FromLane(source, row + Lane() % 8), 2 * dim);
      }
    }
    FinishGather();
  }

  const AttentionParams& p_;
  const BoxedTensor& tensor_;
  const PrefillItem& item_;
  const int first_key_;
  const int rows_;  // in a box
  Slot slot_;
  unsigned boxed_, gathered_;
};

}  // namespace ropewalk::cuda::sm90
