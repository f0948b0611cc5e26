// Finds the state behind a cache object. TVM's object has no place to keep it.
#pragma once

#include <tvm/ffi/any.h>

#include <memory>
#include <string_view>

#include "tvm_wrapper/cache/cache_state.h"

namespace ropewalk::cache {

// Neither keeps the cache alive.
void Remember(const tvm::ffi::ObjectRef& cache, const std::shared_ptr<CacheState>& state);

// Throws a TypeError that names `function` for anything but a cache that ropewalk created.
std::shared_ptr<CacheState> StateOf(std::string_view function, tvm::ffi::AnyView cache);

}  // namespace ropewalk::cache
