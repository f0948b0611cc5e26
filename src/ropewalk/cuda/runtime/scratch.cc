#include "ropewalk/cuda/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <mutex>

#include "ropewalk/cuda/runtime/capture.h"
#include "ropewalk/cuda/runtime/memory.h"

namespace ropewalk::cuda {
namespace {

// What runs one kernel after another, and so can share scratch. A stream is known by its id, since
// its handle comes back while its work is pending. A capture forbids asking for the id, so there
// the graph's edges decide whether two calls on one handle are in order.
struct Owner {
  int device = 0;
  unsigned long long stream = 0;
  unsigned long long capture = 0;
  bool operator==(const Owner&) const = default;
};

}  // namespace

struct ScratchBlock {
  Owner owner;
  ScratchHeader* memory = nullptr;
  uint64_t id = 0;
  ScratchSizes sizes;
  std::recursive_mutex launching;
  std::atomic<int> holders = 0;
  std::atomic<bool> abandoned = false;  // its graph is gone
  cudaGraphNode_t last_node = nullptr;  // of the graph, that uses it
  // A destroyed stream cannot be asked whether its work has ended, so each call leaves an event.
  cudaEvent_t last_call = nullptr;
  int calls = 0;
  bool kept = false;  // by its stream for good, which then needs no events
};

namespace {

// An event costs a call its PDL overlap, so the first few streams that prove busy are spared them.
constexpr int kBusyCalls = 256;
constexpr int kMaxKeptBlocks = 3;  // on a device

struct Pool {
  std::mutex mutex;
  uint64_t allocations = 0;
  std::list<ScratchBlock> blocks;  // the latest used comes first
};

// Never destroyed: CUDA may report a graph's end while the process exits.
Pool& ThePool() {
  static auto* pool = new Pool;
  return *pool;
}

// Sizes come in steps, so that a growing sequence seldom allocates.
size_t RoundUp(size_t bytes) {
  const size_t step = Clamp<size_t>(std::bit_floor(bytes) / 4, 1 << 16, 1 << 23);
  return CeilDiv(bytes, step) * step;
}

void Grow(ScratchBlock& block, ScratchSizes needed, Stream stream) {
  const ScratchSizes sizes = block.sizes.And({RoundUp(needed.partials), RoundUp(needed.workspace)});
  void* memory = Allocate(sizes.WithHeader(), [sizes](void* fresh, cudaStream_t side) {
    const cudaError_t status =
        cudaMemsetAsync(fresh, 0xff, sizeof(ScratchHeader) + sizes.partials, side);
    return status == cudaSuccess ? cudaMemsetAsync(fresh, 0, sizeof(ScratchHeader), side) : status;
  });
  if (block.memory) Free(block.memory, block.sizes.WithHeader(), stream);
  block.memory = static_cast<ScratchHeader*>(memory);
  block.id = ++ThePool().allocations;
  block.sizes = sizes;
}

// The block stays the graph's until the graph, its copies and their launches have all ended.
void LendToGraph(ScratchBlock& block, cudaGraph_t graph) {
  cudaUserObject_t loan;
  const cudaHostFn_t give_back = [](void* lent) {
    static_cast<ScratchBlock*>(lent)->abandoned = true;
  };
  Check(cudaUserObjectCreate(&loan, &block, give_back, 1, cudaUserObjectNoDestructorSync),
        "tie scratch memory to a graph");
  Check(cudaGraphRetainUserObject(graph, loan, 1, cudaGraphUserObjectMove),
        "tie scratch memory to a graph");
}

bool IsIdle(const ScratchBlock& block) {
  if (block.holders > 0 || block.kept) return false;
  return block.owner.capture ? block.abandoned.load()
                             : cudaEventQuery(block.last_call) == cudaSuccess;
}

void AddBlock(std::list<ScratchBlock>& blocks, ScratchSizes needed, Stream stream) {
  std::list<ScratchBlock> fresh(1);
  fresh.front().owner.device = stream.device;
  Grow(fresh.front(), needed, stream);
  Check(cudaEventCreateWithFlags(&fresh.front().last_call, cudaEventDisableTiming),
        "create an event");
  blocks.splice(blocks.begin(), fresh);
}

// A stream's block grows in place. A graph's cannot, since earlier nodes hold its address.
ScratchBlock& Hold(Stream stream, const Owner& owner, const Capture& capture, ScratchSizes needed) {
  const cudaGraph_t graph = capture.graph;
  const std::lock_guard lock(ThePool().mutex);
  std::list<ScratchBlock>& blocks = ThePool().blocks;
  auto block = std::ranges::find_if(blocks, [&](const ScratchBlock& b) {
    return b.owner == owner && (!graph || (b.sizes.Covers(needed) && capture.Follows(b.last_node)));
  });
  if (block == blocks.end()) {
    const RelaxedCapture relaxed;
    // A graph holds its block for long, so it leaves alone those that streams have grown.
    block = std::ranges::find_if(blocks, [&](const ScratchBlock& b) {
      const bool fits = !graph || (b.owner.capture && b.sizes.Covers(needed));
      return b.owner.device == owner.device && fits && IsIdle(b);
    });
    if (block == blocks.end()) {
      AddBlock(blocks, needed, stream);
      block = blocks.begin();
    }
    block->owner = owner;
    block->abandoned = false;
    block->last_node = nullptr;
    block->calls = 0;
    if (graph) LendToGraph(*block, graph);
  }
  blocks.splice(blocks.begin(), blocks, block);
  ++block->holders;
  return *block;
}

void EndCall(ScratchBlock& block, Stream stream) {
  if (block.owner.capture) {
    const Capture capture = Capture::Of(stream);
    const std::lock_guard lock(ThePool().mutex);
    if (capture.ends.size() == 1) block.last_node = capture.ends[0];
    return;
  }
  if (block.kept) return;
  if (IsDefault(stream) || ++block.calls == kBusyCalls) {
    const std::lock_guard lock(ThePool().mutex);
    const auto others = std::ranges::count_if(ThePool().blocks, [&](const ScratchBlock& b) {
      return b.kept && b.owner.device == stream.device;
    });
    block.kept = IsDefault(stream) || others < kMaxKeptBlocks;
  }
  // Without its event a block could pass for idle.
  if (!block.kept && cudaEventRecord(block.last_call, Handle(stream)) != cudaSuccess) {
    const std::lock_guard lock(ThePool().mutex);
    block.kept = true;
  }
}

}  // namespace

Scratch::Scratch(Stream stream, ScratchSizes needed) : stream_(stream) {
  const Capture capture = Capture::Of(stream);
  const Owner owner{stream.device,
                    capture.graph ? reinterpret_cast<uintptr_t>(stream.handle) : IdOf(stream),
                    capture.id};
  block_ = &Hold(stream, owner, capture, needed);
  std::unique_lock lock(block_->launching);
  try {
    if (!block_->sizes.Covers(needed)) {
      const std::lock_guard pool_lock(ThePool().mutex);
      Grow(*block_, needed, stream);
    }
  } catch (...) {
    --block_->holders;
    throw;
  }
  lock.release();
}

Scratch::~Scratch() {
  EndCall(*block_, stream_);
  block_->launching.unlock();
  --block_->holders;
}

ScratchHeader* Scratch::header() const { return block_->memory; }

uint64_t Scratch::id() const { return block_->id; }

void* Scratch::workspace() const {
  return reinterpret_cast<char*>(partials()) + block_->sizes.partials;
}

}  // namespace ropewalk::cuda
