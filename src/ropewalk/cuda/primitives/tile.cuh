// Tiles of rows in shared memory, and how a warp fills them.
#pragma once

#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/sync.cuh"

namespace ropewalk::cuda {

inline constexpr int kPanelWidth = 128;  // bytes
inline constexpr int kChunkBytes = 16;

// The 128-byte swizzle: rows are cut into panels, and a row's chunks are permuted by its number.
// TMA writes this layout and `wgmma` reads it, and it is free of bank conflicts. A band of rows
// keeps all its panels together.
template <int kTileRows, int kRowBytes, int kBand = kTileRows>
struct Tile {
  static constexpr int kRows = kTileRows;
  static constexpr int kPanels = CeilDiv(kRowBytes, kPanelWidth);
  static constexpr int kPanelBytes = kBand * kPanelWidth;
  static constexpr int kBytes = kPanels * kRows * kPanelWidth;

  uint32_t address;

  ROPEWALK_INLINE static constexpr uint32_t RowOffset(uint32_t row) {
    return kBand == kRows ? row * kPanelWidth
                          : row / kBand * kPanels * kPanelBytes + row % kBand * kPanelWidth;
  }
  __device__ __forceinline__ uint32_t Chunk(uint32_t row, uint32_t chunk) const {
    return address + RowOffset(row) + chunk / 8 * kPanelBytes + (chunk % 8 ^ row % 8) * kChunkBytes;
  }
  // The same tile from `row` on, a multiple of 8 and of any band.
  __device__ __forceinline__ Tile From(uint32_t row) const { return {address + RowOffset(row)}; }
  __device__ __forceinline__ uint32_t Byte(uint32_t row, uint32_t byte) const {
    return Chunk(row, byte / kChunkBytes) + byte % kChunkBytes;
  }
};

template <class T>
__device__ __forceinline__ T* FromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
}

// Starts copying kCount rows into the tile, from row `first` on, a multiple of kCount. Lane i gives
// the source of row i, or null. What a source does not fill becomes zero, since unused memory may
// hold NaN. Bit i of `wanted` stands for the 8 rows from row i on. kAllRows promises that all are
// wanted, and have a source.
//
// A lone warp takes about five clocks for each instruction, so here they all count.
template <int kCount, int kCopyBytes = kChunkBytes, bool kAllRows = false, class Tile>
__device__ __forceinline__ void GatherRows(Tile tile, const char* source, int source_bytes,
                                           unsigned wanted = ~0u, int first = 0) {
  const int row = first + Lane() / 8, column = Lane() % 8 * kChunkBytes;
  const unsigned present = kAllRows ? ~0u : __ballot_sync(kAllLanes, source != nullptr) >> row;
  const uint32_t targets[2] = {tile.Chunk(row, Lane() % 8), tile.Chunk(row + 4, Lane() % 8)};
  const char* sources[kCount / 4];
#pragma unroll
  for (int i = 0; i < kCount; i += 4) sources[i / 4] = FromLane(source, row + i) + column;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
#pragma unroll
      for (int part = 0; part < kChunkBytes; part += kCopyBytes) {
        const int byte = panel * kPanelWidth + part;
        const unsigned filled = column + byte < source_bytes ? present : 0;
        ptx::CopyAsync<kCopyBytes>(
            targets[i / 4 % 2] + Tile::RowOffset(i / 8 * 8) + panel * tile.kPanelBytes + part,
            sources[i / 4] + byte, kAllRows ? filled : filled & 1u << i,
            kAllRows || wanted >> first & 1u << i / 8 * 8);
      }
    }
  }
}

// Where a tile of 16-bit rows holds them as FP8, until WidenRows.
template <int kRows, int kRowBytes, int kBand>
__device__ __forceinline__ auto Fp8TileIn(Tile<kRows, kRowBytes, kBand> tile) {
  using Fp8Tile = Tile<kRows, kRowBytes / 2>;
  return Fp8Tile{tile.address + tile.kBytes - Fp8Tile::kBytes};
}

// Rows `begin` to `end`, which are multiples of 16. In place, by one warp.
template <class T, class Tile>
__device__ __forceinline__ void WidenRows(Tile tile, const Fp8Format& format, int begin, int end) {
  constexpr int kFours = Tile::kPanels > 2 ? 2 : 4;  // of rows at a time
  // Each half of the warp reads two rows that lie four apart, and so in other banks.
  const int row = Lane() / 8 % 2 * 4 + Lane() / 16, chunk = Lane() % 8;
  WithWidener<T>(format, [&](auto widen) {
#pragma unroll 1
    for (int first = begin; first < end; first += 4 * kFours) {
      uint2 bytes[kFours][Tile::kPanels];
      const auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kFours * Tile::kPanels; ++i) {
          const int four = i / Tile::kPanels, panel = i % Tile::kPanels;
          visit(bytes[four][panel], first + four / 2 * 8, four % 2 * 2 + row, 8 * panel + chunk);
        }
      };
      for_each([&](uint2& eight, int from, int row, int chunk) {
        eight = ptx::Shared<uint2>(Fp8TileIn(tile).From(from).Byte(row, 8 * chunk));
      });
      __syncwarp();
      for_each([&](uint2 eight, int from, int row, int chunk) {
        ptx::Shared<uint4>(tile.From(from).Chunk(row, chunk)) = {
            widen(eight.x), widen(eight.x >> 16), widen(eight.y), widen(eight.y >> 16)};
      });
    }
  });
  ptx::FenceAsyncProxy();
  __syncwarp();
}

}  // namespace ropewalk::cuda
