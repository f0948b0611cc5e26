#include "ropewalk/cuda/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <thread>

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {
namespace {

// What runs one kernel after another, and so can share scratch.
struct Owner {
  int device = 0;
  void* stream = nullptr;
  std::thread::id thread;  // for the per-thread stream, whose handle is the same in all threads
  unsigned long long capture = 0;
  bool operator==(const Owner&) const = default;
};

struct Block {
  Owner owner;
  ScratchHeader* memory = nullptr;
  ScratchSizes sizes;
  std::recursive_mutex in_use;
  std::atomic<bool> abandoned = false;  // its graph is gone
};

struct Holdings {
  std::mutex mutex;
  std::list<Block> blocks;  // the latest used comes first
  std::map<int, std::map<std::string, const double*, std::less<>>> turns;
  std::atomic<size_t> bytes = 0;
};

// Never destroyed: CUDA may report a graph's end while the process exits.
Holdings& Held() {
  static auto* holdings = new Holdings;
  return *holdings;
}

// Allocates and fills memory on a stream of its own, which is allowed while a graph is captured.
class SideStream {
 public:
  SideStream() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  }
  ~SideStream() {
    if (stream_) cudaStreamDestroy(stream_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  template <class Fill>
  void* Allocate(size_t bytes, Fill fill) {
    void* memory = nullptr;
    Check(cudaMalloc(&memory, bytes), "allocate ropewalk's scratch memory");
    Held().bytes += bytes;
    fill(memory, stream_);
    Check(cudaStreamSynchronize(stream_), "prepare ropewalk's scratch memory");
    return memory;
  }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  cudaStream_t stream_ = nullptr;
};

// Sizes come in steps, so that a growing sequence seldom allocates.
size_t RoundUp(size_t bytes) {
  size_t step = 1 << 16;
  while (step < bytes && step < (1 << 23)) step *= 2;
  return (bytes + step - 1) / step * step;
}

void Allocate(Block& block, ScratchSizes needed) {
  const ScratchSizes sizes{Max(block.sizes.partial_buffers, RoundUp(needed.partial_buffers)),
                           Max(block.sizes.splits, RoundUp(needed.splits))};
  SideStream side;
  void* memory = side.Allocate(sizes.WithHeader(), [sizes](void* fresh, cudaStream_t stream) {
    Check(cudaMemsetAsync(fresh, 0xff, sizeof(ScratchHeader) + sizes.partial_buffers, stream),
          "fill scratch memory");
    Check(cudaMemsetAsync(fresh, 0, sizeof(ScratchHeader), stream), "fill scratch memory");
  });
  if (block.memory) {
    Check(cudaFreeAsync(block.memory, static_cast<cudaStream_t>(block.owner.stream)),
          "free outgrown scratch memory");
    Held().bytes -= block.sizes.WithHeader();
  }
  block.memory = static_cast<ScratchHeader*>(memory);
  block.sizes = sizes;
}

// The block stays the graph's until the graph, its copies and their launches have all ended.
void LendToGraph(Block& block, cudaGraph_t graph) {
  cudaUserObject_t loan;
  const cudaHostFn_t give_back = [](void* lent) { static_cast<Block*>(lent)->abandoned = true; };
  Check(cudaUserObjectCreate(&loan, &block, give_back, 1, cudaUserObjectNoDestructorSync),
        "tie scratch memory to a graph");
  Check(cudaGraphRetainUserObject(graph, loan, 1, cudaGraphUserObjectMove),
        "tie scratch memory to a graph");
}

// A stream's block grows in place. A graph's cannot, since earlier nodes hold its address.
Block& FindBlock(const Owner& owner, cudaGraph_t graph, ScratchSizes needed) {
  std::lock_guard lock(Held().mutex);
  std::list<Block>& blocks = Held().blocks;
  auto block = std::ranges::find_if(blocks, [&](const Block& b) {
    return b.owner == owner && (!graph || b.sizes.Covers(needed));
  });
  if (block == blocks.end()) {
    block = std::ranges::find_if(blocks, [&](const Block& b) {
      return b.abandoned && b.owner.device == owner.device && b.sizes.Covers(needed);
    });
    if (block == blocks.end()) {
      std::list<Block> fresh(1);
      Allocate(fresh.front(), needed);
      block = fresh.begin();
      blocks.splice(blocks.begin(), fresh);
    }
    block->owner = owner;
    block->abandoned = false;
    if (graph) LendToGraph(*block, graph);
  }
  blocks.splice(blocks.begin(), blocks, block);
  return *block;
}

}  // namespace

Scratch::Scratch(Stream stream, ScratchSizes needed) {
  Owner owner{stream.device, stream.handle, {}};
  if (Handle(stream) == cudaStreamPerThread) owner.thread = std::this_thread::get_id();
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  Check(cudaStreamGetCaptureInfo(Handle(stream), &status, &owner.capture, &graph),
        "query the stream");
  if (status != cudaStreamCaptureStatusActive) {
    owner.capture = 0;
    graph = nullptr;
  }
  Block& block = FindBlock(owner, graph, needed);
  lock_ = std::unique_lock(block.in_use);
  if (!block.sizes.Covers(needed)) {
    std::lock_guard lock(Held().mutex);
    Allocate(block, needed);
  }
  header_ = block.memory;
  splits_ = static_cast<char*>(partial_buffers()) + block.sizes.partial_buffers;
}

const double* DeviceTurns(const double* turns, int count, int device) {
  const std::string_view bytes(reinterpret_cast<const char*>(turns), count * sizeof(double));
  std::lock_guard lock(Held().mutex);
  auto& tables = Held().turns[device];
  if (auto known = tables.find(bytes); known != tables.end()) return known->second;
  void* copy = SideStream().Allocate(bytes.size(), [bytes](void* fresh, cudaStream_t stream) {
    Check(cudaMemcpyAsync(fresh, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream),
          "copy RoPE frequencies");
  });
  return tables[std::string(bytes)] = static_cast<const double*>(copy);
}

size_t ScratchBytes() { return Held().bytes; }

}  // namespace ropewalk::cuda
