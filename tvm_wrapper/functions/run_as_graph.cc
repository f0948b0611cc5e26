// ropewalk.run_as_graph: several calls in one, so that a CUDA graph can launch them.
#include <tvm/ffi/function.h>

#include <algorithm>

#include "ropewalk/ops/replay.h"
#include "tvm_wrapper/adapter/registry.h"
#include "tvm_wrapper/kv_cache/interface.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;

constexpr char kName[] = "run_as_graph";

bool IsFunction(ffi::AnyView value) { return value.type_index() == kTVMFFIFunction; }

// Such as TVM's own cache, whose kernels would overtake those that are held back.
bool IsForeign(ffi::AnyView value) {
  return value.type_index() >= kTVMFFIDynObjectBegin && !kv_cache::PagedCacheOf(value);
}

// A function's own error keeps its name.
[[noreturn]] void Rethrow() {
  try {
    throw;
  } catch (const ffi::Error&) {
    throw;
  } catch (...) {
    adapter::RethrowFrom(kName);
  }
}

void RunAsGraph(ffi::PackedArgs args, ffi::Any*) {
  const ffi::AnyView *begin = args.data(), *end = begin + args.size();
  if (begin == end || !IsFunction(*begin))
    adapter::Raise("TypeError", kName, "expected functions, each followed by its arguments");
  const auto call_each = [&] {
    for (const ffi::AnyView *call = begin, *next; call != end; call = next) {
      next = std::find_if(call + 1, end, IsFunction);
      ffi::Any unused;
      call->cast<ffi::Function>().CallPacked(call + 1, next - call - 1, &unused);
    }
  };
  try {
    std::any_of(begin, end, IsForeign) ? call_each() : ops::RunAsGraph(call_each);
  } catch (...) {
    // A layer that was held back may never have been launched.
    for (const ffi::AnyView* value = begin; value + 1 < end; ++value) {
      if (auto* cache = kv_cache::PagedCacheOf(*value))
        cache->Revoke(value[1].as<int64_t>().value_or(-1));
    }
    Rethrow();
  }
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal("ropewalk.run_as_graph", "(function, *arguments, ...)",
                          ffi::Function::FromPacked(RunAsGraph));
}

}  // namespace
}  // namespace ropewalk
