// JSON from a caller.
#pragma once

#include <tvm/ffi/extra/json.h>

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

}  // namespace ropewalk
