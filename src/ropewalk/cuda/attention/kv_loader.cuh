// How a producer warp loads tiles of K or V from pages: by TMA wherever a box fits in a page, and
// by `cp.async` gathers elsewhere.
#pragma once

#include "ropewalk/cuda/attention/addressing.cuh"
#include "ropewalk/cuda/attention/descriptors.h"
#include "ropewalk/cuda/primitives/tile.cuh"
#include "ropewalk/cuda/ptx/tma.cuh"

namespace ropewalk::cuda {

// For tiles that the tensor cores read straight from shared memory.
__device__ __forceinline__ void FinishGather() {
  ptx::CommitCopies();
  ptx::WaitCopies<0>();
  ptx::FenceAsyncProxy();
  __syncwarp();
}

// Walks the tiles. It looks up 32 boxes at a time, one in each lane. With kZeroFill the keys
// that are not loaded become zeros; otherwise their rows hold anything. kHasBoxes promises that TMA
// can load all whole boxes.
template <class Tile, int kElementBytes, bool kZeroFill, bool kHasBoxes = false>
class KvLoader {
  static constexpr int kKeys = Tile::kRows;
  static constexpr bool kMayGather = kZeroFill || !kHasBoxes;
  static constexpr int kGatheredRows =
      kZeroFill ? 16 : 32;  // at a time; the prefill needs short code

 public:
  __device__ __forceinline__ KvLoader(const AttentionJob& job, const KeyTiles& tiles, int box_rows)
      : p_(job.params),
        page_size_(job.page_size),
        tiles_(tiles),
        box_rows_(ptx::kHopper ? box_rows : 0),
        shift_(Shift(box_rows_)) {
    Restart();
  }

  __device__ __forceinline__ void Restart() {
    key_ = tiles_.first_key;
    lane_ = 0;
    LookUp();
  }

  // Best called before the wait for a free stage, which then hides the load of the page ids.
  __device__ __forceinline__ void NextTile() {
    key_ += kKeys;
    if ((lane_ += Boxes()) < 32) return;
    lane_ = 0;
    LookUp();
  }

  // For each tile, before it is loaded and best before the wait for a free stage.
  __device__ __forceinline__ void LookUpRows() {
    if (kMayGather && OfTile(gathered_)) {
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) rows_.slots[i] = RowAt(key_ + 32 * i + Lane());
    }
  }

  // The page of this lane's box as it was looked up, and as the table names it now.
  __device__ __forceinline__ int Page() const { return slot_.page; }
  __device__ __forceinline__ int PageNow() const {
    return p_.table.paged && by_tma_ >> Lane() & 1 ? p_.table.page_ids.Low(listed_) : slot_.page;
  }

  // Calls `copy(offset in the tile, coordinates)` for each of this block's boxes, in the box's
  // lane. The blocks of a cluster alternate, and multicast what they load.
  template <class Copy>
  __device__ __forceinline__ void ForEachBox(const TmaDescriptor& tensor, int cluster_size,
                                             Copy copy) const {
    const uint32_t box = Lane() - lane_;
    if (box < Boxes() && by_tma_ >> Lane() & 1 && ((box ^ blockIdx.x) & cluster_size - 1) == 0) {
#pragma unroll 1
      for (int panel = 0; panel < (tensor.all_panels ? 1 : Tile::kPanels); ++panel) {
        if constexpr (ptx::kHopper)
          copy(Tile::RowOffset(box << shift_) + panel * Tile::kPanelBytes,
               int4{panel * kPanelWidth / kElementBytes, slot_.index, tiles_.kv_head, slot_.page});
      }
    }
  }

  // Starts the tile on its way to L2.
  __device__ __forceinline__ void Prefetch(const TmaDescriptor& tensor,
                                           int cluster_size = 1) const {
    ForEachBox(tensor, cluster_size, [&](uint32_t, int4 at) { ptx::TmaPrefetch(tensor.map, at); });
  }

  // Fills a tile that warps read with ordinary loads.
  __device__ __forceinline__ void Load(Tile tile, const TmaDescriptor& tensor,
                                       const Pages<const void>& pages, int dim, ptx::Barrier& full,
                                       ptx::CacheHint cache_hint) {
    ForEachBox(tensor, 1, [&](uint32_t offset, int4 at) {
      ptx::TmaLoad(tile.address + offset, tensor.map, at, full, cache_hint);
    });
    if (OfTile(gathered_)) {
      Gather(tile, pages, dim);
      full.AwaitCopies();
      __syncwarp();
    }
    Announce(full);
  }

  // Fills a tile that `wgmma` reads, in each block of the cluster.
  __device__ __forceinline__ void LoadForCluster(Tile tile, const TmaDescriptor& tensor,
                                                 const Pages<const void>& pages, int dim,
                                                 ptx::Barrier& full, ptx::CacheHint cache_hint,
                                                 int cluster_size, bool readers_fence) {
    if (cluster_size == 1) {
      ForEachBox(tensor, 1, [&](uint32_t offset, int4 at) {
        ptx::TmaLoad(tile.address + offset, tensor.map, at, full, cache_hint);
      });
    } else {
      ForEachBox(tensor, 2, [&](uint32_t offset, int4 at) {
        ptx::TmaLoadMulticast(tile.address + offset, tensor.map, at, full);
      });
    }
    if (kMayGather && OfTile(gathered_)) {
      Gather(tile, pages, dim);
      if (readers_fence) {
        full.AwaitCopies();
        __syncwarp();
      } else {
        FinishGather();
      }
    }
    Announce(full);
  }

 private:
  // The slots of this lane's keys in a tile, which lie 32 apart. The page ids are as they were
  // read, so nothing waits for them yet. An index of -1 stands for a key that is not loaded.
  struct Rows {
    Slot slots[kKeys / 32];

    // Each in turn, since a rolled loop could not index registers.
    __device__ __forceinline__ Slot Next() {
      const Slot first = slots[0];
#pragma unroll
      for (int i = 1; i < kKeys / 32; ++i) slots[i - 1] = slots[i];
      return slots[kKeys / 32 - 1] = first;
    }
  };

  __device__ __forceinline__ Slot RowAt(int key) const {
    const bool loaded = tiles_.loaded.Holds(key);
    const Slot listed = ListedSlot(p_.table, tiles_.sequence.keys, key, page_size_);
    return {loaded && p_.table.paged ? p_.table.page_ids.Low(listed.page) : 0,
            loaded ? listed.index : -1};
  }

  __device__ __forceinline__ static int Shift(int box_rows) {
    return box_rows ? __ffs(box_rows) - 1 : 4;
  }
  __device__ __forceinline__ int Boxes() const { return kKeys >> shift_; }
  __device__ __forceinline__ unsigned OfTile(unsigned boxes) const {
    return boxes >> lane_ & (1u << Boxes()) - 1;
  }

  __device__ __forceinline__ void LookUp() {
    const KeyList keys = tiles_.sequence.keys;
    const int begin = key_ + (Lane() << shift_), end = begin + (1 << shift_);
    const KeyRange used{max(begin, tiles_.loaded.begin), min(end, tiles_.loaded.end)};
    const bool unused = used.begin >= used.end;
    const bool straight = keys.gap == 0 || used.begin >= keys.sink_tokens;
    const bool copied =
        box_rows_ && !unused && straight && (!kZeroFill || used.end - used.begin == end - begin);
    // A box outside the tensor gives zeros.
    const bool zeroed = box_rows_ && unused && kZeroFill;
    slot_ = {0, -kKeys};
    if (copied) {
      slot_ = ListedSlot(p_.table, keys, used.begin, page_size_);
      slot_.index -= used.begin - begin;
      listed_ = slot_.page;
      if (p_.table.paged) slot_.page = PageAt(p_.table, listed_);
    }
    by_tma_ = __ballot_sync(kAllLanes, copied || zeroed);
    gathered_ = __ballot_sync(kAllLanes, !copied && !zeroed && (kZeroFill || !unused));
  }

  __device__ __forceinline__ void Announce(ptx::Barrier& full) const {
    if (Lane() == 0)
      full.ArriveExpecting((__popc(OfTile(by_tma_)) << shift_) * kPanelWidth * Tile::kPanels);
  }

  __device__ __forceinline__ void Gather(Tile tile, const Pages<const void>& pages, int dim) {
    // FP8 rows may be aligned to 8 bytes only.
    const bool narrow =
        kElementBytes == 1 && (reinterpret_cast<uintptr_t>(pages.data) | pages.page_stride |
                               pages.head_stride | pages.slot_stride |
                               dim) % kChunkBytes !=
                                  0;
    const char* head = SlotSource(pages, {}, tiles_.kv_head, kElementBytes);
    const uint64_t page_bytes = p_.table.paged ? kElementBytes * pages.page_stride : 0,
                   slot_bytes = kElementBytes * pages.slot_stride;
    const auto source_of = [&](Slot slot) {
      const uint32_t page = PageOfId(p_.table, slot.page), index = slot.index;
      return head + page * page_bytes + index * slot_bytes;
    };
    if (!kHasBoxes && box_rows_ == 0 && !narrow && tiles_.loaded.begin <= key_ &&
        key_ + kKeys <= tiles_.loaded.end) {
#pragma unroll 1
      for (int first = 0; first < kKeys; first += 32)
        GatherRows<32, kChunkBytes, true>(tile.From(first), source_of(rows_.Next()),
                                          kElementBytes * dim);
      return;
    }
#pragma unroll 1
    for (int first = 0; first < kKeys; first += 32) {
      const unsigned wanted =
          __ballot_sync(kAllLanes, OfTile(gathered_) >> (first + Lane() >> shift_) & 1);
      const Slot slot = rows_.Next();
      const char* source = slot.index < 0 ? nullptr : source_of(slot);
      if (!narrow) {
#pragma unroll 1
        for (int row = 0; row < 32; row += kGatheredRows)
          GatherRows<kGatheredRows>(tile.From(first), source, kElementBytes * dim, wanted, row);
      } else {
#pragma unroll 1
        for (int row = 0; row < 32; row += 8)
          GatherRows<8, 8>(tile.From(first), source, kElementBytes * dim, wanted, row);
      }
    }
  }

  const AttentionParams& p_;
  const Divisor& page_size_;
  const KeyTiles tiles_;
  const int box_rows_;
  const int shift_;  // from boxes to rows
  int key_;          // the tile's first
  int lane_;         // that holds the tile's first box
  Slot slot_;
  int listed_;  // where the page's id is
  unsigned by_tma_, gathered_;
  Rows rows_;
};

}  // namespace ropewalk::cuda
