// What a stream that is being captured into a CUDA graph can tell, and what it forbids.
#pragma once

#include <span>

#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

// Valid until the next call on the stream.
struct Capture {
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;            // null outside a capture
  std::span<const cudaGraphNode_t> ends;  // what the stream's next node will depend on

  // Never throws: the launch that follows reports a stream in error.
  static Capture Of(Stream stream);

  // Whether the stream's next node will run after `node`, which may be null.
  bool Follows(cudaGraphNode_t node) const;
};

// Until the end of the scope, this thread may make calls that a capture would forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ropewalk::cuda
