// Attention for one block of rows, as in FlashAttention: keys stream through an online softmax, so
// no score matrix is stored. The decode or the prefill kernel makes a partial state for each KV
// split. This file has the split-KV combine, always from first split to last, and the epilogue,
// which adds the sinks, normalises and writes the output and LSE.
#include "ropewalk/cpu/kernels/attention_task.h"
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

void AttendKeys(const Task& task, int split, const State& state) {
  const bool decode = RowsOf(task.p, task.block.sequence) <= kMaxDecodeRows;
  (decode ? AttendDecode : AttendPrefill)(task, task.block.splits[split], state);
}

void Combine(const AttentionParams& p, int rows, const Softmax& softmax, const State& total,
             const State& next) {
  for (int first = 0; first < rows; first += kLanes) {
    const int count = Min(kLanes, rows - first);
    const Softmax::Merged merged =
        softmax.Merge(Load(total.max + first, count), Load(total.sum + first, count),
                      Load(next.max + first, count), Load(next.sum + first, count));
    Store(total.max + first, merged.max);
    Store(total.sum + first, merged.sum);
    for (int i = 0; i < count; ++i) {
      float* a = total.values + (first + i) * total.stride;
      const float* b = next.values + (first + i) * next.stride;
      const Vec rescale_a = Splat(merged.rescale_a[i]), rescale_b = Splat(merged.rescale_b[i]);
      for (int d = 0; d < p.v_dim; d += kLanes) {
        Store(a + d, Fma(Load(a + d), rescale_a, Load(b + d) * rescale_b));
      }
    }
  }
}

template <class T>
void WriteRows(const AttentionParams& p, const RowBlock& block, const Softmax& softmax,
               const State& state, int first, RowCursor& cursor) {
  const int count = Min(kLanes, block.Size() - first);
  int tokens[kLanes], heads[kLanes];
  for (int i = 0; i < count; ++i, cursor.Next()) {
    tokens[i] = block.sequence.queries.begin + cursor.token();
    heads[i] = cursor.qo_head();
  }

  Vec max = Load(state.max + first, count) * softmax.scale;
  Vec sum = Load(state.sum + first, count);
  Vec factor = Splat(p.v_scale * p.v_scales[block.first_head]);
  if (p.sinks) {
    Vec sinks{};
    for (int i = 0; i < count; ++i) sinks[i] = p.sinks[heads[i]] * kLog2E;
    const Softmax::Merged merged = Softmax{}.Merge(max, sum, sinks, Splat(1.0f));
    max = merged.max;
    sum = merged.sum;
    factor *= merged.rescale_a;
  }
  sum = sum == 0 ? Splat(1.0f) : sum;  // no key: the values are 0 and the maximum is -inf
  const Vec lse = max + Log2(sum);

  for (int i = 0; i < count; ++i) {
    const float* values = state.values + (first + i) * state.stride;
    T* out = static_cast<T*>(p.out.data) + p.OutOffset(block.sequence.index, tokens[i], heads[i]);
    const float row_sum = sum[i], row_factor = factor[i];
    // Adding 0 turns -0 into 0: which of them a sum holds can depend on the rows beside it.
    ForEachVector(p.v_dim, [=](int d, auto... n) {
      Store(out + d, Fma(Load(values + d) / row_sum, Splat(row_factor), Vec{}), n...);
    });
    if (p.lse) p.Lse(block.sequence.index, tokens[i], heads[i]) = lse[i];
  }
}

void Write(const AttentionParams& p, const RowBlock& block, const Softmax& softmax,
           const State& state) {
  RowCursor cursor(p, block);
  for (int first = 0; first < block.Size(); first += kLanes) {
    WithType(p.dtype, [&]<class T>(T) { WriteRows<T>(p, block, softmax, state, first, cursor); });
  }
}

}  // namespace

void Attend(const AttentionParams& p, const RowBlock& block) {
  const Task task(p, block);
  const int64_t size = StateSize(p, block.Size());
  float* memory = Scratch(Use::kStates, block.splits.count > 1 ? 2 * size : size);
  const State total(p, block.Size(), memory);
  AttendKeys(task, 0, total);
  for (int split = 1; split < block.splits.count; ++split) {
    const State next(p, block.Size(), memory + size);
    AttendKeys(task, split, next);
    Combine(p, block.Size(), task.scaling.softmax, total, next);
  }
  Write(p, block, task.scaling.softmax, total);
}

void AttendSplit(const AttentionParams& p, const RowBlock& block, int split, float* state) {
  AttendKeys(Task(p, block), split, State(p, block.Size(), state));
}

void CombineSplits(const AttentionParams& p, const RowBlock& block, float* states) {
  const Softmax softmax = Scaling(p, block).softmax;
  const int64_t size = StateSize(p, block.Size());
  const State total(p, block.Size(), states);
  for (int split = 1; split < block.splits.count; ++split) {
    Combine(p, block.Size(), softmax, total, State(p, block.Size(), states + split * size));
  }
  Write(p, block, softmax, total);
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
