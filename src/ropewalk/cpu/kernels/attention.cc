// Attention for one block of rows: each piece of its keys, their join, and the output.
#include "ropewalk/cpu/kernels/attention_task.h"
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

void Fill(const Task& task, int piece, const State& state) {
  const bool few = RowsOf(task.p, task.block.sequence) <= kFewRows;
  (few ? AttendFewRows : AttendManyRows)(task, task.block.pieces[piece], state);
}

void Join(const AttentionParams& p, int rows, const Softmax& softmax, const State& total,
          const State& next) {
  for (int first = 0; first < rows; first += kLanes) {
    const int count = Min(kLanes, rows - first);
    const Softmax::Joined joined =
        softmax.Join(Load(total.max + first, count), Load(total.sum + first, count),
                     Load(next.max + first, count), Load(next.sum + first, count));
    Store(total.max + first, joined.max);
    Store(total.sum + first, joined.sum);
    for (int i = 0; i < count; ++i) {
      float* a = total.values + (first + i) * total.stride;
      const float* b = next.values + (first + i) * next.stride;
      const Vec carry_a = Splat(joined.carry_a[i]), carry_b = Splat(joined.carry_b[i]);
      for (int d = 0; d < p.v_dim; d += kLanes) {
        Store(a + d, Fma(Load(a + d), carry_a, Load(b + d) * carry_b));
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
  Vec factor = Splat(p.v_scale);
  if (p.sinks) {
    Vec sinks{};
    for (int i = 0; i < count; ++i) sinks[i] = p.sinks[heads[i]] * kLog2E;
    const Softmax::Joined joined = Softmax{}.Join(max, sum, sinks, Splat(1.0f));
    max = joined.max;
    sum = joined.sum;
    factor *= joined.carry_a;
  }
  sum = sum == 0 ? Splat(1.0f) : sum;  // no key: the values are 0 and the maximum is -inf
  const Vec lse = max + Log2(sum);

  for (int i = 0; i < count; ++i) {
    const float* values = state.values + (first + i) * state.stride;
    T* out = static_cast<T*>(p.out.data) + p.out.Offset(tokens[i], heads[i]);
    const float row_sum = sum[i], row_factor = factor[i];
    // Adding 0 turns -0 into 0: which of them a sum holds can depend on the rows beside it.
    ForEachVector(p.v_dim, [=](int d, auto... n) {
      Store(out + d, Fma(Load(values + d) / row_sum, Splat(row_factor), Vec{}), n...);
    });
    if (p.lse) p.lse.data[p.lse.Offset(tokens[i], heads[i])] = lse[i];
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
  float* memory = Scratch(Use::kStates, block.pieces.count > 1 ? 2 * size : size);
  const State total(p, block.Size(), memory);
  Fill(task, 0, total);
  for (int piece = 1; piece < block.pieces.count; ++piece) {
    const State next(p, block.Size(), memory + size);
    Fill(task, piece, next);
    Join(p, block.Size(), task.scaling.softmax, total, next);
  }
  Write(p, block, task.scaling.softmax, total);
}

void AttendPiece(const AttentionParams& p, const RowBlock& block, int piece, float* state) {
  Fill(Task(p, block), piece, State(p, block.Size(), state));
}

void FinishPieces(const AttentionParams& p, const RowBlock& block, float* states) {
  const Softmax softmax = Scaling(p).softmax;
  const int64_t size = StateSize(p, block.Size());
  const State total(p, block.Size(), states);
  for (int piece = 1; piece < block.pieces.count; ++piece) {
    Join(p, block.Size(), softmax, total, State(p, block.Size(), states + piece * size));
  }
  Write(p, block, softmax, total);
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
