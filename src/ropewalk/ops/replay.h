// Replays a run of operations that repeats, such as some layers of a decode step, from a CUDA
// graph.
//
// A thread keeps traces of its latest runs. An operation that continues a trace, equal in every
// address and number, is held back. If the whole run does, one graph launches it; at the first
// difference all is launched as usual. So a graph never runs anything but what was asked for.
#pragma once

#include <functional>
#include <variant>

#include "ropewalk/core/attention_params.h"
#include "ropewalk/core/layer_params.h"
#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/ops/device.h"

namespace ropewalk::ops {

// Calls `run`, which must give the GPU no work but through Launch, and must keep alive what its
// operations refer to. They are queued on return, also when `run` throws.
void RunAsGraph(const std::function<void()>& run);

// The first alternative stands for the operations that no graph holds.
using Operation = std::variant<std::monostate, AttentionParams, RopeParams, MergeParams, NormParams,
                               GateParams, LinearParams>;

bool IsInRun();
// Within a run. Returns false if the caller is to launch the operation now.
bool HoldBack(const Operation& operation, const Device& device);

}  // namespace ropewalk::ops
