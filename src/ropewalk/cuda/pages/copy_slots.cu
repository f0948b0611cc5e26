// Copies of whole cache slots. They are small and rare, so they go byte by byte and need no
// alignment.
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

constexpr int kThreads = 256;

// A thread always takes the same bytes of a row, so its copies need no barrier between them.
__device__ void CopyRow(const SlotPool& pool, int64_t source_offset, void* target,
                        int64_t target_offset) {
  const int size = ByteSize(pool.dtype);
  const char* from = static_cast<const char*>(pool.pages.data) + source_offset * size;
  char* to = static_cast<char*>(target) + target_offset * size;
  for (int i = threadIdx.x; i < pool.head_dim * size; i += kThreads) to[i] = from[i];
}

__device__ void CopySlot(const SlotPool& pool, int64_t source, int64_t target, int head) {
  if (pool.Holds(source) && pool.Holds(target)) {
    CopyRow(pool, pool.Offset(source, head), pool.pages.data, pool.Offset(target, head));
  }
}

// Calls `visit(item, head)` for this block's share of `items` x heads.
template <class Visit>
__device__ void ForEachRow(const SlotPool& pool, int64_t items, Visit visit) {
  ptx::PdlWaitAndTrigger();
  for (int64_t row = blockIdx.x; row < items * pool.num_heads; row += gridDim.x) {
    visit(static_cast<int>(row / pool.num_heads), static_cast<int>(row % pool.num_heads));
  }
}

__global__ void CopyPageKernel(const __grid_constant__ CopyPageParams p) {
  ForEachRow(p.pool, Min(p.count, p.pool.page_size), [&](int slot, int head) {
    const int64_t size = p.pool.page_size;
    CopySlot(p.pool, p.source_page * size + slot, p.target_page * size + slot, head);
  });
}

__global__ void MoveSlotsKernel(const __grid_constant__ MoveSlotsParams p) {
  ForEachRow(p.pool, p.indptr.size - 1, [&](int sequence, int head) {
    const Span moves = SpanOf(p.indptr, sequence, Min(p.sources.size, p.targets.size));
    for (int i = moves.begin; i < moves.begin + moves.size; ++i)
      CopySlot(p.pool, p.sources[i], p.targets[i], head);
  });
}

__global__ void GatherSlotsKernel(const __grid_constant__ GatherSlotsParams p) {
  ForEachRow(p.pool, p.slots.size, [&](int token, int head) {
    const int64_t slot = p.slots[token];
    if (p.pool.Holds(slot))
      CopyRow(p.pool, p.pool.Offset(slot, head), p.out.data, p.out.Offset(token, head));
  });
}

template <class Params>
void LaunchOverRows(void (*function)(Params), const Params& p, int64_t items, Stream stream) {
  const int64_t rows = items * p.pool.num_heads;
  if (rows <= 0) return;
  DeviceScope scope(stream.device);
  const Kernel kernel(function, stream, kThreads);
  kernel.Launch(static_cast<int>(Min<int64_t>(rows, kernel.ResidentBlocks())), &p);
}

}  // namespace

void Run(const CopyPageParams& p, Stream stream) {
  LaunchOverRows(CopyPageKernel, p, p.count, stream);
}

void Run(const MoveSlotsParams& p, Stream stream) {
  LaunchOverRows(MoveSlotsKernel, p, p.indptr.size - 1, stream);
}

void Run(const GatherSlotsParams& p, Stream stream) {
  LaunchOverRows(GatherSlotsKernel, p, p.slots.size, stream);
}

}  // namespace ropewalk::cuda
