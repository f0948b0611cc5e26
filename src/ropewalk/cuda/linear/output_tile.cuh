// Which weights and rows a block of a linear kernel multiplies.
#pragma once

#include "ropewalk/core/layer_params.h"

namespace ropewalk::cuda::linear {

// A block's output features, for kRows rows of x. It multiplies two halves of kHalf weight rows,
// which follow each other in one projection, or are the same features of gate and up.
template <int kHalf, int kRows>
struct OutputTile {
  int first_row;
  int projection;
  int first_feature;  // within the projection
  int first_column;   // of the output
  bool gated;

  ROPEWALK_INLINE static int Features(bool gated) { return gated ? kHalf : 2 * kHalf; }

  // Over the features alone.
  static int Count(const LinearParams& p) {
    int count = 0;
    for (int i = 0; i < (p.gated ? 1 : p.num_projections); ++i)
      count += CeilDiv(p.projections[i].out_features, Features(p.gated));
    return count;
  }
  ROPEWALK_INLINE static uint32_t RowTiles(const LinearParams& p) {
    return CeilDiv(p.num_rows, kRows);
  }

  __device__ __forceinline__ static OutputTile At(const LinearParams& p, int feature_tile,
                                                  int row_tile) {
    const int features = Features(p.gated);
    // TMA is slow for rows outside x, so the last tile moves back and repeats some results.
    OutputTile tile{max(0, min(row_tile * kRows, p.num_rows - kRows)), 0, feature_tile * features,
                    0, p.gated};
    for (int size; tile.first_feature >= (size = p.projections[tile.projection].out_features);
         ++tile.projection) {
      tile.first_feature -= CeilDiv(size, features) * features;
      tile.first_column += size;
    }
    tile.first_column += tile.first_feature;
    return tile;
  }

  // Neighbouring indices share their weights, which L2 then serves.
  __device__ __forceinline__ static OutputTile At(const LinearParams& p, uint32_t index) {
    return At(p, index / RowTiles(p), index % RowTiles(p));
  }

  __device__ __forceinline__ int ProjectionOf(int half) const { return gated ? half : projection; }
  __device__ __forceinline__ int FeatureOf(int half) const {
    return first_feature + (gated ? 0 : half * kHalf);
  }
};

}  // namespace ropewalk::cuda::linear
