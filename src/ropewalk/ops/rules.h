// The sizes, scales and alignments that the kernels take. No tensor is read.
#pragma once

#include "ropewalk/ops/run.h"

namespace ropewalk::ops {

// Each throws std::invalid_argument.
void CheckScale(const char* name, float scale);
void CheckSections(const Sections& sections, int rotary_dim);
void CheckRules(const AttentionParams& p, const Device& device);
void CheckRules(const RopeParams& p, const Device& device);
void CheckRules(const MergeParams& p, const Device& device);
void CheckRules(const CopyPageParams& p, const Device& device);
void CheckRules(const MoveSlotsParams& p, const Device& device);
void CheckRules(const GatherSlotsParams& p, const Device& device);
void CheckRules(const NormParams& p, const Device& device);
void CheckRules(const GateParams& p, const Device& device);
void CheckRules(const LinearParams& p, const Device& device);
void CheckRules(const SampleParams& p, const Device& device);

}  // namespace ropewalk::ops
