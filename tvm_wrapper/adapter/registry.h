// TVM's table of global functions.
#pragma once

#include <tvm/ffi/function.h>

#include <string_view>

namespace ropewalk::adapter {

// Registers `function` under the full name `name`. If a second copy of the library is loaded, the
// first copy's functions stay. `signature` is what docs/global-functions.md must show.
void RegisterGlobal(std::string_view name, std::string_view signature, tvm::ffi::Function function);

}  // namespace ropewalk::adapter
