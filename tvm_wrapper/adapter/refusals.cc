#include "tvm_wrapper/adapter/refusals.h"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>

#include <sstream>

#include "ropewalk/core/limits.h"

namespace ropewalk::adapter {
namespace {

namespace ffi = tvm::ffi;

template <class... Parts>
std::string Join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

std::string List(const int64_t* values, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += Join(i ? ", " : "", values[i]);
  return text + "]";
}

std::string ShapeOf(const DLTensor& tensor) { return List(tensor.shape, tensor.ndim); }

std::string DTypeOf(const DLTensor& tensor) {
  try {
    return ffi::DLDataTypeToString(tensor.dtype);
  } catch (const ffi::Error&) {
    return Join("code ", int{tensor.dtype.code}, " of ", int{tensor.dtype.bits}, " bits");
  }
}

std::string DeviceOf(const DLTensor& tensor) {
  const int type = tensor.device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return "cpu";
  if (type == kDLCUDA) return Join("cuda:", tensor.device.device_id);
  return Join("DLPack device type ", type);
}

std::string Describe(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIInt:
      return Join("the int ", value.v_int64);
    case kTVMFFIFloat:
      return Join("the float ", value.v_float64);
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr:
      return "a str";
    case kTVMFFITensor:
    case kTVMFFIDLTensorPtr:
      return "a tensor";
    default:
      return Join("of type ", ffi::TypeIndexToTypeKey(value.type_index));
  }
}

std::string Shapes(const Parameter& parameter) {
  std::string text;
  for (int i = 0; i < parameter.num_shapes; ++i) {
    text += Join(i ? " or " : "", parameter.shapes[i].text);
  }
  return text;
}

template <class... Parts>
[[noreturn]] void Refuse(const Refusal& refusal, const char* kind, const Parts&... parts) {
  const Signature& signature = refusal.signature;
  Raise(kind, signature.function, Join(signature.parameters[refusal.index].name, parts...));
}

}  // namespace

const DLTensor* TensorOf(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  return value.type_index == kTVMFFIDLTensorPtr ? static_cast<DLTensor*>(value.v_ptr) : nullptr;
}

void Raise(const char* kind, std::string_view function, const std::string& message) {
  throw ffi::Error(kind, Join("ropewalk.", function, ": ", message), "");
}

void Refusal::Count(size_t count) const {
  std::string names;
  for (int i = 0; i < signature.num_parameters; ++i) {
    names += Join(i ? ", " : "", signature.parameters[i].name);
  }
  const std::string least =
      signature.num_required < signature.num_parameters ? Join(signature.num_required, " to ") : "";
  Raise("TypeError", signature.function,
        Join("got ", count, " arguments, expected ", least, signature.num_parameters, " (", names,
             ")"));
}

void Refusal::Type() const {
  constexpr const char* kScalars[] = {"an int", "a float", "a bool", "a str", "anything"};
  const Parameter& parameter = signature.parameters[index];
  const std::string expected = parameter.IsTensor() ? Join("a tensor ", Shapes(parameter))
                                                    : kScalars[static_cast<int>(parameter.kind)];
  Refuse(*this, "TypeError", " is ", Describe(values[index]), ", expected ", expected,
         parameter.optional ? " or None" : "");
}

void Refusal::Value(const char* expected) const {
  const TVMFFIAny& value = values[index];
  const std::string text =
      value.type_index == kTVMFFIFloat ? Join(value.v_float64) : Join(value.v_int64);
  Refuse(*this, "ValueError", " is ", text, ", expected ", expected);
}

void Refusal::DType(const char* expected, int like) const {
  const std::string match = like < 0 ? ""
                                     : Join(DTypeOf(*TensorOf(values[like])), " (that of ",
                                            signature.parameters[like].name, ")");
  Refuse(*this, "TypeError", " has dtype ", DTypeOf(*TensorOf(values[index])), ", expected ", match,
         expected);
}

void Refusal::Device(int like) const {
  const std::string expected = like < 0 ? "cpu or cuda"
                                        : Join(DeviceOf(*TensorOf(values[like])), " (that of ",
                                               signature.parameters[like].name, ")");
  Refuse(*this, "ValueError", " is on device ", DeviceOf(*TensorOf(values[index])), ", expected ",
         expected);
}

void Refusal::Rank() const {
  const DLTensor& tensor = *TensorOf(values[index]);
  Refuse(*this, "ValueError", " has rank ", tensor.ndim, " and shape ", ShapeOf(tensor),
         ", expected ", Shapes(signature.parameters[index]));
}

void Refusal::Sizes(const Shape& shape, int axis, const int32_t* sizes,
                    const int8_t* sources) const {
  std::string known;
  const Dimension& dimension = shape.dimensions[axis];
  for (int i = 0; i < dimension.num_terms; ++i) {
    for (const int name : dimension.terms[i].names) {
      if (name < 0 || sizes[name] < 0) continue;
      const std::string_view source = signature.parameters[sources[name]].name;
      known += Join(known.empty() ? " with " : " and ", signature.names[name], " = ", sizes[name]);
      if (source != signature.names[name]) known += Join(" (from ", source, ")");
    }
  }
  Refuse(*this, "ValueError", " has shape ", ShapeOf(*TensorOf(values[index])), ", expected ",
         shape.text, known);
}

void Refusal::TooLarge() const {
  Refuse(*this, "ValueError", " has shape ", ShapeOf(*TensorOf(values[index])),
         ", expected sizes within the limit of ", kMaxCount);
}

void Refusal::Strides(const char* expected) const {
  const DLTensor& tensor = *TensorOf(values[index]);
  const std::string strides =
      tensor.strides ? " and strides " + List(tensor.strides, tensor.ndim) : "";
  Refuse(*this, "ValueError", " has shape ", ShapeOf(tensor), strides, ", expected ", expected);
}

void Refusal::Address() const {
  const DLTensor& tensor = *TensorOf(values[index]);
  if (!tensor.data) Refuse(*this, "ValueError", " has a null address, expected memory");
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  Refuse(*this, "ValueError", " starts at address ", reinterpret_cast<void*>(address),
         ", expected one aligned to ", tensor.dtype.bits / 8, " bytes");
}

void Refusal::Overlap(int other, ropewalk::Overlap overlap) const {
  const bool may_equal = signature.parameters[index].may_equal >> other & 1;
  const char* how = overlap == ropewalk::Overlap::kIdentical ? " overlaps the whole of "
                    : overlap == ropewalk::Overlap::kPartial ? " partly overlaps "
                                                             : " has strides that may overlap ";
  Refuse(*this, "ValueError", how, signature.parameters[other].name, ", expected ",
         may_equal ? "either the very same view or " : "",
         "no memory in common, since it is written");
}

}  // namespace ropewalk::adapter
