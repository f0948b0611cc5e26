#include "ropewalk/cpu/kernels/entry_points.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

extern const Kernels kKernels{Attend,  AttendSplit,     CombineSplits, Rope,
                              Merge,   NormRows,        GateRows,      SampleRows,
                              LoadRow, MultiplyFewRows, PackRows,      MultiplyManyRows};

}  // namespace ropewalk::cpu::ROPEWALK_ISA
