#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk::adapter::detail {

std::string_view StringOf(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFINone) return {};
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) return {value.v_bytes, value.small_str_len};
  const TVMFFIByteArray& bytes = *TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return {bytes.data, bytes.size};
}

}  // namespace ropewalk::adapter::detail
