// Copies of whole cache slots, which are the same on every instruction set.
#include <cstring>

#include "ropewalk/core/paging.h"
#include "ropewalk/cpu/backend.h"
#include "ropewalk/cpu/executor.h"

namespace ropewalk::cpu {
namespace {

size_t RowBytes(const SlotPool& pool) { return size_t{1} * pool.head_dim * ByteSize(pool.dtype); }

char* RowOf(const SlotPool& pool, int64_t slot, int head) {
  return static_cast<char*>(pool.pages.data) + pool.Offset(slot, head) * ByteSize(pool.dtype);
}

void CopyRow(const SlotPool& pool, int64_t source, int64_t target, int head) {
  if (source == target || !pool.Holds(source) || !pool.Holds(target)) return;
  std::memcpy(RowOf(pool, target, head), RowOf(pool, source, head), RowBytes(pool));
}

// Threads take whole heads, which keeps the order of the copies within each.
template <class Body>
void ForEachHead(const SlotPool& pool, int64_t slots, const Body& body) {
  ForRuns(ThreadPool::Shared(), pool.num_heads, 1.0 * slots * RowBytes(pool),
          [&](int first, int end) {
            for (int head = first; head < end; ++head) body(head);
          });
}

}  // namespace

void Run(const CopyPageParams& p) {
  const int64_t size = p.pool.page_size;
  const int64_t count = Min<int64_t>(p.count, size);
  ForEachHead(p.pool, count, [&](int head) {
    for (int i = 0; i < count; ++i) {
      CopyRow(p.pool, p.source_page * size + i, p.target_page * size + i, head);
    }
  });
}

void Run(const MoveSlotsParams& p) {
  ForEachHead(p.pool, p.sources.size, [&](int head) {
    for (int sequence = 0; sequence + 1 < p.indptr.size; ++sequence) {
      const Span moves = SpanOf(p.indptr, sequence, p.sources.size);
      for (int i = moves.begin; i < moves.begin + moves.size; ++i) {
        CopyRow(p.pool, p.sources[i], p.targets[i], head);
      }
    }
  });
}

void Run(const GatherSlotsParams& p) {
  ForEachHead(p.pool, p.slots.size, [&](int head) {
    for (int i = 0; i < p.slots.size; ++i) {
      if (!p.pool.Holds(p.slots[i])) continue;
      char* row = static_cast<char*>(p.out.data) + p.out.Offset(i, head) * ByteSize(p.pool.dtype);
      std::memcpy(row, RowOf(p.pool, p.slots[i], head), RowBytes(p.pool));
    }
  });
}

}  // namespace ropewalk::cpu
