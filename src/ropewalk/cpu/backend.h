// The CPU back end. Callers have checked shapes, overlap and index contents.
#pragma once

#include "ropewalk/core/attention_params.h"
#include "ropewalk/core/layer_params.h"
#include "ropewalk/core/merge_params.h"
#include "ropewalk/core/rope_params.h"
#include "ropewalk/core/sample_params.h"
#include "ropewalk/core/slot_params.h"

namespace ropewalk::cpu {

void Run(const AttentionParams& params);
void Run(const RopeParams& params);
void Run(const MergeParams& params);
void Run(const CopyPageParams& params);
void Run(const MoveSlotsParams& params);
void Run(const GatherSlotsParams& params);
void Run(const NormParams& params);
void Run(const GateParams& params);
void Run(const LinearParams& params);
void Run(const SampleParams& params);

// The instruction set in use, such as "avx2".
const char* InstructionSet();
int ThreadCount();

}  // namespace ropewalk::cpu
