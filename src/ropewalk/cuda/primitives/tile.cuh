// Tiles of rows in shared memory, and how a warp fills them.
#pragma once

#include "ropewalk/cuda/primitives/elements.cuh"
#include "ropewalk/cuda/ptx/memory.cuh"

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

// Starts copying kCount rows into the tile from `first_row` on. Lane `first_lane` + i gives the
// source of row i, or null. What a source does not fill becomes zero, since unused memory may hold
// NaN.
template <int kCount, int kCopyBytes = kChunkBytes, class Tile>
__device__ __forceinline__ void GatherRows(Tile tile, int first_row, const char* source,
                                           int source_bytes, int first_lane = 0) {
  const int column = Lane() % 8 * kChunkBytes;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const int row = i + Lane() / 8;
    const char* from = FromLane(source, first_lane + row);
    const int bytes_left = from ? source_bytes - column : 0;
    const uint32_t to = tile.Chunk(first_row + row, Lane() % 8);
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
#pragma unroll
      for (int part = 0; part < kChunkBytes; part += kCopyBytes) {
        const int byte = panel * kPanelWidth + part;
        ptx::CopyAsync<kCopyBytes>(to + panel * tile.kPanelBytes + part, from + column + byte,
                                   byte < bytes_left);
      }
    }
  }
}

// The same for FP8 sources and a tile of T. It returns with the rows written.
template <class T, int kCount, class Tile>
__device__ __forceinline__ void GatherWidenedRows(Tile tile, int first_row, const char* source,
                                                  int source_bytes, const Fp8Format& format) {
#pragma unroll 2
  for (int i = 0; i < kCount; i += 4) {
    const int row = i + Lane() / 8;
    const auto* from = reinterpret_cast<const uint2*>(FromLane(source, row));
    uint2 bytes[tile.kPanels];
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int chunk = 8 * panel + Lane() % 8;
      bytes[panel] = from && 8 * chunk < source_bytes ? from[chunk] : uint2{};
    }
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const uint32_t x02 = WidenEvenBytes<T>(bytes[panel].x, format),
                     x13 = WidenOddBytes<T>(bytes[panel].x, format);
      const uint32_t y02 = WidenEvenBytes<T>(bytes[panel].y, format),
                     y13 = WidenOddBytes<T>(bytes[panel].y, format);
      ptx::Shared<uint4>(tile.Chunk(first_row + row, 8 * panel + Lane() % 8)) = {
          LowHalves(x02, x13), HighHalves(x02, x13), LowHalves(y02, y13), HighHalves(y02, y13)};
    }
  }
}

}  // namespace ropewalk::cuda
