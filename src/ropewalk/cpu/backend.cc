#include "ropewalk/cpu/backend.h"

#include "ropewalk/cpu/executor.h"
#include "ropewalk/cpu/instruction_sets.h"

namespace ropewalk::cpu {
namespace {

Executor Active() { return {*ActiveIsa().kernels, ThreadPool::Shared()}; }

}  // namespace

void Run(const AttentionParams& params) { Active().Run(params); }
void Run(const RopeParams& params) { Active().Run(params); }
void Run(const MergeParams& params) { Active().Run(params); }
void Run(const NormParams& params) { Active().Run(params); }
void Run(const GateParams& params) { Active().Run(params); }
void Run(const LinearParams& params) { Active().Run(params); }
void Run(const SampleParams& params) { Active().Run(params); }

const char* InstructionSet() { return ActiveIsa().name; }
int ThreadCount() { return ThreadPool::Shared().size(); }

}  // namespace ropewalk::cpu
