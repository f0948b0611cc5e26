// Rotary position embedding (RoFormer), fused with the cache write. A thread takes a range of
// tokens. For each it finds the angles once, rotates every head of q and k, and stores k and v in
// the cache.
#include "ropewalk/cpu/kernels/entry_points.h"
#include "ropewalk/cpu/kernels/rotator.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu::ROPEWALK_ISA {
namespace {

// The way of q, k or v through the kernel.
struct Route {
  const Rows<const void>& in;
  const Rows<void>& out;
  int num_heads;
  const Rotator* rotator;    // null to copy
  const Pages<void>* cache;  // null to store nothing
  float cache_scale;
};

template <class T>
ROPEWALK_INLINE void Quantize(const T* source, Fp8* target, int size, float scale) {
  ForEachVector(size,
                [=](int i, auto... n) { Store(target + i, Load(source + i, n...) / scale, n...); });
}

template <class T>
void Pass(const RopeParams& p, const Route& route, int token, Slot slot) {
  if (!route.in || (!route.out && !route.cache)) return;
  const int size = p.head_dim;
  T* spare =
      route.rotator && !route.out ? reinterpret_cast<T*>(Scratch(Use::kTiles, size)) : nullptr;
  for (int head = 0; head < route.num_heads; ++head) {
    const T* row = static_cast<const T*>(route.in.data) + route.in.Offset(token, head);
    T* out = route.out ? static_cast<T*>(route.out.data) + route.out.Offset(token, head) : spare;
    if (route.rotator) {
      route.rotator->Apply(row, out, size);
      row = out;
    } else if (out && out != row) {
      Convert(row, out, size);
    }
    if (!route.cache) continue;
    const int64_t offset = route.cache->Offset(slot.page, head, slot.index);
    if (p.cache.dtype == DType::kFloat8E4M3) {
      Quantize(row, static_cast<Fp8*>(route.cache->data) + offset, size, route.cache_scale);
    } else {
      Convert(row, static_cast<T*>(route.cache->data) + offset, size);
    }
  }
}

}  // namespace

void Rope(const RopeParams& p, int first_token, int end_token) {
  Rotator rotator(p.rotation);
  for (int token = first_token; token < end_token; ++token) {
    const TokenPlace place = PlaceOf(p, token);
    if (place.rotated) {
      p.angles.data ? rotator.Read(p.angles, place.position) : rotator.Compute(place.position);
    }
    const Rotator* turn = place.rotated ? &rotator : nullptr;
    const Pages<void>* k_cache = place.stored ? &p.cache.k : nullptr;
    const Pages<void>* v_cache = place.stored && p.cache.v ? &p.cache.v : nullptr;
    const Route routes[] = {{p.q, p.q_out, p.num_qo_heads, turn, nullptr, 1.0f},
                            {p.k, p.k_out, p.num_kv_heads, turn, k_cache, p.cache.k_scale},
                            {p.v, p.v_out, p.num_kv_heads, nullptr, v_cache, p.cache.v_scale}};
    WithType(p.dtype, [&]<class T>(T) {
      for (const Route& route : routes) Pass<T>(p, route, token, place.slot);
    });
  }
}

}  // namespace ropewalk::cpu::ROPEWALK_ISA
