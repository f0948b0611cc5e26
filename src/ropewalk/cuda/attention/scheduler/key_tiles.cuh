// What both schedulers build on. They use only a warp's intrinsics, so the tests can run them on
// the host.
#pragma once

#include "ropewalk/cuda/attention/job.h"
#include "ropewalk/cuda/primitives/warp.cuh"

namespace ropewalk::cuda {

// The keys of one KV head that a work tile or a decode segment reads.
struct KeyTiles {
  Sequence sequence;
  int kv_head;
  int first_key;    // of the first tile; where a box begins in the page list, so maybe below 0
  int key_tiles;    // at least 1; 0 when the work has run out
  KeyRange loaded;  // keys outside are masked from all rows, and may hold anything
};

template <int kAlignment>
__device__ __forceinline__ int AlignKeyDown(const Sequence& sequence, int key) {
  return key - static_cast<uint32_t>(key + sequence.keys.gap) % kAlignment;
}

__device__ __forceinline__ int PackedRows(const AttentionJob& job, const Sequence& sequence) {
  return sequence.queries.size * job.group.value;
}

__device__ __forceinline__ Sequence FromLane(const Sequence& sequence, int lane) {
  const auto get = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
  return {get(sequence.index),
          {get(sequence.queries.begin), get(sequence.queries.size)},
          {get(sequence.keys.begin), get(sequence.keys.size), get(sequence.keys.sink_tokens),
           get(sequence.keys.gap)}};
}

}  // namespace ropewalk::cuda
