// This instruction set's members of Kernels.
#pragma once

#include "ropewalk/cpu/kernel_table.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

void Attend(const AttentionParams& p, const RowBlock& block);
void AttendSplit(const AttentionParams& p, const RowBlock& block, int split, float* state);
void CombineSplits(const AttentionParams& p, const RowBlock& block, float* states);
void Rope(const RopeParams& p, int first_token, int end_token);
void Merge(const MergeParams& p, int first_row, int end_row);
void NormRows(const NormParams& p, int first_row, int end_row);
void GateRows(const GateParams& p, int first_row, int end_row);
void SampleRows(const SampleParams& p, int first_row, int end_row);
void LoadRow(const LinearParams& p, int row, float* target);
void MultiplyFewRows(const LinearParams& p, const ProductBlock& block);
void PackRows(const LinearParams& p, int first_row, int first_feature, int end_feature, float* x);
void MultiplyManyRows(const LinearParams& p, const ProductBlock& block);

}  // namespace ropewalk::cpu::ROPEWALK_ISA
