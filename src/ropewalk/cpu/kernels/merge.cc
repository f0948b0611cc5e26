// Merges two finished attention states by their LSE, as in FlashInfer's cascade attention. A thread
// takes a range of rows, and finds the weights of one vector of rows at a time.
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/softmax.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

// A side without a share is not read, so the other keeps its bits and NaN in it does no harm.
template <class T>
ROPEWALK_INLINE void Blend(const T* a, float share_a, const T* b, float share_b, T* out, int size) {
  if (share_a == 0 && share_b == 0) {
    std::memset(out, 0, size * sizeof(T));
  } else if (share_a == 0 || share_b == 0) {
    Convert(share_a == 0 ? b : a, out, size);
  } else {
    ForEachVector(size, [=](int i, auto... n) {
      Store(out + i, Fma(Load(a + i, n...), Splat(share_a), Load(b + i, n...) * share_b), n...);
    });
  }
}

template <class T>
void MergeRows(const MergeParams& p, int first_row, int count) {
  int tokens[kLanes], heads[kLanes];
  Vec lse_a{}, lse_b{};
  for (int i = 0; i < count; ++i) {
    tokens[i] = (first_row + i) / p.num_heads;
    heads[i] = (first_row + i) % p.num_heads;
    lse_a[i] = p.a_lse.data[p.a_lse.Offset(tokens[i], heads[i])];
    lse_b[i] = p.b_lse.data[p.b_lse.Offset(tokens[i], heads[i])];
  }
  lse_a = lse_a == kInfinity ? Splat(-kInfinity) : lse_a;
  lse_b = lse_b == kInfinity ? Splat(-kInfinity) : lse_b;
  const Softmax::Merged merged = Softmax{}.Merge(lse_a, Splat(1.0f), lse_b, Splat(1.0f));
  const Vec share_a = lse_a == -kInfinity ? Vec{} : merged.rescale_a / merged.sum;
  const Vec share_b = lse_b == -kInfinity ? Vec{} : merged.rescale_b / merged.sum;
  const Vec lse = merged.max + Log2(merged.sum);
  for (int i = 0; i < count; ++i) {
    const int token = tokens[i], head = heads[i];
    Blend(static_cast<const T*>(p.a.data) + p.a.Offset(token, head), share_a[i],
          static_cast<const T*>(p.b.data) + p.b.Offset(token, head), share_b[i],
          static_cast<T*>(p.out.data) + p.out.Offset(token, head), p.head_dim);
    if (p.out_lse) p.out_lse.data[p.out_lse.Offset(token, head)] = lse[i];
  }
}

}  // namespace

void Merge(const MergeParams& p, int first_row, int end_row) {
  for (int row = first_row; row < end_row; row += kLanes) {
    WithType(p.dtype, [&]<class T>(T) { MergeRows<T>(p, row, Min(kLanes, end_row - row)); });
  }
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
