// Ordering, querying and waiting for streams.
#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

void OrderAfter(Stream stream, Stream earlier) {
  if (stream.handle == earlier.handle) return;
  DeviceScope scope(stream.device);
  cudaEvent_t event;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, Handle(earlier));
  if (status == cudaSuccess) status = cudaStreamWaitEvent(Handle(stream), event);
  cudaEventDestroy(event);
  Check(status, "order two streams");
}

bool IsCapturing(Stream stream) {
  DeviceScope scope(stream.device);
  cudaStreamCaptureStatus status;
  Check(cudaStreamIsCapturing(Handle(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void CopyToHost(void* target, const void* source, size_t bytes, Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, Handle(stream)),
        "copy to the host");
  Check(cudaStreamSynchronize(Handle(stream)), "copy to the host");
}

}  // namespace ropewalk::cuda
