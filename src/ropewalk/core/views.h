// Views of the caller's memory. Strides count elements, features are contiguous, and a null
// pointer means that the tensor is absent.
#pragma once

#include <cstdint>

#include "ropewalk/core/config.h"

namespace ropewalk {

// A vector of int32 or int64.
struct Indices {
  const void* data = nullptr;
  int64_t byte_stride = 0;  // so that an address takes few instructions
  int32_t size = 0;
  bool is_int64 = false;

  Indices() = default;
  ROPEWALK_INLINE Indices(const void* data, int64_t stride, int32_t size, bool is_int64 = false)
      : data(data),
        byte_stride(static_cast<uint64_t>(stride) * (is_int64 ? 8 : 4)),
        size(size),
        is_int64(is_int64) {}

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  ROPEWALK_INLINE const void* Address(int64_t i) const {
    return static_cast<const char*>(data) + i * byte_stride;
  }
  // The low 32 bits, in one load for either width: enough for a value that is then clamped.
  ROPEWALK_INLINE int32_t Low(int64_t i) const {
    typedef int32_t __attribute__((may_alias)) Word;
    return *static_cast<const Word*>(Address(i));
  }
  ROPEWALK_INLINE int64_t operator[](int64_t i) const {
    return is_int64 ? *static_cast<const int64_t*>(Address(i)) : Low(i);
  }
  bool operator==(const Indices&) const = default;
};

// A factor for each KV head, in the device's memory. A stride of 0 gives all heads the same.
struct HeadScales {
  const float* data = nullptr;
  int32_t stride = 1;

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  ROPEWALK_INLINE float operator[](int kv_head) const {
    return data ? data[kv_head * stride] : 1.0f;
  }
  bool operator==(const HeadScales&) const = default;
};

// [rows, features].
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  bool operator==(const Matrix&) const = default;
};

// [tokens, heads, features], or [tokens, heads] of scalars.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  ROPEWALK_INLINE int64_t Offset(int64_t token, int64_t head) const {
    return token * token_stride + head * head_stride;
  }
  bool operator==(const Rows&) const = default;
};

// [pages, heads, slots, features]. Unpaged tokens are the slots of a single page.
template <class T>
struct Pages {
  T* data = nullptr;
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t slot_stride = 0;

  ROPEWALK_INLINE explicit operator bool() const { return data != nullptr; }
  ROPEWALK_INLINE int64_t Offset(int64_t page, int64_t head, int64_t slot) const {
    return page * page_stride + head * head_stride + slot * slot_stride;
  }
  bool operator==(const Pages&) const = default;
};

}  // namespace ropewalk
