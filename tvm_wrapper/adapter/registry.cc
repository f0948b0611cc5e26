#include "tvm_wrapper/adapter/registry.h"

#include <tvm/ffi/extra/json.h>

#include "tvm_wrapper/json_text.h"

namespace ropewalk::adapter {

namespace ffi = tvm::ffi;

void RegisterGlobal(std::string_view name, std::string_view signature, ffi::Function function) {
  if (ffi::Function::GetGlobal(name)) return;
  const ffi::String text(signature.data(), signature.size());
  const ffi::String metadata = JsonText(ffi::json::Object{{"signature", text}});
  TVMFFIMethodInfo info{};
  info.name = {name.data(), name.size()};
  info.doc = {signature.data(), signature.size()};
  info.metadata = {metadata.data(), metadata.size()};
  info.method = ffi::AnyView(function).CopyToTVMFFIAny();
  TVM_FFI_CHECK_SAFE_CALL(TVMFFIFunctionSetGlobalFromMethodInfo(&info, 0));
}

}  // namespace ropewalk::adapter
