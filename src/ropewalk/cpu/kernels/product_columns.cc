#include "ropewalk/cpu/kernels/product_columns.h"

namespace ropewalk::cpu::ROPEWALK_ISA {

Columns::Columns(const LinearParams& p, const ProductBlock& block)
    : count(block.num_columns * (p.gated ? 2 : 1)), p_(p), block_(block) {
  WithType(p.dtype, [&]<class T>(T) {
    List<T>(0, block.first_column, 0, block.num_columns);
    List<T>(1, block.first_column, block.num_columns, count);
    List<T>(0, block.first_column + block.num_columns, count, count + kOverrun);
  });
}

// Fills the list from `first` to `end`. `column` counts from the start of `projection`, and on
// through the later ones. Past them all, the last row repeats.
template <class T>
void Columns::List(int projection, int column, int first, int end) {
  const int last = p_.gated ? projection : p_.num_projections - 1;
  for (int i = first; i < end; ++i, ++column) {
    while (projection < last && column >= p_.projections[projection].out_features) {
      column -= p_.projections[projection++].out_features;
    }
    const Projection& source = p_.projections[projection];
    const int row = Min(column, source.out_features - 1);
    weights[i] = static_cast<const char*>(source.weight.data) +
                 row * source.weight.row_stride * ByteSize(p_.weight_dtype);
    biases_[i] = source.bias ? LoadOne(static_cast<const T*>(source.bias) + row) : 0.0f;
  }
}

void Columns::Prefetch(int row) const {
  const auto fetch = [&](const void* data, int64_t row_stride, int bytes) {
    const char* first =
        static_cast<const char*>(data) + (row * row_stride + block_.first_column) * bytes;
    for (int i = 0; i < block_.num_columns * bytes; i += 64) __builtin_prefetch(first + i, 0, 2);
  };
  fetch(p_.out.data, p_.out.row_stride, ByteSize(p_.out_dtype));
  if (p_.residual) fetch(p_.residual.data, p_.residual.row_stride, ByteSize(p_.dtype));
}

void Columns::Write(int row, const float* sums) const {
  const int size = block_.num_columns, first = block_.first_column;
  const Activation activation = p_.activation;
  const bool gated = p_.gated, wide = p_.out_dtype == DType::kFloat32;
  WithType(p_.dtype, [&]<class T>(T) {
    const T* residual = p_.residual ? RowOf<T>(p_.residual, row) + first : nullptr;
    float* wide_out = wide ? RowOf<float>(p_.out, row) + first : nullptr;
    T* out = wide ? nullptr : RowOf<T>(p_.out, row) + first;
    ForEachVector(size, [=, biases = biases_](int i, auto... n) {
      Vec value = Activate(activation, Load(sums + i) + Load(biases + i));
      if (gated) value *= Load(sums + size + i) + Load(biases + size + i);
      if (residual) value += Load(residual + i, n...);
      wide ? Store(wide_out + i, value, n...) : Store(out + i, value, n...);
    });
  });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
