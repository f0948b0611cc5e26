// ropewalk.info: the build and the devices, as JSON.
#include <tvm/ffi/extra/json.h>

#include "ropewalk/ops/build_info.h"
#include "tvm_wrapper/adapter/registry.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;

ffi::String Info() { return ffi::json::Stringify(ffi::json::Object{{"version", ops::Version()}}); }

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal("ropewalk.info", "() -> str", ffi::Function::FromTyped(Info));
}

}  // namespace
}  // namespace ropewalk
