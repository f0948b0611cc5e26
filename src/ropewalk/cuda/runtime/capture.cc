#include "ropewalk/cuda/runtime/capture.h"

#include <unordered_set>
#include <vector>

// The forms that know of PDL's edges.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

namespace ropewalk::cuda {

Capture Capture::Of(Stream stream) {
  Capture capture;
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes;
  const cudaGraphEdgeData* edges;
  size_t count;
  const cudaError_t error = cudaStreamGetCaptureInfo(Handle(stream), &status, &capture.id,
                                                     &capture.graph, &nodes, &edges, &count);
  if (error != cudaSuccess || status != cudaStreamCaptureStatusActive) return {};
  capture.ends = {nodes, count};
  return capture;
}

bool Capture::Follows(cudaGraphNode_t node) const {
  if (!node) return true;
  std::vector<cudaGraphNode_t> queue(ends.begin(), ends.end());
  std::unordered_set<cudaGraphNode_t> seen;
  for (size_t i = 0; i < queue.size(); ++i) {
    const cudaGraphNode_t later = queue[i];
    if (later == node) return true;
    if (!seen.insert(later).second) continue;
    size_t count = 0;
    Check(cudaGraphNodeGetDependencies(later, nullptr, nullptr, &count), "read the captured graph");
    if (count == 0) continue;
    std::vector<cudaGraphEdgeData> edges(count);
    queue.resize(queue.size() + count);
    Check(cudaGraphNodeGetDependencies(later, &queue[queue.size() - count], edges.data(), &count),
          "read the captured graph");
  }
  return false;
}

}  // namespace ropewalk::cuda
