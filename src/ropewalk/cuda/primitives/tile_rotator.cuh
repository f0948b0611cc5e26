// Inline RoPE on tiles in shared memory, by four warps.
#pragma once

#include "ropewalk/cuda/primitives/rotation.cuh"
#include "ropewalk/cuda/primitives/tile.cuh"

namespace ropewalk::cuda {

// A thread turns the same kWidth pairs of every few rows.
template <class T, int kWidth>
class TileRotator {
 public:
  __device__ __forceinline__ explicit TileRotator(const Rotation& rotation) : rotation_(rotation) {
    const int blocks = Fresh(rotation.dim) / (2 * kWidth);
    const int thread = threadIdx.x % kThreads, block = thread % blocks;
    row_step_ = kThreads / blocks;
    first_row_ = thread / blocks < row_step_ ? thread / blocks : kIdle;
    features_ = FeaturesOfBlock<kWidth>(rotation, block);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) steps_[i] = PhaseStep(rotation.turns[block * kWidth + i]);
  }

  // Rows `begin` to `end`, each at a position of its own.
  template <class Tile, class PositionOf>
  __device__ __forceinline__ void RotateEach(Tile tile, int begin, int end,
                                             PositionOf position_of) const {
#pragma unroll 1
    for (int row = begin + first_row_; row < end; row += row_step_) {
      Turn turns[kWidth];
      FindTurns(turns, position_of(row), rotation_.magnitude);
      Store(tile, row, Load(tile, row), turns);
    }
  }

  // The first rows, at rising positions. Each angle comes from the one before, which saves its sine
  // and cosine and adds less than 5e-7 to its error.
  template <class Tile>
  __device__ __forceinline__ void RotateRun(Tile tile, int rows, int64_t first_position) const {
    constexpr int kBatch = 4;  // rows whose loads travel together
    Turn turns[kWidth], strides[kWidth];
    FindTurns(turns, first_position + first_row_, rotation_.magnitude);
    FindTurns(strides, row_step_, 1.0f);
#pragma unroll 1
    for (int row = first_row_; row < rows; row += kBatch * row_step_) {
      Block blocks[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (row + i * row_step_ < rows) blocks[i] = Load(tile, row + i * row_step_);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (row + i * row_step_ < rows) Store(tile, row + i * row_step_, blocks[i], turns);
#pragma unroll
        for (int pair = 0; pair < kWidth; ++pair) turns[pair].Advance(strides[pair]);
      }
    }
  }

 private:
  static constexpr int kThreads = 128;
  static constexpr int kIdle = 1 << 20;  // past any tile
  using Features = Vector<T, kWidth>;
  struct Block {
    Features first, second;
  };

  __device__ __forceinline__ void FindTurns(Turn (&turns)[kWidth], int64_t position,
                                            float magnitude) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) turns[i] = Turn::At(steps_[i], position, magnitude);
  }

  template <class Tile>
  __device__ __forceinline__ static Features& At(Tile tile, int row, int feature) {
    return ptx::Shared<Features>(tile.Byte(row, feature * sizeof(T)));
  }
  template <class Tile>
  __device__ __forceinline__ Block Load(Tile tile, int row) const {
    return {At(tile, row, features_.first), At(tile, row, features_.second)};
  }
  template <class Tile>
  __device__ __forceinline__ void Store(Tile tile, int row, Block block,
                                        const Turn (&turns)[kWidth]) const {
    RotateBlock(block.first, block.second, turns, rotation_.interleaved);
    At(tile, row, features_.first) = block.first;
    At(tile, row, features_.second) = block.second;
  }

  const Rotation& rotation_;
  int first_row_, row_step_;
  BlockFeatures features_;
  uint64_t steps_[kWidth];
};

template <class T, class Use>
__device__ __forceinline__ void WithTileRotator(const Rotation& rotation, Use use) {
  if (rotation.dim % 8 == 0) {
    use(TileRotator<T, 4>(rotation));
  } else {
    use(TileRotator<T, 1>(rotation));
  }
}

}  // namespace ropewalk::cuda
