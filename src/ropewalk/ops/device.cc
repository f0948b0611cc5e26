#include "ropewalk/ops/device.h"

#include <cstring>

#include "ropewalk/ops/cuda_access.h"

namespace ropewalk::ops {

Event::Event(const Device& device) {
  RequireBackEnd(device);
  if constexpr (kBuiltWithCuda) event_ = device.is_cuda ? cuda::CreateEvent(device.id) : nullptr;
}

void Event::Record([[maybe_unused]] const Device& device) {
  if constexpr (kBuiltWithCuda) {
    if (event_) cuda::RecordEvent(event_.get(), StreamOf(device));
  }
}

void Event::WaitOn([[maybe_unused]] const Device& device) const {
  if constexpr (kBuiltWithCuda) {
    if (event_) cuda::WaitForEvent(event_.get(), StreamOf(device));
  }
}

void OrderAfter(const Device& device, const Device& earlier) {
  if (device == earlier) return;
  Event event(earlier);
  event.Record(earlier);
  event.WaitOn(device);
}

void Copy(void* target, const void* source, size_t bytes, const Device& device) {
  RequireBackEnd(device);
  if (bytes == 0) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda) return cuda::Copy(target, source, bytes, StreamOf(device));
  }
  std::memcpy(target, source, bytes);
}

void Upload(void* target, const void* source, size_t bytes, const Device& device) {
  // CUDA puts this much into the stream's own commands, so no pinned buffer is needed.
  constexpr size_t kPiece = 64 << 10;
  for (size_t done = 0; done < bytes; done += kPiece) {
    Copy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done,
         Min(kPiece, bytes - done), device);
  }
}

void Synchronize([[maybe_unused]] const Device& device) {
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda) cuda::Synchronize(StreamOf(device));
  }
}

void CopyToHost(void* target, const void* source, size_t bytes, const Device& device) {
  Copy(target, source, bytes, device);
  Synchronize(device);
}

bool IsCapturing(const Device& device) {
  RequireBackEnd(device);
  if constexpr (kBuiltWithCuda) return device.is_cuda && cuda::IsCapturing(StreamOf(device));
  return false;
}

}  // namespace ropewalk::ops
