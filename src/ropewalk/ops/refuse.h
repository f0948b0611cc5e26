// Bad input.
#pragma once

#include <sstream>
#include <stdexcept>

namespace ropewalk::ops {

// Throws the parts, joined, as std::invalid_argument. Kept out of line, away from good calls.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw std::invalid_argument(text.str());
}

}  // namespace ropewalk::ops
