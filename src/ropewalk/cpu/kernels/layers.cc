// Norms and gated activations by themselves.
#include "ropewalk/cpu/kernels/layers.h"

#include "ropewalk/cpu/kernels/entry_points.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

void NormRows(const NormParams& p, int first_row, int end_row) {
  const Norm norm = p.norm;
  WithType(p.dtype, [&]<class T>(T) {
    for (int row = first_row; row < end_row; ++row) {
      const NormedRow<T> x(norm, RowOf<T>(p.x, row), p.num_features);
      T* out = RowOf<T>(p.out, row);
      ForEachVector(p.num_features,
                    [&](int i, auto... n) { Store(out + i, x.Normed(norm, i, n...), n...); });
    }
  });
}

void GateRows(const GateParams& p, int first_row, int end_row) {
  const Activation activation = p.activation;
  WithType(p.dtype, [&]<class T>(T) {
    for (int row = first_row; row < end_row; ++row) {
      const T* gate = RowOf<T>(p.gate, row);
      const T* up = RowOf<T>(p.up, row);
      T* out = RowOf<T>(p.out, row);
      ForEachVector(p.num_features, [=](int i, auto... n) {
        Store(out + i, Activate(activation, Load(gate + i, n...)) * Load(up + i, n...), n...);
      });
    }
  });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
