#include "ropewalk/cpu/scratch.h"

#include <memory>

namespace ropewalk::cpu {
namespace {

constexpr size_t kLineFloats = 16;

struct alignas(64) CacheLine {
  float values[kLineFloats];
};

struct Buffer {
  std::unique_ptr<CacheLine[]> lines;
  size_t size = 0;
};

}  // namespace

float* Scratch(Use use, size_t count) {
  thread_local Buffer buffers[static_cast<int>(Use::kCount)];
  Buffer& buffer = buffers[static_cast<int>(use)];
  const size_t lines = count / kLineFloats + 1;
  if (buffer.size < lines) buffer = {std::make_unique<CacheLine[]>(lines), lines};
  return reinterpret_cast<float*>(buffer.lines.get());
}

}  // namespace ropewalk::cpu
