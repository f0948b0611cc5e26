// DLPack views of host memory, for calling PackedFuncs.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <string>
#include <vector>

namespace ropewalk::testing {

inline constexpr DLDataType kF32{kDLFloat, 32, 1};
inline constexpr DLDataType kF16{kDLFloat, 16, 1};
inline constexpr DLDataType kFp8{kDLFloat8_e4m3fn, 8, 1};
inline constexpr DLDataType kI32{kDLInt, 32, 1};
inline constexpr DLDataType kI64{kDLInt, 64, 1};

struct TestTensor {
  void* data;
  DLDataType dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides = {};  // empty for dense
  uint64_t byte_offset = 0;
  DLDevice device = {kDLCPU, 0};
  mutable DLTensor lent = {};

  TestTensor At(uint64_t offset) const { return {data, dtype, shape, strides, offset, device}; }
  TestTensor On(DLDevice other) const { return {data, dtype, shape, strides, byte_offset, other}; }
};

inline DLTensor* Argument(const TestTensor& t) {
  t.lent = {t.data,
            t.device,
            static_cast<int32_t>(t.shape.size()),
            t.dtype,
            const_cast<int64_t*>(t.shape.data()),
            t.strides.empty() ? nullptr : const_cast<int64_t*>(t.strides.data()),
            t.byte_offset};
  return &t.lent;
}

template <class T>
const T& Argument(const T& value) {
  return value;
}

// "ok", or the error as "Kind: message".
template <class... Values>
std::string Outcome(const tvm::ffi::Function& function, const Values&... values) {
  try {
    function(Argument(values)...);
  } catch (const tvm::ffi::Error& error) {
    return error.kind() + ": " + error.message();
  }
  return "ok";
}

}  // namespace ropewalk::testing
