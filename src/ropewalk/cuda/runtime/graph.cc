#include "ropewalk/cuda/runtime/graph.h"

#include "ropewalk/cuda/runtime/capture.h"
#include "ropewalk/cuda/runtime/scratch.h"

// The form that knows of PDL's edges.
#if CUDART_VERSION < 13000
#define cudaGraphAddNode cudaGraphAddNode_v2
#endif

namespace ropewalk::cuda {
namespace {

struct Recording {
  Recording() { current = this; }
  ~Recording() {
    current = nullptr;
    if (graph) cudaGraphDestroy(graph);
  }

  static inline thread_local Recording* current = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t last = nullptr;
  // A failure must not stop the launches halfway.
  cudaError_t status = cudaGraphCreate(&graph, 0);
};

void Destroy(cudaGraphExec_t graph) {
  const RelaxedCapture relaxed;
  cudaGraphExecDestroy(graph);
}

}  // namespace

void RecordLaunch(const cudaKernelNodeParamsV2& kernel, bool pdl, unsigned cluster_size) {
  Recording* recording = Recording::current;
  if (!recording || recording->status != cudaSuccess) return;
  cudaGraphNodeParams node{cudaGraphNodeTypeKernel};
  node.kernel = kernel;
  const cudaGraphEdgeData overlap{.from_port = cudaGraphKernelNodePortProgrammatic,
                                  .type = cudaGraphDependencyTypeProgrammatic};
  const cudaGraphNode_t before = recording->last;
  recording->status = cudaGraphAddNode(&recording->last, recording->graph, &before,
                                       pdl && before ? &overlap : nullptr, before ? 1 : 0, &node);
  if (cluster_size == 1 || recording->status != cudaSuccess) return;
  const cudaLaunchAttributeValue cluster{.clusterDim = {cluster_size, 1, 1}};
  recording->status = cudaGraphKernelNodeSetAttribute(
      recording->last, cudaLaunchAttributeClusterDimension, &cluster);
}

// The graph runs only in this stream, so it needs no scratch of its own.
Graph RunAndRecord(Stream stream, const std::function<void()>& run) {
  const DeviceScope scope(stream.device);
  const RelaxedCapture relaxed;
  const Scratch held(stream);
  const uint64_t scratch_id = held.id();
  Recording recording;
  run();
  cudaGraphExec_t instance;
  if (recording.status != cudaSuccess ||
      cudaGraphInstantiate(&instance, recording.graph) != cudaSuccess)
    return {};
  return [=, graph = std::shared_ptr<CUgraphExec_st>(instance, Destroy)] {
    const DeviceScope scope(stream.device);
    const Scratch scratch(stream);
    if (scratch.id() != scratch_id) return false;
    Check(cudaGraphLaunch(graph.get(), Handle(stream)), "launch a graph");
    return true;
  };
}

}  // namespace ropewalk::cuda
