// Where an operation runs.
#pragma once

#include <cstddef>
#include <memory>

namespace ropewalk::ops {

struct Device {
  bool is_cuda = false;
  int id = 0;
  void* stream = nullptr;

  bool operator==(const Device&) const = default;
};

// A point in one stream's work, for which other streams can wait. The CPU has no queue.
class Event {
 public:
  explicit Event(const Device& device);

  void Record(const Device& device);
  void WaitOn(const Device& device) const;

 private:
  std::shared_ptr<void> event_;
};

// Makes later work on `device`'s stream wait for what `earlier`'s holds now.
void OrderAfter(const Device& device, const Device& earlier);

// Queues a copy between the memories of the host and the device, or within one.
void Copy(void* target, const void* source, size_t bytes, const Device& device);
// The same from ordinary host memory, which is free again on return. It never waits for the stream.
void Upload(void* target, const void* source, size_t bytes, const Device& device);
void Synchronize(const Device& device);
// Waits for the stream.
void CopyToHost(void* target, const void* source, size_t bytes, const Device& device);

// Whether work is being recorded into a CUDA graph, during which nothing may wait.
bool IsCapturing(const Device& device);

}  // namespace ropewalk::ops
