// The layers around attention: norms, gated activations and linear layers. Arithmetic is in
// float32, and a result is rounded once unless a comment says otherwise.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

enum class Activation : uint8_t { kNone, kRelu, kSilu, kGelu, kGeluTanh };

enum class NormKind : uint8_t { kNone, kRms, kLayer };

// (x - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias; RMS norm takes a mean of 0.
struct Norm {
  NormKind kind = NormKind::kNone;
  float eps = 0.0f;
  float weight_offset = 0.0f;    // 1 in Gemma
  const void* weight = nullptr;  // optional [features], of the rows' type; absent, the factor is 1
  const void* bias = nullptr;    // likewise

  bool operator==(const Norm&) const = default;
};

struct NormParams {
  DType dtype = DType::kFloat32;
  int32_t num_rows = 0;
  int32_t num_features = 0;
  Matrix<const void> x;
  Norm norm;
  Matrix<void> out;

  bool operator==(const NormParams&) const = default;
};

// activation(gate) * up.
struct GateParams {
  DType dtype = DType::kFloat32;
  int32_t num_rows = 0;
  int32_t num_features = 0;
  Activation activation = Activation::kNone;
  Matrix<const void> gate;
  Matrix<const void> up;
  Matrix<void> out;

  bool operator==(const GateParams&) const = default;
};

struct Projection {
  int32_t out_features = 0;
  Matrix<const void> weight;   // [out_features, in_features]
  const void* bias = nullptr;  // optional [out_features]

  bool operator==(const Projection&) const = default;
};

inline constexpr int kMaxProjections = 3;
// Up to this many rows, a row's bits depend on neither the other rows nor their number.
inline constexpr int kMaxInvariantRows = 128;

// out = activation(norm(x) @ weight.T + bias) + residual, with the projections side by side, as
// for q, k and v. The norm is rounded to `dtype` first, as NormParams would store it.
struct LinearParams {
  DType dtype = DType::kFloat32;
  DType out_dtype = DType::kFloat32;     // the same, or float32
  DType weight_dtype = DType::kFloat32;  // the same, or on the CPU any under float32
  int32_t num_rows = 0;
  int32_t in_features = 0;
  Matrix<const void> x;
  Norm norm;
  int32_t num_projections = 1;
  Projection projections[kMaxProjections];
  Activation activation = Activation::kNone;
  bool gated = false;           // two projections of one size give activation(first) * second
  Matrix<const void> residual;  // optional, of `dtype`
  Matrix<void> out;             // shares nothing with any input
  // No kernel that may still be running writes the weight matrices, so CUDA loads them early.
  bool constant_weights = false;

  ROPEWALK_INLINE int32_t OutFeatures() const {
    int32_t total = 0;
    for (int i = 0; i < (gated ? 1 : num_projections); ++i) total += projections[i].out_features;
    return total;
  }
  bool operator==(const LinearParams&) const = default;
};

}  // namespace ropewalk
