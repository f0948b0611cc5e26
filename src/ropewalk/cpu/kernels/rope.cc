// Rotary position embedding (RoFormer), fused with the heads' norm and the cache write. A thread
// takes a range of tokens. For each it finds the angles once, norms and rotates every head of q and
// k, and stores k and v in the cache.
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/layers.h"
#include "ropewalk/cpu/kernels/rotator.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

// The way of q, k or v through the kernel.
struct Route {
  const Rows<const void>& in;
  const Rows<void>& out;
  int num_heads;
  const Norm& norm;
  float scale;
  const Rotator* rotator;    // null to copy
  const Pages<void>* cache;  // null to store nothing
  float cache_scale;
  HeadScales cache_scales;
};

template <class T, class Stored>
ROPEWALK_INLINE void Quantize(const T* source, Stored* target, int size, float scale) {
  ForEachVector(size,
                [=](int i, auto... n) { Store(target + i, Load(source + i, n...) / scale, n...); });
}

// The row waits in `wide` for its rotation, so that it is rounded once.
template <class T>
void NormAndRotate(const Route& route, const T* row, float* wide, T* out, int size) {
  const NormedRow<T> x(route.norm, row, size);
  ForEachVector(size, [&](int i, auto... n) {
    Store(wide + i, x.Normed(route.norm, i, n...) * route.scale, n...);
  });
  route.rotator ? route.rotator->Apply(wide, out, size) : Convert(wide, out, size);
}

template <class T>
void Pass(const RopeParams& p, const Route& route, int token, Slot slot) {
  if (!route.in || (!route.out && !route.cache)) return;
  const int size = p.head_dim;
  const bool scaled = route.norm.kind != NormKind::kNone || route.scale != 1;
  float* scratch =
      scaled || (route.rotator && !route.out) ? Scratch(Use::kTiles, 2 * int64_t{size}) : nullptr;
  for (int head = 0; head < route.num_heads; ++head) {
    const T* row = static_cast<const T*>(route.in.data) + route.in.Offset(token, head);
    T* out = route.out ? static_cast<T*>(route.out.data) + route.out.Offset(token, head)
                       : reinterpret_cast<T*>(scratch);
    if (scaled) {
      NormAndRotate(route, row, scratch + size, out, size);
      row = out;
    } else if (route.rotator) {
      route.rotator->Apply(row, out, size);
      row = out;
    } else if (out && out != row) {
      Convert(row, out, size);
    }
    if (!route.cache) continue;
    const int64_t offset = route.cache->Offset(slot.page, head, slot.index);
    const float scale = route.cache_scale * route.cache_scales[head];
    if (p.cache.dtype == DType::kFloat8E4M3) {
      Quantize(row, static_cast<Fp8*>(route.cache->data) + offset, size, scale);
    } else if (p.cache.dtype == DType::kFloat8E5M2) {
      Quantize(row, static_cast<Fp8E5M2*>(route.cache->data) + offset, size, scale);
    } else {
      Convert(row, static_cast<T*>(route.cache->data) + offset, size);
    }
  }
}

void FindAngles(const RopeParams& p, int64_t position, Rotator& rotator) {
  p.angles.data ? rotator.Read(p.angles, position) : rotator.Compute(position);
}

void FollowLaterAxes(const RopeParams& p, int token, Rotator& rotator) {
  Rotator other(p.rotation);
  for (int axis = 1; axis < p.sections.axes; ++axis) {
    if (p.Axis(axis)[token] == p.positions[token]) continue;
    FindAngles(p, p.Axis(axis)[token], other);
    rotator.Take(other, p.sections, axis);
  }
}

Norm NormOf(const HeadNorm& norm, bool enabled, const void* weight) {
  return enabled ? Norm{NormKind::kRms, norm.eps, norm.weight_offset, weight} : Norm{};
}

}  // namespace

void Rope(const RopeParams& p, int first_token, int end_token) {
  Rotator rotator(p.rotation);
  const Norm q_norm = NormOf(p.norm, p.norm.enabled, p.norm.q_weight);
  const Norm k_norm = NormOf(p.norm, p.norm.enabled, p.norm.k_weight);
  const Norm v_norm = NormOf(p.norm, p.norm.with_values, nullptr);
  const CacheWrite& cache = p.cache;
  for (int token = first_token; token < end_token; ++token) {
    const TokenPlace place = PlaceOf(p, token);
    if (place.rotated) FindAngles(p, place.position, rotator);
    if (place.rotated && p.sections.axes > 1) FollowLaterAxes(p, token, rotator);
    const Rotator* turn = place.rotated ? &rotator : nullptr;
    const Pages<void>* k_cache = place.stored ? &cache.k : nullptr;
    const Pages<void>* v_cache = place.stored && cache.v ? &cache.v : nullptr;
    const float q_scale = p.query_scale.At(place.position);
    const Route routes[] = {
        {p.q, p.q_out, p.num_qo_heads, q_norm, q_scale, turn, nullptr, 1.0f, {}},
        {p.k, p.k_out, p.num_kv_heads, k_norm, 1.0f, turn, k_cache, cache.k_scale, cache.k_scales},
        {p.v, p.v_out, p.num_kv_heads, v_norm, 1.0f, nullptr, v_cache, cache.v_scale,
         cache.v_scales}};
    WithType(p.dtype, [&]<class T>(T) {
      for (const Route& route : routes) Pass<T>(p, route, token, place.slot);
    });
  }
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
