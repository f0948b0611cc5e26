// The arguments that the RoPE functions and the cache share: the heads' norm, and several axes.
#pragma once

#include <optional>

#include "ropewalk/core/rope_params.h"
#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/layout.h"

#define ROPEWALK_QK_NORM(size) \
  "q_weight: real[" #size "]?, k_weight: real[" #size "]?, eps: float?, weight_offset: float?"

namespace ropewalk {

// An `eps` turns the norm on.
inline HeadNorm HeadNormOf(const void* q_weight, const void* k_weight, std::optional<double> eps,
                           std::optional<double> weight_offset, bool with_values = false) {
  if (!eps && (q_weight || k_weight || weight_offset || with_values)) {
    ops::Refuse("eps is None, expected a number with the other arguments of the norm");
  }
  return {eps.has_value(),
          with_values,
          static_cast<float>(eps.value_or(0)),
          static_cast<float>(weight_offset.value_or(0)),
          q_weight,
          k_weight};
}

// `positions` is [tokens], or [axes, tokens] with `sections` from the argument `dict`.
inline void SetPositions(RopeParams& p, const char* name, const adapter::Layout& positions,
                         const char* dict, const Sections& sections) {
  p.positions = positions.Row(0);
  if (positions.rank == 1) return;
  if (sections.axes == 1 || positions.Size(0) != sections.axes) {
    ops::Refuse(name, " has shape [", positions.Size(0), ", ", positions.Size(1),
                "], expected [T], or a row for each number in the mrope_section of ", dict,
                ", which has ", sections.axes == 1 ? "none" : std::to_string(sections.axes));
  }
  p.sections = sections;
  for (int axis = 1; axis < Min(sections.axes, kMaxAxes); ++axis) {
    p.later_axes[axis - 1] = positions.Row(axis);
  }
}

}  // namespace ropewalk
