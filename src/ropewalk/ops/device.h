// Where an operation runs.
#pragma once

#include <cstddef>

namespace ropewalk::ops {

struct Device {
  bool is_cuda = false;
  int id = 0;
  void* stream = nullptr;

  bool operator==(const Device&) const = default;
};

// Makes later work on `device`'s stream wait for what `earlier`'s holds now. The CPU has no queue.
void OrderAfter(const Device& device, const Device& earlier);

// Waits for the stream.
void CopyToHost(void* target, const void* source, size_t bytes, const Device& device);

// Whether work is being recorded into a CUDA graph, during which nothing may wait.
bool IsCapturing(const Device& device);

}  // namespace ropewalk::ops
