#include "ropewalk/ops/host_indices.h"

#include <cstdlib>

namespace ropewalk::ops {

Indices HostIndices::Fetch(const Indices& indices) {
  if (indices.size == 0) return indices;
  // The whole range in one copy, with whatever lies between the elements.
  const int64_t element_bytes = indices.is_int64 ? 8 : 4;
  const int64_t to_last = (indices.size - 1) * indices.byte_stride;
  const int64_t to_lowest = Min<int64_t>(to_last, 0);
  const int64_t bytes = std::abs(to_last) + element_bytes;
  std::vector<int64_t>& copy = copies_.emplace_back(CeilDiv<int64_t>(bytes, sizeof(int64_t)));
  CopyToHost(copy.data(), static_cast<const char*>(indices.data) + to_lowest, bytes, device_);
  Indices on_host = indices;
  on_host.data = reinterpret_cast<const char*>(copy.data()) - to_lowest;
  return on_host;
}

}  // namespace ropewalk::ops
