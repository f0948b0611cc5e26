// ropewalk._replace_global, for the switch. tvm-ffi's own override drops a function's metadata.
#include "tvm_wrapper/adapter/registry.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;

void Replace(ffi::String name, ffi::Function function, ffi::String metadata) {
  TVMFFIMethodInfo info{};
  info.name = {name.data(), name.size()};
  info.metadata = {metadata.data(), metadata.size()};
  info.method = ffi::AnyView(function).CopyToTVMFFIAny();
  TVM_FFI_CHECK_SAFE_CALL(TVMFFIFunctionSetGlobalFromMethodInfo(&info, /*allow_override=*/1));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal("ropewalk._replace_global",
                          "(name: str, function: Function, metadata: str)",
                          ffi::Function::FromTyped(Replace));
}

}  // namespace
}  // namespace ropewalk
