// ropewalk.parallel_launch: our thread pool, for the parallel loops that TVM generates.
#include <tvm/ffi/function.h>

#include <cstdlib>

#include "ropewalk/cpu/thread_pool.h"
#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/adapter/registry.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;

// TVMParallelGroupEnv and FTVMParallelLambda of TVM's c_backend_api.h.
struct Group {
  void* barrier;
  int32_t num_tasks;
};
using Loop = int (*)(int task, Group* group, void* captures);

// As TVMBackendParallelLaunch, but the tasks need not run at once, so they can have no barrier.
int Launch(Loop loop, void* captures, int num_tasks) {
  TVM_FFI_SAFE_CALL_BEGIN();
  constexpr int kTasksPerThread = 4;
  cpu::ThreadPool& pool = cpu::ThreadPool::Shared();
  Group group{nullptr, num_tasks > 0 ? num_tasks : pool.size() * kTasksPerThread};
  pool.Run(group.num_tasks, pool.size(), [&](int64_t task) {
    TVM_FFI_CHECK_SAFE_CALL(loop(static_cast<int>(task), &group, captures));
  });
  TVM_FFI_SAFE_CALL_END();
}

TVM_FFI_STATIC_INIT_BLOCK() {
  // TVM's pool would confine its caller to half the machine, whatever affinity the user had set,
  // and our workers run where their caller may.
  setenv("TVM_BIND_THREADS", "0", /*overwrite=*/0);
  const auto address = [](ffi::PackedArgs args, ffi::Any* result) {
    if (args.size() != 0) {
      adapter::Raise("TypeError", "parallel_launch",
                     "got " + std::to_string(args.size()) + " arguments, expected 0");
    }
    *result = reinterpret_cast<int64_t>(&Launch);
  };
  adapter::RegisterGlobal("ropewalk.parallel_launch", "() -> int",
                          ffi::Function::FromPacked(address));
}

}  // namespace
}  // namespace ropewalk
