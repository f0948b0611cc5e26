// What Python's KVCache asks of a cache beyond TVM's builtins.
#pragma once

#include <tvm/ffi/extra/json.h>

#include "ropewalk/ops/device.h"
#include "tvm_wrapper/kv_cache/settings.h"

namespace ropewalk::kv_cache {

tvm::ffi::json::Object Describe(const Settings& settings, const ops::Device& device);

}  // namespace ropewalk::kv_cache
