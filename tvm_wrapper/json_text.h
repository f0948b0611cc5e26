// JSON from a caller, and for one.
#pragma once

#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <string_view>

namespace ropewalk {

// tvm-ffi's parser. On failure it sets `problem`.
inline tvm::ffi::Any ParseJson(std::string_view text, tvm::ffi::String* problem) {
  // The parser recurses without a limit, so deep nesting would overflow the stack. The number of
  // opening brackets bounds the depth.
  constexpr int kMaxBrackets = 2048;
  if (std::ranges::count_if(text, [](char c) { return c == '[' || c == '{'; }) > kMaxBrackets) {
    *problem = "it has too many arrays and objects";
    return nullptr;
  }
  return tvm::ffi::json::Parse(tvm::ffi::String(text.data(), text.size()), problem);
}

// Not json::Stringify, whose C++ symbol differs between the releases of tvm-ffi that we load under.
inline tvm::ffi::String JsonText(const tvm::ffi::Any& value) {
  const auto stringify = tvm::ffi::Function::GetGlobalRequired("ffi.json.Stringify");
  return stringify(value, /*indent=*/nullptr).cast<tvm::ffi::String>();
}

}  // namespace ropewalk
