// One description of a pass over new tokens: norm and rotate q and k, copy v, and store k and v in
// a cache. Any part may be absent, so this is also TVM's `split_rotary`, its `append`, and the two
// fused.
#pragma once

#include <cstdint>

#include "ropewalk/core/dtype.h"
#include "ropewalk/core/paging.h"
#include "ropewalk/core/rotation.h"
#include "ropewalk/core/views.h"

namespace ropewalk {

// [rows, rotary dim]: the cosines of a position, then its sines.
struct AngleTable {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;  // float32 or that of the tokens
  int64_t num_rows = 0;
  int64_t row_stride = 0;

  bool operator==(const AngleTable&) const = default;
};

// Stores what the outputs would hold, rounded to the tokens' type. FP8 then divides by the scale
// and saturates.
struct CacheWrite {
  DType dtype = DType::kFloat32;  // that of the tokens, or FP8
  Pages<void> k;                  // absent: nothing is stored
  Pages<void> v;                  // optional
  // `num_pages` and `page_size` are always set. Without `slots`, the tokens of each request are
  // the last keys of its sequence.
  PageTable table;
  Indices slots;  // [tokens]: page * page_size + index, or -1 for padding
  float k_scale = 1.0f;
  float v_scale = 1.0f;
  HeadScales k_scales, v_scales;  // optional further factors

  bool operator==(const CacheWrite&) const = default;
};

// RMS norm of each head of q and k, as layer_params.h defines it. The rotation gets it unrounded.
struct HeadNorm {
  bool enabled = false;
  bool with_values = false;  // v too, without a weight (Gemma 4)
  float eps = 0.0f;
  float weight_offset = 0.0f;
  const void* q_weight = nullptr;  // optional [head_dim], of the tokens' type
  const void* k_weight = nullptr;

  bool operator==(const HeadNorm&) const = default;
};

struct RopeParams {
  DType dtype = DType::kFloat32;
  int32_t num_tokens = 0;
  int32_t num_qo_heads = 0;
  int32_t num_kv_heads = 0;
  int32_t head_dim = 0;

  // Each is optional. An output is either the same view as its input or shares nothing with any.
  Rows<const void> q, k, v;
  Rows<void> q_out, k_out, v_out;
  bool in_place = false;  // some output is its input, so the inputs are not read-only

  Indices request_indptr;  // [requests + 1]; optional
  Indices positions;       // [tokens], or with `request_indptr` each request's first position
  Rotation rotation;       // with `angles`, only `dim` and `interleaved` count
  LengthRule length_rule;
  AngleTable angles;  // optional
  CacheWrite cache;
  bool overlap_launch = true;  // programmatic dependent launch, where the GPU has it
  // No kernel that may still be running writes the index arrays or the angle table.
  bool constant_indices = false;

  HeadNorm norm;
  QueryScale query_scale;  // by the position on axis 0
  // Several axes need a position for each token, so no `request_indptr`. `positions` is axis 0.
  Sections sections;
  Indices later_axes[kMaxAxes - 1];

  ROPEWALK_INLINE const Indices& Axis(int axis) const {
    return axis == 0 ? positions : later_axes[axis - 1];
  }
  bool operator==(const RopeParams&) const = default;
};

// Where a token stands. One outside every request is copied but neither rotated nor stored.
struct TokenPlace {
  bool rotated = false;
  bool stored = false;
  int64_t position = 0;
  Slot slot;
};

// The last request that begins at or before `token`.
ROPEWALK_INLINE int RequestOf(const Indices& indptr, int token) {
  int low = 0;
  for (int high = indptr.size - 1; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (indptr[middle] <= token ? low : high) = middle;
  }
  return low;
}

ROPEWALK_INLINE bool HasAngles(const RopeParams& p, int64_t position) {
  return !p.angles.data || (position >= 0 && position < p.angles.num_rows);
}

// A position outside the angle table, or a slot outside the cache, turns that part off.
template <int kMostAxes = kMaxAxes>
ROPEWALK_INLINE TokenPlace PlaceOf(const RopeParams& p, int token) {
  TokenPlace place;
  int request = token;
  Span span{token, 1};
  if (p.request_indptr) {
    if (p.request_indptr.size < 2) return place;
    request = RequestOf(p.request_indptr, token);
    span = SpanOf(p.request_indptr, request, p.num_tokens);
    if (token < span.begin || token - span.begin >= span.size) return place;
  }
  const int row = token - span.begin;
  if (p.rotation.dim > 0) {
    place.position = static_cast<int64_t>(static_cast<uint64_t>(p.positions[request]) + row);
    place.rotated = HasAngles(p, place.position);
    for (int axis = 1; axis < kMostAxes && axis < p.sections.axes; ++axis) {
      place.rotated &= HasAngles(p, p.Axis(axis)[token]);
    }
  } else if (kMostAxes > 1 && p.query_scale) {
    place.position = p.positions[request] + row;
  }
  if (!p.cache.k) return place;
  const PageTable& table = p.cache.table;
  if (p.cache.slots) {
    const int64_t slot = p.cache.slots[token];
    place.stored = slot >= 0 && slot < int64_t{table.num_pages} * table.page_size;
    if (place.stored) {
      place.slot = {static_cast<int32_t>(slot / table.page_size),
                    static_cast<int32_t>(slot % table.page_size)};
    }
    return place;
  }
  const KeyList keys = KeysOf(table, request);
  const int key = keys.size - span.size + row;
  if (key < 0) return place;
  // Unlike a read, a write to a bad page is dropped, not clamped onto another sequence's page.
  const Slot listed = ListedSlot(table, keys, key);
  const int64_t page = table.page_ids[listed.page];
  place.stored = page >= 0 && page < table.num_pages;
  place.slot = {static_cast<int32_t>(page), listed.index};
  return place;
}

// On any axis. It is 0 for a token that is not rotated.
ROPEWALK_INLINE int64_t HighestPosition(const RopeParams& p, int token) {
  int64_t highest = PlaceOf(p, token).position;
  for (int axis = 1; axis < p.sections.axes; ++axis) highest = Max(highest, p.Axis(axis)[token]);
  return highest;
}

}  // namespace ropewalk
