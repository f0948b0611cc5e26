#include "tvm_wrapper/adapter/match.h"

#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "ropewalk/core/limits.h"
#include "tvm_wrapper/adapter/refusals.h"

namespace ropewalk::adapter {
namespace {

// Keeps every sum of offsets far inside 64 bits.
constexpr int64_t kMaxAxisBytes = int64_t{1} << 56;

// Empty tensors often have null data, which the kernels would take for absent.
alignas(256) char empty_tensor[256];

struct ByteRange {
  int64_t begin;
  int64_t end;
};

bool Is(DLDataType type, DLDataTypeCode code, int bits) {
  return type.code == code && type.bits == bits && type.lanes == 1;
}

bool ReadDType(DLDataType type, DType& dtype) {
  if (Is(type, kDLFloat, 16)) return dtype = DType::kFloat16, true;
  if (Is(type, kDLFloat, 32)) return dtype = DType::kFloat32, true;
  if (Is(type, kDLBfloat, 16)) return dtype = DType::kBFloat16, true;
  if (Is(type, kDLFloat8_e4m3fn, 8)) return dtype = DType::kFloat8E4M3, true;
  if (Is(type, kDLFloat8_e5m2, 8)) return dtype = DType::kFloat8E5M2, true;
  return false;
}

Footprint FootprintOf(const Layout& layout) {
  return {layout.data, layout.element_bytes, layout.rank, layout.sizes, layout.strides};
}

// Calls `visit` with the index of each set bit.
template <class Visit>
void ForEach(uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(std::countr_zero(bits));
}

class Matcher {
 public:
  Matcher(const Signature& signature, Arguments& arguments)
      : signature_(signature), arguments_(arguments) {
    std::fill_n(arguments.sizes, kMaxNames, -1);
  }

  void Run() {
    for (int i = 0; i < signature_.num_parameters; ++i) {
      signature_.parameters[i].IsTensor() ? FindTensor(i) : CheckScalar(i);
    }
    ForEach(present_, [this](int i) {
      CheckDevice(i);
      CheckDType(i);
      MatchNames(i);
      ReadMemory(i);
    });
    ForEach(derived_dtypes_, [this](int i) { CheckDerivedDType(i); });
    // A formula of two unknown names waits for the tensors that tell one of them.
    ForEach(with_formulas_, [this](int i) {
      if (IsSolvable(*shapes_[i])) MatchFormulas(i);
    });
    ForEach(with_formulas_, [this](int i) { MatchFormulas(i); });
    arguments_.in_place = false;
    ForEach(written_, [this](int i) { CheckOverlap(i); });
    ops::Device& device = arguments_.device;
    device.stream = device.is_cuda ? TVMFFIEnvGetStream(kDLCUDA, device.id) : nullptr;
  }

 private:
  Refusal Refuse(int i) const { return {signature_, arguments_.values, i}; }

  void CheckScalar(int i) {
    const Parameter& parameter = signature_.parameters[i];
    const TVMFFIAny& value = arguments_.values[i];
    const int type = value.type_index;
    if (parameter.kind == Kind::kAny || (type == kTVMFFINone && parameter.optional)) return;
    if (parameter.kind == Kind::kStr) {
      if (type != kTVMFFIRawStr && type != kTVMFFISmallStr && type != kTVMFFIStr) Refuse(i).Type();
      return;
    }
    if (parameter.kind == Kind::kFloat && type == kTVMFFIFloat) {
      if (!std::isfinite(value.v_float64)) Refuse(i).Value("a finite number");
      return;
    }
    // TVM passes flags as ints, and some callers pass ints as bools.
    if (type != kTVMFFIInt && (type != kTVMFFIBool || parameter.kind == Kind::kFloat)) {
      Refuse(i).Type();
    }
    if (parameter.kind == Kind::kBool && value.v_int64 != 0 && value.v_int64 != 1) {
      Refuse(i).Value("a bool, 0 or 1");
    }
    if (parameter.dimension_name < 0) return;
    if (value.v_int64 < 1 || value.v_int64 > kMaxCount) Refuse(i).Value("a size from 1 to 2^30");
    SetSize(parameter.dimension_name, value.v_int64, i);
  }

  void FindTensor(int i) {
    const Parameter& parameter = signature_.parameters[i];
    tensors_[i] = TensorOf(arguments_.values[i]);
    if (tensors_[i]) {
      present_ |= 1u << i;
      written_ |= uint32_t{parameter.written} << i;
      return;
    }
    if (!parameter.optional || arguments_.values[i].type_index != kTVMFFINone) Refuse(i).Type();
    arguments_.layouts[i] = {};
  }

  void CheckDevice(int i) {
    const DLDevice device = tensors_[i]->device;
    const bool is_cuda = device.device_type == kDLCUDA;
    if (!is_cuda && device.device_type != kDLCPU && device.device_type != kDLCUDAHost) {
      Refuse(i).Device(-1);
    }
    const int id = is_cuda ? device.device_id : 0;
    if (id < 0) Refuse(i).Device(-1);
    const int first = std::countr_zero(present_);
    if (i == first) arguments_.device = {is_cuda, id};
    if (is_cuda != arguments_.device.is_cuda || id != arguments_.device.id) Refuse(i).Device(first);
  }

  void CheckDType(int i) {
    const DLDataType type = tensors_[i]->dtype;
    Layout& layout = arguments_.layouts[i];
    layout.element_bytes = type.bits / 8;
    layout.dtype = DType::kFloat32;
    switch (signature_.parameters[i].kind) {
      case Kind::kIndex:
        if (!Is(type, kDLInt, 32) && !Is(type, kDLInt, 64)) Refuse(i).DType("int32 or int64");
        return;
      case Kind::kFloat32:
        if (!Is(type, kDLFloat, 32)) Refuse(i).DType("float32");
        return;
      case Kind::kReal:
        return CheckRealDType(i, first_real_);
      case Kind::kWeights:
        return CheckRealDType(i, first_weights_);
      default:
        if (signature_.parameters[i].kind == Kind::kMask && Is(type, kDLBool, 8)) return;
        if (!ReadDType(type, layout.dtype)) RefuseDerivedDType(i);
        derived_dtypes_ |= 1u << i;
    }
  }

  // `first` is the tensor that chose the type, or -1.
  void CheckRealDType(int i, int& first) {
    DType& dtype = arguments_.layouts[i].dtype;
    const bool is_real = ReadDType(tensors_[i]->dtype, dtype) && !IsFp8(dtype);
    if (first < 0) {
      if (!is_real) Refuse(i).DType("float16, bfloat16 or float32");
      first = i;
    }
    if (!is_real || dtype != DTypeOf(first)) Refuse(i).DType("", first);
  }

  DType DTypeOf(int i) const { return arguments_.layouts[i].dtype; }

  [[noreturn]] void RefuseDerivedDType(int i) const {
    if (first_real_ < 0) Refuse(i).DType("float16, bfloat16, float32 or FP8");
    const bool stored = signature_.parameters[i].kind == Kind::kStored;
    const bool wide = DTypeOf(first_real_) == DType::kFloat32;
    if (signature_.parameters[i].kind == Kind::kMask) {
      Refuse(i).DType(wide ? " or bool" : ", float32 or bool", first_real_);
    }
    if (stored) Refuse(i).DType(" or float8_e4m3fn or float8_e5m2", first_real_);
    Refuse(i).DType(wide ? "" : " or float32", first_real_);
  }

  void CheckDerivedDType(int i) {
    const bool stored = signature_.parameters[i].kind == Kind::kStored;
    const bool is_other = stored ? IsFp8(DTypeOf(i)) : DTypeOf(i) == DType::kFloat32;
    if (first_real_ >= 0 && DTypeOf(i) != DTypeOf(first_real_) && !is_other) {
      RefuseDerivedDType(i);
    }
    if (!stored) return;
    if (first_stored_ < 0) first_stored_ = i;
    if (DTypeOf(i) != DTypeOf(first_stored_)) Refuse(i).DType("", first_stored_);
  }

  void SetSize(int name, int64_t size, int source) {
    arguments_.sizes[name] = static_cast<int32_t>(size);
    sources_[name] = static_cast<int8_t>(source);
  }

  [[noreturn]] void RefuseSizes(int i, int axis) const {
    Refuse(i).Sizes(*shapes_[i], axis, arguments_.sizes, sources_);
  }

  // The dimensions that are a bare name. Formulas wait until all of these are known.
  void MatchNames(int i) {
    const Parameter& parameter = signature_.parameters[i];
    const DLTensor& tensor = *tensors_[i];
    const Shape* shape = parameter.shapes;
    while (shape->rank != tensor.ndim) {
      if (++shape == parameter.shapes + parameter.num_shapes) Refuse(i).Rank();
    }
    shapes_[i] = shape;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      const int64_t size = tensor.shape[axis];
      if (size < 0 || size > kMaxCount) Refuse(i).TooLarge();
      const Dimension& dimension = shape->dimensions[axis];
      if (!dimension.IsName()) {
        with_formulas_ |= 1u << i;
        continue;
      }
      const int name = dimension.terms[0].names[0];
      if (arguments_.sizes[name] < 0) SetSize(name, size, i);
      if (arguments_.sizes[name] != size) RefuseSizes(i, axis);
    }
  }

  bool IsSolvable(const Shape& shape) const {
    int unknowns = 0;
    ForEach(shape.formula_names, [&](int name) { unknowns += arguments_.sizes[name] < 0; });
    return unknowns <= 1;
  }

  // Solves `dimension = size` for the one name that may still be unknown.
  bool Solve(const Dimension& dimension, int64_t size, int source) {
    int unknown = -1;
    int64_t slope = 0;
    for (int t = 0; t < dimension.num_terms; ++t) {
      int64_t product = dimension.terms[t].factor;
      bool known = true;
      for (const int name : dimension.terms[t].names) {
        if (name < 0) continue;
        if (arguments_.sizes[name] >= 0) {
          product *= arguments_.sizes[name];
          continue;
        }
        if (unknown >= 0) return false;
        unknown = name;
        known = false;
      }
      known ? size -= product : slope = product;
    }
    if (size < 0 || (slope > 1 ? size % slope != 0 : slope == 0 && size != 0)) return false;
    if (unknown >= 0) SetSize(unknown, slope > 1 ? size / slope : size, source);
    return true;
  }

  void MatchFormulas(int i) {
    with_formulas_ &= ~(1u << i);
    const Shape& shape = *shapes_[i];
    Layout& layout = arguments_.layouts[i];
    for (int axis = shape.rank - 1; axis >= 0; --axis) {
      const Dimension& dimension = shape.dimensions[axis];
      if (dimension.IsName()) continue;
      if (!Solve(dimension, layout.sizes[axis], i)) RefuseSizes(i, axis);
      if (!dimension.IsTwoAxes()) continue;
      for (int later = layout.rank++; later > axis; --later) {
        layout.sizes[later] = layout.sizes[later - 1];
        layout.strides[later] = layout.strides[later - 1];
      }
      layout.sizes[axis] = arguments_.sizes[dimension.terms[0].names[0]];
      layout.sizes[axis + 1] = arguments_.sizes[dimension.terms[0].names[1]];
      layout.strides[axis] *= layout.sizes[axis + 1];
    }
  }

  void ReadMemory(int i) {
    const DLTensor& tensor = *tensors_[i];
    Layout& layout = arguments_.layouts[i];
    const int rank = layout.rank = tensor.ndim;
    const bool empty = std::find(tensor.shape, tensor.shape + rank, 0) != tensor.shape + rank;
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
    ByteRange range{0, layout.element_bytes};
    int64_t dense = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t size = layout.sizes[axis] = tensor.shape[axis];
      const bool given = tensor.strides && size > 1 && !empty;
      const int64_t stride = layout.strides[axis] = given ? tensor.strides[axis] : dense;
      int64_t bytes;
      if (__builtin_mul_overflow(stride, size * layout.element_bytes, &bytes) ||
          bytes > kMaxAxisBytes || bytes < -kMaxAxisBytes ||
          __builtin_mul_overflow(dense, size, &dense)) {
        Refuse(i).Strides("a tensor that fits in memory");
      }
      (bytes < 0 ? range.begin : range.end) += bytes - stride * layout.element_bytes * (size > 0);
    }
    if (empty) {
      layout.data = empty_tensor;
      ranges_[i] = {0, 0};
      return;
    }
    const Kind kind = signature_.parameters[i].kind;
    const bool holds_features = kind != Kind::kIndex && (kind != Kind::kFloat32 || rank == 1);
    if (holds_features && layout.strides[rank - 1] != 1) {
      Refuse(i).Strides("a contiguous last dimension (stride 1)");
    }
    if (!tensor.data || (address & (layout.element_bytes - 1))) Refuse(i).Address();
    layout.data = reinterpret_cast<void*>(address);
    ranges_[i] = {static_cast<int64_t>(address + range.begin),
                  static_cast<int64_t>(address + range.end)};
  }

  void CheckOverlap(int i) {
    const Footprint output = FootprintOf(arguments_.layouts[i]);
    if (CompareWithItself(output) != Overlap::kDisjoint) {
      Refuse(i).Strides("no overlap between its own elements, since it is written");
    }
    // A pair of outputs is met once, from the later one.
    const uint32_t others = present_ & ~(written_ >> i << i);
    ForEach(others, [&](int other) {
      if (ranges_[i].end <= ranges_[other].begin || ranges_[other].end <= ranges_[i].begin) return;
      const Overlap overlap = Compare(output, FootprintOf(arguments_.layouts[other]));
      if (overlap == Overlap::kDisjoint) return;
      const bool may_equal = signature_.parameters[i].may_equal >> other & 1;
      if (overlap != Overlap::kIdentical || !may_equal) Refuse(i).Overlap(other, overlap);
      arguments_.in_place = true;
    });
  }

  const Signature& signature_;
  Arguments& arguments_;
  // One bit for each parameter.
  uint32_t present_ = 0;
  uint32_t written_ = 0;
  uint32_t with_formulas_ = 0;
  uint32_t derived_dtypes_ = 0;
  int first_real_ = -1;
  int first_weights_ = -1;
  int first_stored_ = -1;
  const DLTensor* tensors_[kMaxParameters];
  const Shape* shapes_[kMaxParameters];
  ByteRange ranges_[kMaxParameters];
  int8_t sources_[kMaxNames];
};

}  // namespace

void Match(const Signature& signature, std::span<const tvm::ffi::AnyView> values,
           Arguments& arguments) {
  const auto count = std::ssize(values);
  if (count < signature.num_required || count > signature.num_parameters) {
    Refusal{signature, arguments.values, 0}.Count(count);
  }
  std::copy_n(reinterpret_cast<const TVMFFIAny*>(values.data()), count, arguments.values);
  std::fill(arguments.values + count, arguments.values + signature.num_parameters, TVMFFIAny{});
  Matcher(signature, arguments).Run();
}

void RethrowFrom(std::string_view function) {
  try {
    throw;
  } catch (const tvm::ffi::Error& error) {
    // A refusal from a function that this one called goes by the name that the user knows.
    const std::string message = error.message();
    const size_t colon = message.find(": ");
    if (!message.starts_with("ropewalk.") || colon == std::string::npos) throw;
    Raise(error.kind().c_str(), function, message.substr(colon + 2));
  } catch (const std::invalid_argument& error) {
    Raise("ValueError", function, error.what());
  } catch (const std::bad_alloc&) {
    Raise("MemoryError", function, "out of host memory");
  } catch (const std::exception& error) {
    Raise("RuntimeError", function, error.what());
  }
}

}  // namespace ropewalk::adapter
