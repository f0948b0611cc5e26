// JSON from a caller.
#pragma once

#include <tvm/ffi/extra/json.h>

#include <string_view>

namespace ropewalk {

// Like tvm-ffi's parser, which recurses without a limit: deep nesting would overflow the stack.
// On failure it sets `problem`.
inline tvm::ffi::Any ParseJson(std::string_view text, tvm::ffi::String* problem) {
  constexpr int kMaxDepth = 32;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      *problem = "it is nested too deeply";
      return nullptr;
    }
  }
  return tvm::ffi::json::Parse(tvm::ffi::String(text.data(), text.size()), problem);
}

}  // namespace ropewalk
