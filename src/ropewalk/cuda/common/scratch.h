// The device memory that this library owns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "ropewalk/core/limits.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

// Kernels leave `queue` at zero and `mailboxes` at all ones, as they found them, so no call
// begins with a memset.
struct ScratchHeader {
  uint32_t queue[2];
  alignas(256) double turns[kMaxRotaryDim / 2];
};

// The scratch of one stream, or of one stream in one captured graph, held while a call launches
// its kernels. The device must be current.
class Scratch {
 public:
  explicit Scratch(Stream stream, size_t mailbox_bytes = 0);

  ScratchHeader* header() const { return header_; }
  void* mailboxes() const { return header_ + 1; }

 private:
  std::unique_lock<std::recursive_mutex> lock_;
  ScratchHeader* header_;
};

// A copy of these frequencies on the current device. It is never freed: a graph may refer to it.
const double* DeviceTurns(const double* turns, int count, int device);

}  // namespace ropewalk::cuda
