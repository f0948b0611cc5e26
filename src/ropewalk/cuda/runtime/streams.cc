// Ordering, querying and waiting for streams.
#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/runtime/device.h"

namespace ropewalk::cuda {

std::shared_ptr<void> CreateEvent(int device) {
  DeviceScope scope(device);
  cudaEvent_t event;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

void RecordEvent(void* event, Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaEventRecord(static_cast<cudaEvent_t>(event), Handle(stream)), "record an event");
}

void WaitForEvent(void* event, Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaStreamWaitEvent(Handle(stream), static_cast<cudaEvent_t>(event)), "order two streams");
}

bool IsCapturing(Stream stream) {
  DeviceScope scope(stream.device);
  cudaStreamCaptureStatus status;
  Check(cudaStreamIsCapturing(Handle(stream), &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void Copy(void* target, const void* source, size_t bytes, Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, Handle(stream)), "copy memory");
}

void Synchronize(Stream stream) {
  DeviceScope scope(stream.device);
  Check(cudaStreamSynchronize(Handle(stream)), "wait for the stream");
}

}  // namespace ropewalk::cuda
