// Checks and dispatch. Each operation is a parameter struct of `core`, from the headers below. The
// caller vouches that the views match the sizes and overlap only as the struct allows;
// core/overlap.h can tell.
#pragma once

#include "ropewalk/core/attention_params.h"
#include "ropewalk/core/layer_params.h"
#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/core/sample_params.h"
#include "ropewalk/core/slot_params.h"
#include "ropewalk/ops/device.h"

namespace ropewalk::ops {

// Throws std::invalid_argument for what the kernels do not take: sizes, alignment, and the contents
// of index arrays. CUDA's contents are read only under ROPEWALK_CHECK=1, since that waits for the
// stream, and never during graph capture. Throws std::runtime_error if the build lacks the device.
template <class Params>
void Check(const Params& params, const Device& device);

// Runs checked parameters, or queues them on the device's stream. No tokens is no work.
template <class Params>
void Launch(const Params& params, const Device& device);

template <class Params>
void Run(const Params& params, const Device& device) {
  Check(params, device);
  Launch(params, device);
}

}  // namespace ropewalk::ops
