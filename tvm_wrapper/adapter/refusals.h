// The errors of the matcher. They are apart from it so that no text is built for a good call.
#pragma once

#include <tvm/ffi/any.h>

#include <string>

#include "tvm_wrapper/adapter/signature.h"

namespace ropewalk::adapter {

const DLTensor* TensorOf(const TVMFFIAny& value);  // null for anything else

// Refuses one argument of a call.
struct Refusal {
  const Signature& signature;
  const TVMFFIAny* values;
  int index;

  [[noreturn, gnu::cold]] void Count(size_t count) const;
  [[noreturn, gnu::cold]] void Type() const;
  [[noreturn, gnu::cold]] void Value(const char* expected) const;
  [[noreturn, gnu::cold]] void DType(const char* expected, int like = -1) const;
  [[noreturn, gnu::cold]] void Device(int like) const;
  [[noreturn, gnu::cold]] void Rank() const;
  // `sources` holds the parameter that set each name's size, or -1.
  [[noreturn, gnu::cold]] void Sizes(const Shape& shape, int axis, const int32_t* sizes,
                                     const int8_t* sources) const;
  [[noreturn, gnu::cold]] void TooLarge() const;
  [[noreturn, gnu::cold]] void Strides(const char* expected) const;
  [[noreturn, gnu::cold]] void Address() const;
  [[noreturn, gnu::cold]] void Overlap(int other, ropewalk::Overlap overlap) const;
};

[[noreturn]] void Raise(const char* kind, std::string_view function, const std::string& message);

}  // namespace ropewalk::adapter
