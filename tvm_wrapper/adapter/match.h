// Checks the arguments of a call against a signature.
#pragma once

#include <tvm/ffi/any.h>

#include <span>

#include "ropewalk/ops/device.h"
#include "tvm_wrapper/adapter/layout.h"
#include "tvm_wrapper/adapter/signature.h"

namespace ropewalk::adapter {

struct Arguments {
  TVMFFIAny values[kMaxParameters];  // None for those that the call left out
  Layout layouts[kMaxParameters];    // set for tensor parameters only
  int32_t sizes[kMaxNames];          // -1 for a name that only absent tensors show
  ops::Device device;                // of the tensors, with TVM's current stream
  bool in_place;                     // some output is identical to an input that it may be
};

// Throws a TypeError or ValueError that names the function and the argument.
void Match(const Signature& signature, std::span<const tvm::ffi::AnyView> values,
           Arguments& arguments);

// Call in a catch block. Turns std::invalid_argument into a ValueError, and other standard
// exceptions into a RuntimeError or MemoryError, with the function's name in front.
[[noreturn]] void RethrowFrom(std::string_view function);

}  // namespace ropewalk::adapter
