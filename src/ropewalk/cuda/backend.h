// The CUDA back end, free of CUDA's headers. Callers have checked shapes and overlap; index
// contents may be anything. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ropewalk/core/attention_params.h"
#include "ropewalk/core/layer_params.h"
#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/core/sample_params.h"
#include "ropewalk/core/slot_params.h"

namespace ropewalk::cuda {

struct Stream {
  int device = 0;
  void* handle = nullptr;
};

// Attention needs every row of q, k, v and out to start at a multiple of this many elements.
inline constexpr int kRowAlignment = 8;

// Each queues its work and returns, and may be captured in a CUDA graph.
void Run(const AttentionParams& params, Stream stream);
void Run(const RopeParams& params, Stream stream);
void Run(const MergeParams& params, Stream stream);
void Run(const CopyPageParams& params, Stream stream);
void Run(const MoveSlotsParams& params, Stream stream);
void Run(const GatherSlotsParams& params, Stream stream);
void Run(const NormParams& params, Stream stream);
void Run(const GateParams& params, Stream stream);
void Run(const LinearParams& params, Stream stream);
void Run(const SampleParams& params, Stream stream);

// At least `count` of the numbers 0, 1, 2 and so on, in device memory that is never freed. With a
// stride they are the indptr of sequences of one length.
const int32_t* Iota(int32_t count, Stream stream);

// Queues some kernels again. Returns false, and queues nothing, once their scratch memory has
// moved.
using Graph = std::function<bool()>;
// Calls `run`, and makes a CUDA graph of what it queues on `stream`.
Graph RunAndRecord(Stream stream, const std::function<void()>& run);
// Such a graph cannot hold a linear layer that cuBLASLt would run.
bool FitsGraph(const LinearParams& params, Stream stream);
// ROPEWALK_CUDA_GRAPHS=0 asks for no such graphs.
bool UsesGraphs();

bool IsCapturing(Stream stream);
// Queues a copy between any two kinds of memory. A pageable source has been read on return.
void Copy(void* target, const void* source, size_t bytes, Stream stream);
void Synchronize(Stream stream);

std::shared_ptr<void> CreateEvent(int device);
void RecordEvent(void* event, Stream stream);
void WaitForEvent(void* event, Stream stream);

struct Inventory {
  std::string architectures;  // what the library was built for
  std::vector<std::string> devices;
  std::string problem;  // why there is no device
};
Inventory TakeInventory();

// Device memory that this library holds, on all devices.
size_t ScratchBytes();

}  // namespace ropewalk::cuda
