// Tensors whose leading dimensions all count rows: [M,K] and [B,T,K].
#pragma once

#include "ropewalk/core/limits.h"
#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk {

// The first `axes` dimensions of a tensor, as one.
struct FlatRows {
  FlatRows(const char* name, const adapter::Layout& layout, int axes) : name(name) {
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (count == 1) stride = layout.strides[axis];
      if (layout.sizes[axis] > 1 && layout.strides[axis] != count * stride) {
        ops::Refuse(name, " has strides of ", layout.strides[0], " and ", layout.strides[1],
                    ", expected evenly spaced rows");
      }
      count *= layout.sizes[axis];
    }
    if (count > kMaxCount) {
      ops::Refuse(name, " has ", count, " rows, expected at most the limit of ", kMaxCount);
    }
  }

  FlatRows(const char* name, const adapter::Layout& layout)
      : FlatRows(name, layout, layout.rank - 1) {}

  int32_t Count() const { return static_cast<int32_t>(count); }

  void RequireCountOf(const FlatRows& other) const {
    if (count == other.count) return;
    ops::Refuse(name, " has ", count, " rows, expected the ", other.count, " of ", other.name);
  }

  const char* name;
  int64_t count = 1;
  int64_t stride = 0;
};

// A tensor that is absent, or has as many rows as `like`.
template <class T>
Matrix<T> MatrixLike(const FlatRows& like, const char* name, const adapter::Layout& layout,
                     T* data) {
  if (!layout) return {};
  const FlatRows rows(name, layout);
  rows.RequireCountOf(like);
  return {data, rows.stride};
}

}  // namespace ropewalk
