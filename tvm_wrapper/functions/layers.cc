// ropewalk.linear, norm and gated_activation.
#include <algorithm>

#include "ropewalk/ops/run.h"
#include "tvm_wrapper/functions/matrices.h"

namespace ropewalk {
namespace {

using adapter::Call;
using adapter::Signature;
using Input = const void* __restrict__;

constexpr Signature kLinear(
    "linear",
    "x: real[M,K]|[B,T,K], norm: str?, norm_weight: real[K]?, norm_bias: real[K]?, eps: float?, "
    "weight_offset: float?, weight: weights[N0,K], bias: real[N0]?, weight1: weights[N1,K]?, "
    "bias1: real[N1]?, weight2: weights[N2,K]?, bias2: real[N2]?, activation: str?, gated: bool, "
    "residual: real[M,N]|[B,T,N]?, constant_weights: bool, out: mut table[M,N]|[B,T,N]");
constexpr Signature kNorm(
    "norm",
    "x: real[M,K]|[B,T,K], norm: str, norm_weight: real[K]?, norm_bias: real[K]?, eps: float, "
    "weight_offset: float?, out: mut real[M,K]|[B,T,K]");
constexpr Signature kGatedActivation("gated_activation",
                                     "gate: real[M,F]|[B,T,F], up: real[M,N]|[B,T,N]?, "
                                     "activation: str?, out: mut real[M,N]|[B,T,N]");

Activation ActivationOf(std::string_view name) {
  if (!name.data()) return Activation::kNone;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  ops::Refuse("activation is '", name, "', expected 'relu', 'silu', 'gelu', 'gelu_tanh' or None");
}

Norm NormOf(std::string_view name, const void* weight, const void* bias, std::optional<double> eps,
            std::optional<double> weight_offset) {
  if (!name.data()) {
    if (!weight && !bias && !eps && !weight_offset) return {};
    ops::Refuse("norm is None, expected one for norm_weight, norm_bias, eps or weight_offset");
  }
  if (name != "rms" && name != "layer") {
    ops::Refuse("norm is '", name, "', expected 'rms' or 'layer'");
  }
  if (!eps) ops::Refuse("eps is None, expected a float with a norm");
  if (!weight && weight_offset.value_or(0) != 0) {
    ops::Refuse("weight_offset is ", *weight_offset, ", expected None or 0 without norm_weight");
  }
  return {name == "rms" ? NormKind::kRms : NormKind::kLayer, static_cast<float>(*eps),
          static_cast<float>(weight_offset.value_or(0)), weight, bias};
}

// One weight serves as gate and up, half each.
void SplitInHalves(LinearParams& p, const Call<kLinear>& call) {
  Projection& gate = p.projections[0];
  if (gate.out_features % 2 != 0) {
    ops::Refuse("weight has ", gate.out_features, " rows, expected an even number when gated");
  }
  const int half = gate.out_features /= 2;
  p.projections[p.num_projections++] = {
      half,
      {call["weight"].Step(gate.weight.data, 0, half), gate.weight.row_stride},
      gate.bias ? call["bias"].Step(gate.bias, 0, half) : nullptr};
}

// A weight's number of rows may be dynamic, and so 0.
void DropEmptyProjections(LinearParams& p) {
  const auto is_empty = [](const Projection& projection) { return projection.out_features == 0; };
  const Projection* end =
      std::remove_if(p.projections, p.projections + p.num_projections, is_empty);
  p.num_projections = Max<int>(1, end - p.projections);
}

void Linear(const Call<kLinear>& call, Input x, std::string_view norm, Input norm_weight,
            Input norm_bias, std::optional<double> eps, std::optional<double> weight_offset,
            Input weight, Input bias, Input weight1, Input bias1, Input weight2, Input bias2,
            std::string_view activation, bool gated, Input residual, bool constant_weights,
            void* __restrict__ out) {
  if (!weight1 && (bias1 || weight2)) {
    ops::Refuse("weight1 is None, expected a tensor with bias1 or weight2");
  }
  if (!weight2 && bias2) ops::Refuse("weight2 is None, expected a tensor with bias2");
  const FlatRows rows("x", call["x"]);
  LinearParams p{.dtype = call["x"].dtype,
                 .out_dtype = call["out"].dtype,
                 .weight_dtype = call["weight"].dtype,
                 .num_rows = rows.Count(),
                 .in_features = call.Size("K"),
                 .x = {x, rows.stride},
                 .norm = NormOf(norm, norm_weight, norm_bias, eps, weight_offset),
                 .num_projections = 1 + !!weight1 + !!weight2,
                 .projections = {{call.Size("N0"), {weight, call["weight"].strides[0]}, bias},
                                 {call.Size("N1"), {weight1, call["weight1"].strides[0]}, bias1},
                                 {call.Size("N2"), {weight2, call["weight2"].strides[0]}, bias2}},
                 .activation = ActivationOf(activation),
                 .gated = gated,
                 .residual = MatrixLike(rows, "residual", call["residual"], residual),
                 .out = MatrixLike(rows, "out", call["out"], out),
                 .constant_weights = constant_weights};
  if (gated && !weight1) SplitInHalves(p, call);
  if (!gated) DropEmptyProjections(p);
  if (call.Size("N") == 0 && p.OutFeatures() == 0) return;
  ops::Check(p, call.device());
  if (call.Size("N") != p.OutFeatures()) {
    ops::Refuse("out has ", call.Size("N"), " features, expected the ", p.OutFeatures(),
                " that the weights give");
  }
  ops::Launch(p, call.device());
}

void Normalize(const Call<kNorm>& call, Input x, std::string_view norm, Input norm_weight,
               Input norm_bias, double eps, std::optional<double> weight_offset,
               void* __restrict__ out) {
  const FlatRows rows("x", call["x"]);
  const NormParams p{.dtype = call["x"].dtype,
                     .num_rows = rows.Count(),
                     .num_features = call.Size("K"),
                     .x = {x, rows.stride},
                     .norm = NormOf(norm, norm_weight, norm_bias, eps, weight_offset),
                     .out = MatrixLike(rows, "out", call["out"], out)};
  ops::Run(p, call.device());
}

void GatedActivation(const Call<kGatedActivation>& call, Input gate, Input up,
                     std::string_view activation, void* __restrict__ out) {
  const int32_t size = call.Size("N");
  if (call.Size("F") != int64_t{size} * (up ? 1 : 2)) {
    ops::Refuse("gate has ", call.Size("F"), " features, expected ", up ? "" : "twice ", "the ",
                size, " of out", up ? "" : ", since up is None");
  }
  const adapter::Layout& layout = call["gate"];
  const FlatRows rows("gate", layout);
  GateParams p{.dtype = layout.dtype,
               .num_rows = rows.Count(),
               .num_features = size,
               .activation = ActivationOf(activation),
               .gate = {gate, rows.stride},
               .up = MatrixLike(rows, "up", call["up"], up),
               .out = MatrixLike(rows, "out", call["out"], out)};
  if (!up) p.up = {layout.Step(gate, layout.rank - 1, size), rows.stride};
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kLinear>(Linear);
  adapter::Register<kNorm>(Normalize);
  adapter::Register<kGatedActivation>(GatedActivation);
}

}  // namespace
}  // namespace ropewalk
