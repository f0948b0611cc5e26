// The tile sizes of the attention kernels, for each head size that has an instance.
#pragma once

#include <algorithm>

namespace ropewalk::cuda {

// A decode's stages are chosen at launch, by the GPU's shared memory.
struct DecodeTiles {
  int keys, rows, least_stages, most_stages;
};

struct PrefillTiles {
  int keys, rows, query_stages, kv_stages;
  int staged_features;  // that the epilogue writes at a time
};

struct TileSizes {
  int key_dim, value_dim;
  DecodeTiles decode;
  PrefillTiles hopper, portable;
};

// clang-format off
inline constexpr TileSizes kTileSizes[] = {
    { 64,  64, {128, 32, 2, 4}, {128, 128, 2, 4,  64}, {128, 128, 2, 2,  64}},
    {128, 128, {128, 32, 2, 4}, {128, 128, 2, 2, 128}, { 64, 128, 1, 2, 128}},
    {192, 128, {             }, {128, 128, 1, 2,  64}, {                   }},
    {256, 256, { 64, 16, 2, 4}, { 64, 128, 1, 2, 128}, { 32, 128, 1, 1, 128}},
    {512, 512, { 64, 16, 1, 4}, { 64,  64, 1, 1,  64}, {                   }},
    {576, 512, { 64, 16, 1, 2}, { 64,  64, 1, 2,  64}, {                   }},
};
// clang-format on

template <int kDim>
inline constexpr TileSizes kTilesOf = *std::ranges::find(kTileSizes, kDim, &TileSizes::key_dim);

}  // namespace ropewalk::cuda
