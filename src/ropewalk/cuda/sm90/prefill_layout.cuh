// The sizes and the shared memory of the Hopper prefill kernel.
#pragma once

#include "ropewalk/cuda/common/prefill_rows.cuh"
#include "ropewalk/cuda/sm90/pipeline.cuh"
#include "ropewalk/cuda/sm90/tensor_maps.h"

#ifndef V_QREG
#define V_QREG 0
#endif

namespace ropewalk::cuda::sm90 {

struct PrefillJob {
  BoxedTensor q, k, v;
  AttentionJob job;
  uint32_t* queue;
  int tile_rows;  // whole tokens, where they fit
  int team;  // blocks in a cluster: 1 or 2
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kMathGroups = 2;
inline constexpr int kMathWarps = 4 * kMathGroups;
inline constexpr int kPrefillThreads = kGroupThreads * (1 + kMathGroups);

template <int kDim>
struct PrefillLayout {
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kDim == 192 ? 128 : kDim;
  static constexpr int kRows = 64 * kMathGroups;
  static constexpr int kKeys = kDim == 256 ? 64 : 128;
  static constexpr bool kQueriesInRegisters = kDim <= 128 && V_QREG;
  static constexpr int kQueryStages = kDim <= 128 && !kQueriesInRegisters ? 2 : 1;
  static constexpr int kKeyStages = kDim == 64 ? 4 : kQueriesInRegisters ? 3 : 2;
  static constexpr int kValueStages = kDim == 64 ? 4 : 2;
  using QueryTile = Tile<kRows, 2 * kKeyDim>;
  using KeyTile = Tile<kKeys, 2 * kKeyDim>;
  using ValueTile = Tile<kKeys, 2 * kValueDim>;

  // The swizzle needs each tile at a multiple of 1,024 bytes.
  char query_tiles[kQueryStages][QueryTile::kBytes];
  char key_tiles[kKeyStages][KeyTile::kBytes];
  char value_tiles[kValueStages][ValueTile::kBytes];
  char staging_tiles[kMathWarps][StagingTile::kBytes];
  Ring<kQueryStages> queries;
  Ring<kKeyStages> keys;
  Ring<kValueStages> values;
  Feed<PrefillItem> items;
  Feed<uint32_t> tickets;  // from the team's first block

  __device__ __forceinline__ void Init(int team) {
    queries.Init(kMathWarps);
    keys.Init(kMathWarps * team);
    values.Init(kMathWarps * team);
    items.Init();
    tickets.Init();
  }

  __device__ __forceinline__ static uint32_t QueryOffset(uint32_t use) { return offsetof(PrefillLayout, query_tiles) + use % kQueryStages * QueryTile::kBytes; }
  __device__ __forceinline__ static uint32_t KeyOffset(uint32_t use) { return offsetof(PrefillLayout, key_tiles) + use % kKeyStages * KeyTile::kBytes; }
  __device__ __forceinline__ static uint32_t ValueOffset(uint32_t use) { return offsetof(PrefillLayout, value_tiles) + use % kValueStages * ValueTile::kBytes; }
  __device__ __forceinline__ QueryTile Queries(uint32_t use) const { return {ptx::SharedAddress(this) + QueryOffset(use)}; }
  __device__ __forceinline__ KeyTile Keys(uint32_t use) const { return {ptx::SharedAddress(this) + KeyOffset(use)}; }
  __device__ __forceinline__ ValueTile Values(uint32_t use) const { return {ptx::SharedAddress(this) + ValueOffset(use)}; }
};

}  // namespace ropewalk::cuda::sm90
