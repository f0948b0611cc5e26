#include "ropewalk/cpu/kernels/attention_task.h"

#include <cfloat>

#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

ROPEWALK_INLINE float ToPositiveFloat(double x) {
  return static_cast<float>(Clamp<double>(x, FLT_MIN, FLT_MAX));
}

}  // namespace

// The queries take the scale's sign, so that the highest dot product is the highest score, and
// the exponent of a small scale, so that a dot product overflows only if its score does.
Scaling::Scaling(const AttentionParams& p, const RowBlock& block) {
  constexpr uint64_t kExponentBits = uint64_t{0x7FF} << 52;
  const double scale = double{p.sm_scale} * p.k_scale * p.k_scales[block.first_head];
  const double size = __builtin_fabs(scale);
  const double power =
      Clamp(BitCast<double>(BitCast<uint64_t>(size) & kExponentBits), 0x1p-60, 1.0);
  const double rest = scale == 0 ? 1 : size / power;
  query_factor = static_cast<float>(scale == 0 ? 0 : __builtin_copysign(power, scale));
  if (p.soft_cap == 0) {
    softmax = {ToPositiveFloat(rest * M_LOG2E)};
  } else {
    // A larger cap changes no score either, and its reciprocal would lose bits.
    const double cap = __builtin_fmin(__builtin_fabs(p.soft_cap), 1e30);
    softmax = {ToPositiveFloat(cap * M_LOG2E), ToPositiveFloat(rest / cap)};
  }
}

Task::Task(const AttentionParams& p, const RowBlock& block)
    : p(p),
      block(block),
      scaling(p, block),
      query_stride(Padded(p.qk_dim)),
      queries(Scratch(Use::kQueries, Padded(block.Size()) * query_stride)),
      tree_(TreeOf(p, block.sequence)) {
  first_tree_key = block.sequence.keys.size - tree_.size;
  WithType(p.dtype, [&]<class T>(T) { LoadRows<T>(); });
  if (p.bias) {
    bias_factor_ = kLog2E / scaling.softmax.scale;
    RowCursor cursor(p, block);
    for (int row = 0; row < block.Size(); ++row, cursor.Next()) {
      bias_offsets[row] = p.bias.Offset(block.sequence.index, cursor.qo_head(), cursor.token());
      if (p.bias.slopes) slopes[row] = p.bias.Slope(block.sequence.index, cursor.qo_head());
    }
  }
  if (RowsOf(p, block.sequence) <= kMaxDecodeRows) return;
  for (int row = block.Size(); row < Padded(block.Size()); ++row) {
    tokens[row] = tokens[row - 1];
    begins[row] = begins[row - 1];
    ends[row] = ends[row - 1];
    std::memset(queries + row * query_stride, 0, query_stride * sizeof(float));
  }
}

template <class T>
void Task::LoadRows() {
  const Sequence& sequence = block.sequence;
  const int dim = p.qk_dim;
  const float factor = scaling.query_factor;
  Rotator rotator(p.rotation);
  RowCursor cursor(p, block);
  KeyRange range;
  for (int row = 0, token = -1; row < block.Size(); ++row, cursor.Next()) {
    if (cursor.token() != token) {
      token = cursor.token();
      range = RowRange(p, sequence, token);
      if (p.rotation.dim > 0) rotator.Compute(QueryPosition(p, sequence, token));
    }
    tokens[row] = token;
    begins[row] = range.begin;
    ends[row] = range.end;
    const T* source =
        static_cast<const T*>(p.q.data) +
        p.QueryOffset(sequence.index, sequence.queries.begin + token, cursor.qo_head());
    float* target = queries + row * query_stride;
    const auto load_scaled = [=](const auto* from) {
      ForEachVector(dim,
                    [=](int i, auto... n) { Store(target + i, Load(from + i, n...) * factor); });
    };
    if (p.rotation.dim > 0) {
      rotator.Apply(source, target, dim);
      load_scaled(target);
    } else {
      load_scaled(source);
    }
  }
}

Visibility Task::VisibilityOf(int first_row, int count) const {
  const int size = block.sequence.keys.size;
  Visibility visibility{{first_tree_key, tree_.size > 0 ? size : 0}, {0, first_tree_key}};
  for (int row = first_row; row < first_row + count; ++row) {
    visibility.all = Intersect(visibility.all, {begins[row], ends[row]});
    if (begins[row] == ends[row]) continue;
    visibility.any = {Min(visibility.any.begin, begins[row]), Max(visibility.any.end, ends[row])};
  }
  visibility.any.end = Max(visibility.any.begin, visibility.any.end);
  return visibility;
}

void Task::LoadBias(int row, KeyRange keys, float* target) const {
  const int count = keys.end - keys.begin;
  const auto load = [&]<class T>(const T* source) {
    source += bias_offsets[row];
    if (p.bias.num_slots == 1) {
      ForEachVector(count, [=](int i, auto...) { Store(target + i, Splat(Load(source, 1)[0])); });
      return;
    }
    source += block.sequence.keys.gap + keys.begin;
    ForEachVector(count, [=](int i, auto... n) { Store(target + i, Load(source + i, n...)); });
  };
  if (!p.bias.data) {
    std::memset(target, 0, RoundUp(count, kLanes) * sizeof(float));
  } else if (p.bias.is_bool) {
    load(static_cast<const Visible*>(p.bias.data));
  } else {
    WithType(p.bias.dtype, [&]<class T>(T) { load(static_cast<const T*>(p.bias.data)); });
  }
  if (!p.bias.slopes) return;
  const int first = keys.begin - OwnKey(block.sequence, tokens[row]);
  for (int i = 0; i < count; i += kLanes) {
    const Vec ahead = __builtin_convertvector(LaneNumbers() + (first + i), Vec);
    Store(target + i, Fma(Larger(ahead, -ahead), Splat(-slopes[row]), Load(target + i)));
  }
}

void Task::Locate(KeyRange keys, const void** k_rows, const void** v_rows) const {
  const KeyList& list = block.sequence.keys;
  const int64_t bytes = ByteSize(p.kv_dtype);
  const int64_t k_step = p.k.slot_stride * bytes, v_step = p.v.slot_stride * bytes;
  for (int key = keys.begin; key < keys.end;) {
    // Keys are adjacent up to the end of their page, or of the sink tokens.
    const Slot slot = ropewalk::Locate(p.table, list, key);
    const int end = key < list.sink_tokens ? Min(keys.end, list.sink_tokens) : keys.end;
    const int run = Min(end - key, p.table.page_size - slot.index);
    const char* k = static_cast<const char*>(p.k.data) +
                    p.k.Offset(slot.page, block.first_head, slot.index) * bytes;
    const char* v = static_cast<const char*>(p.v.data) +
                    p.v.Offset(slot.page, block.first_head, slot.index) * bytes;
    for (int i = 0; i < run; ++i) {
      *k_rows++ = k + i * k_step;
      *v_rows++ = v + i * v_step;
    }
    key += run;
  }
}

void Task::UnpackKeys(KeyRange keys, const void* const* k_rows, int64_t offset, float* target,
                      int stride) const {
  const int count = keys.end - keys.begin, dim = p.qk_dim;
  if (p.rotation.dim == 0) {
    return WithCacheType(p.kv_dtype, [=]<class T>(T) {
      for (int i = 0; i < count; ++i) {
        Convert(static_cast<const T*>(k_rows[i]) + offset, target + i * stride, dim);
      }
    });
  }
  Rotator rotator(p.rotation);
  const int64_t first_position = FirstKeyPosition(p, block.sequence) + keys.begin;
  WithType(p.kv_dtype, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) {
      rotator.Compute(first_position + i);
      rotator.Apply(static_cast<const T*>(k_rows[i]) + offset, target + i * stride, dim);
    }
  });
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
