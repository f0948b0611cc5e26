// Turns a kernel's entry point into a PackedFunc. The entry takes a Call and then one parameter for
// each in the signature, of exactly this type, or it does not compile:
//
//   real, stored, table   const void* __restrict__; void* __restrict__ if `mut`; null for None
//   weights, mask         likewise; bools have elements of one byte
//   float32               const float* __restrict__; float* __restrict__ if `mut`
//   index                 Indices, or const Layout& where rank 2 is admitted
//   int, float, bool      int64_t, double, bool; in a std::optional with `?`
//   str, any              std::string_view (empty for None), tvm::ffi::AnyView
//
// The entry is called only when nothing written shares memory with another argument, which is what
// `__restrict__` promises. A signature with `=` needs a second entry without that qualifier.
#pragma once

#include <tvm/ffi/function.h>

#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "tvm_wrapper/adapter/match.h"
#include "tvm_wrapper/adapter/registry.h"

namespace ropewalk::adapter {

// Lets one template spell both entries of a function.
enum class Aliasing : bool { kDisjoint, kInPlace };
template <class T, Aliasing kAliasing>
using Pointer = std::conditional_t<kAliasing == Aliasing::kDisjoint, T* __restrict__, T*>;

// What an entry knows besides its pointers. A name that the signature lacks does not compile.
template <const Signature& kSignature>
class Call {
 public:
  struct TensorName {
    consteval TensorName(const char* name) : index(kSignature.FindParameter(name)) {
      if (index < 0 || !kSignature.parameters[index].IsTensor()) SignatureError("no such tensor");
    }
    int index;
  };
  struct DimensionName {
    consteval DimensionName(const char* name) : index(kSignature.FindName(name)) {
      if (index < 0) SignatureError("no such dimension");
    }
    int index;
  };

  explicit Call(const Arguments& arguments) : arguments_(arguments) {}

  const Layout& operator[](TensorName name) const { return arguments_.layouts[name.index]; }
  // 0 for a dimension of absent tensors only.
  int32_t Size(DimensionName name) const { return Max(arguments_.sizes[name.index], 0); }
  const ops::Device& device() const { return arguments_.device; }

  // Keeps a tensor's memory alive past the call. Null if the caller only lent a DLTensor.
  tvm::ffi::Any Hold(TensorName name) const {
    const TVMFFIAny& value = arguments_.values[name.index];
    if (value.type_index != kTVMFFITensor) return nullptr;
    return tvm::ffi::AnyView::CopyFromTVMFFIAny(value);
  }

 private:
  const Arguments& arguments_;
};

namespace detail {

std::string_view StringOf(const TVMFFIAny& value);

template <Kind kKind>
auto ScalarOf(const TVMFFIAny& value) {
  if constexpr (kKind == Kind::kInt) {
    return int64_t{value.v_int64};
  } else if constexpr (kKind == Kind::kBool) {
    return value.v_int64 != 0;
  } else {
    return value.type_index == kTVMFFIFloat ? value.v_float64 : static_cast<double>(value.v_int64);
  }
}

template <Kind kKind, bool kWritten>
auto PointerOf(const Layout& layout) {
  using Element = std::conditional_t<kKind == Kind::kFloat32, float, void>;
  return static_cast<std::conditional_t<kWritten, Element, const Element>*>(layout.data);
}

template <const Signature& kSignature, size_t kIndex>
decltype(auto) Unpack(const Arguments& arguments) {
  constexpr Parameter kParameter = kSignature.parameters[kIndex];
  const TVMFFIAny& value = arguments.values[kIndex];
  const Layout& layout = arguments.layouts[kIndex];
  if constexpr (kParameter.kind == Kind::kIndex) {
    if constexpr (kParameter.num_shapes == 1 && kParameter.shapes[0].rank == 1) {
      return layout.Row(0);
    } else {
      return layout;
    }
  } else if constexpr (kParameter.IsTensor()) {
    return PointerOf<kParameter.kind, kParameter.written>(layout);
  } else if constexpr (kParameter.kind == Kind::kAny) {
    return tvm::ffi::AnyView::CopyFromTVMFFIAny(value);
  } else if constexpr (kParameter.kind == Kind::kStr) {
    return StringOf(value);
  } else if constexpr (kParameter.optional) {
    const std::optional scalar = ScalarOf<kParameter.kind>(value);
    return value.type_index == kTVMFFINone ? std::nullopt : std::optional(scalar);
  } else {
    return ScalarOf<kParameter.kind>(value);
  }
}

template <const Signature& kSignature>
using Indexes = std::make_index_sequence<kSignature.num_parameters>;

template <const Signature& kSignature, size_t... kIndex>
auto EntryType(std::index_sequence<kIndex...>)
    -> std::function<void(const Call<kSignature>&,
                          decltype(Unpack<kSignature, kIndex>(std::declval<Arguments>()))...)>;

template <const Signature& kSignature, class Entry, size_t... kIndex>
void Enter(const Entry& entry, const Arguments& arguments, std::index_sequence<kIndex...>) {
  entry(Call<kSignature>(arguments), Unpack<kSignature, kIndex>(arguments)...);
}

template <const Signature& kSignature, class Dispatch>
tvm::ffi::Function Pack(Dispatch dispatch) {
  return tvm::ffi::Function::FromPacked(
      [dispatch = std::move(dispatch)](const tvm::ffi::AnyView* values, int32_t count,
                                       tvm::ffi::Any*) {
        Arguments arguments;
        Match(kSignature, {values, static_cast<size_t>(count)}, arguments);
        try {
          dispatch(arguments);
        } catch (...) {
          RethrowFrom(kSignature.function);
        }
      });
}

}  // namespace detail

// No conversion counts: `int` for `int64_t`, or `void*` for `float*`, is a mismatch.
template <class Entry, const Signature& kSignature>
concept EntryFor =
    std::is_same_v<decltype(std::function(std::declval<Entry>())),
                   decltype(detail::EntryType<kSignature>(detail::Indexes<kSignature>()))>;

// An entry is a function, or a closure whose state lives as long as the PackedFunc.
template <const Signature& kSignature, EntryFor<kSignature> Entry>
  requires(!kSignature.AllowsInPlace())
tvm::ffi::Function Bind(Entry entry) {
  return detail::Pack<kSignature>([entry = std::move(entry)](const Arguments& arguments) {
    detail::Enter<kSignature>(entry, arguments, detail::Indexes<kSignature>());
  });
}

template <const Signature& kSignature, EntryFor<kSignature> Entry, EntryFor<kSignature> InPlace>
  requires(kSignature.AllowsInPlace())
tvm::ffi::Function Bind(Entry disjoint, InPlace in_place) {
  return detail::Pack<kSignature>(
      [disjoint = std::move(disjoint), in_place = std::move(in_place)](const Arguments& arguments) {
        if (arguments.in_place) {
          detail::Enter<kSignature>(in_place, arguments, detail::Indexes<kSignature>());
        } else {
          detail::Enter<kSignature>(disjoint, arguments, detail::Indexes<kSignature>());
        }
      });
}

// Binds the entries as the global function "ropewalk.<the signature's function>".
template <const Signature& kSignature, class... Entries>
void Register(Entries... entries) {
  RegisterGlobal("ropewalk." + std::string(kSignature.function),
                 "(" + std::string(kSignature.text) + ")", Bind<kSignature>(entries...));
}

}  // namespace ropewalk::adapter
