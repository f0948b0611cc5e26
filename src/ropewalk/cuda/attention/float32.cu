// Attention in full float32, without tensor cores: one warp runs the online softmax of one query
// head of one token, 32 keys at a time.
#include "ropewalk/core/rope_params.h"
#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/attention/softmax.cuh"
#include "ropewalk/cuda/primitives/rotation.cuh"
#include "ropewalk/cuda/primitives/tile.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

constexpr int kWarps = 4;

__device__ float2 TurnedPair(const float* head, const Rotation& rotation, int pair,
                             int64_t position) {
  const BlockFeatures at = FeaturesOfBlock<1>(rotation, pair);
  float2 xy{head[at.first], head[at.second]};
  Turn::At(PhaseStep(rotation.turns[pair]), position, rotation.magnitude).Apply(xy.x, xy.y);
  return xy;
}

// `query` holds its rotary part as neighbouring pairs.
__device__ float Dot(const AttentionParams& p, const float* query, const float* key,
                     int64_t position) {
  float even = 0.0f, odd = 0.0f;
  for (int i = 0; i < p.qk_dim; i += 2) {
    const float2 xy = i < p.rotation.dim ? TurnedPair(key, p.rotation, i / 2, position)
                                         : *reinterpret_cast<const float2*>(key + i);
    even = fmaf(query[i], xy.x, even);
    odd = fmaf(query[i + 1], xy.y, odd);
  }
  return even + odd;
}

template <int kValueDim>
__global__ void __launch_bounds__(32 * kWarps)
    Float32Kernel(const __grid_constant__ AttentionJob job) {
  constexpr int kPerLane = kValueDim / 32;
  __shared__ float2 queries[kWarps][kMaxLatentKeyDim / 2];
  const AttentionParams& p = job.params;
  const int warp = Warp(), lane = Lane();
  const int token = (blockIdx.x * kWarps + warp) / p.num_qo_heads;
  const int head = (blockIdx.x * kWarps + warp) % p.num_qo_heads;
  const int kv_head = job.group.Quotient(head);
  ptx::PdlWaitAndTrigger();
  if (token >= (p.q_indptr ? p.num_tokens : p.num_sequences)) return;
  const Sequence sequence = SequenceOf(p, p.q_indptr ? RequestOf(p.q_indptr, token) : token);
  const int row = token - sequence.queries.begin;
  if (row < 0 || row >= sequence.queries.size) return;

  const float* q = static_cast<const float*>(p.q.data) + p.QueryOffset(sequence.index, token, head);
  for (int pair = lane; pair < p.qk_dim / 2; pair += 32) {
    queries[warp][pair] = 2 * pair < p.rotation.dim
                              ? TurnedPair(q, p.rotation, pair, QueryPosition(p, sequence, row))
                              : float2{q[2 * pair], q[2 * pair + 1]};
  }
  __syncwarp();

  const Span tree = TreeOf(p, sequence);
  const KeyRange range = RowRange(p, sequence, row);
  const KeyRange keys = tree.size > 0 ? KeyRange{0, sequence.keys.size} : range;
  const int64_t first_position = p.rotation.dim > 0 ? FirstKeyPosition(p, sequence) : 0;
  Softmax softmax;
  float out[kPerLane] = {};
  for (int first = keys.begin; first < keys.end; first += 32) {
    const int key = first + lane;
    float score = kMasked;
    const float* value = nullptr;
    if (key < keys.end && Sees(p, sequence, tree, row, range, key)) {
      const Slot slot = Locate(p.table, sequence.keys, key);
      float dot[] = {
          Dot(p, &queries[warp][0].x,
              static_cast<const float*>(p.k.data) + p.k.Offset(slot.page, kv_head, slot.index),
              first_position + key)};
      if (job.scores.shaped) ShapeScores<float>(job, kv_head, dot);
      score = dot[0];
      AddBias<float>(p.bias, sequence, row, head, key, [&](auto visit) { visit(score, 0); });
      value = static_cast<const float*>(p.v.data) + p.v.Offset(slot.page, kv_head, slot.index);
    }
    float maximum = score;
    for (int step = 16; step > 0; step /= 2)
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, step));
    const float factor = softmax.UpdateMax(maximum, job.scores.scale_log2);
    const float weight = Weight(score, softmax.row_max, job.scores.scale_log2);

    float sum = 0.0f, part[kPerLane] = {};
#pragma unroll 8
    for (int other = 0; other < 32; ++other) {
      const float w = __shfl_sync(kAllLanes, weight, other);
      const float* v = FromLane(value, other);
      sum += w;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i)
        part[i] = fmaf(w, v && 32 * i + lane < p.v_dim ? v[32 * i + lane] : 0.0f, part[i]);
    }
    softmax.sum += sum;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) out[i] = fmaf(out[i], factor, part[i]);
  }

  const RowResult result = FinishRow(job, softmax, [head] { return head; });
  float* target = static_cast<float*>(p.out.data) + p.OutOffset(sequence.index, token, head);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (32 * i + lane < p.v_dim) target[32 * i + lane] = out[i] * result.factor;
  }
  if (p.lse && lane == 0) p.Lse(sequence.index, token, head) = result.lse;
}

}  // namespace

void LaunchFloat32(const AttentionJob& job, Stream stream) {
  const AttentionParams& p = job.params;
  Kernel(p.v_dim <= 128 ? Float32Kernel<128> : Float32Kernel<kMaxLatentValueDim>, stream,
         32 * kWarps)
      .Launch(CeilDiv(p.num_tokens * p.num_qo_heads, kWarps), &job);
}

}  // namespace ropewalk::cuda
