// The indptr of sequences that all have one length, without a copy to the device.
#pragma once

#include <vector>

#include "ropewalk/core/views.h"
#include "ropewalk/ops/device.h"

namespace ropewalk::ops {

class EvenIndptr {
 public:
  // Needs `sequences * length` to be at most kMaxCount.
  EvenIndptr(int32_t sequences, int32_t length, const Device& device);
  EvenIndptr(const EvenIndptr&) = delete;

  // The host's last as long as this object, and a device's for ever.
  const Indices& indices() const { return indices_; }

 private:
  std::vector<int32_t> on_host_;
  Indices indices_;
};

}  // namespace ropewalk::ops
