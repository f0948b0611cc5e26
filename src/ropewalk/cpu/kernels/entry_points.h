// This instruction set's members of Kernels.
#pragma once

#include "ropewalk/cpu/kernel_table.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

void Attend(const AttentionParams& p, const RowBlock& block);
void AttendSplit(const AttentionParams& p, const RowBlock& block, int split, float* state);
void CombineSplits(const AttentionParams& p, const RowBlock& block, float* states);
void Rope(const RopeParams& p, int first_token, int end_token);
void Merge(const MergeParams& p, int first_row, int end_row);

}  // namespace ropewalk::cpu::ROPEWALK_ISA
