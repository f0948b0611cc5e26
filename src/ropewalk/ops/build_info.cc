#include "ropewalk/ops/build_info.h"

#include "ropewalk/cpu/backend.h"
#include "ropewalk/ops/cuda_access.h"

namespace ropewalk::ops {

BuildInfo DescribeBuild() {
  BuildInfo info{ROPEWALK_VERSION, cpu::InstructionSet(), cpu::ThreadCount(), kBuiltWithCuda};
  if constexpr (kBuiltWithCuda) {
    info.cuda = cuda::TakeInventory();
    info.scratch_bytes = cuda::ScratchBytes();
  } else {
    info.cuda.problem = kNoCudaBuild;
  }
  return info;
}

}  // namespace ropewalk::ops
