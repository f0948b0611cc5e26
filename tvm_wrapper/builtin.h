// TVM's runtime, reached through its global functions, since the library does not link it.
#pragma once

#include <tvm/ffi/function.h>

#include <stdexcept>
#include <string>

namespace ropewalk {

inline tvm::ffi::Function TvmFunction(const std::string& name) {
  if (auto function = tvm::ffi::Function::GetGlobal(name)) return *std::move(function);
  throw std::runtime_error("TVM's runtime is not loaded: there is no function " + name);
}

inline tvm::ffi::Function Builtin(const std::string& name) {
  return TvmFunction("vm.builtin." + name);
}

}  // namespace ropewalk
