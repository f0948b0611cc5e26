// The cache as TVM's `vm.builtin.*` functions see it.
#pragma once

#include <tvm/ffi/any.h>

#include "tvm_wrapper/adapter/match.h"
#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/kv_cache/paged_cache.h"

namespace ropewalk::kv_cache {

// The virtual methods of AttentionKVCacheObj, which is private to TVM and changes between releases.
enum class Interface { kUnknown, kUpTo026, k027 };

// By the builtins that are registered. A wrong guess would call the wrong method without an error.
Interface RecognizeInterface();

tvm::ffi::ObjectRef MakeCacheObject(Interface interface, Settings settings, DType dtype,
                                    ops::Device device);

// Null for anything but such an object.
PagedCache* PagedCacheOf(tvm::ffi::AnyView object);

// Call in a catch block. A refusal becomes a CacheError: in Python both a ValueError and, as TVM's
// are, a RuntimeError.
[[noreturn]] void RethrowAsCacheError(const char* name);

// Runs an operation, and puts its name before any error.
template <class Body>
auto Named(const char* name, Body body) {
  try {
    return body();
  } catch (...) {
    RethrowAsCacheError(name);
  }
}

}  // namespace ropewalk::kv_cache
