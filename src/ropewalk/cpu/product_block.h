// The unit of a linear layer's work.
//
// Every dot product is summed in one order, which depends on the number of features alone. They are
// cut into chunks. In a chunk, partial sum j takes features j, j + 16, j + 32 and so on, and the 16
// are added as a tree. The chunks are added from first to last. Both kernels keep this order, so
// the choice between them and the cut into blocks may follow the batch and the thread count.
#pragma once

#include <cstdint>

#include "ropewalk/core/layer_params.h"

namespace ropewalk::cpu {

inline constexpr int kPartialSums = 16;
// A strip of weights of this length stays in the first-level cache.
inline constexpr int kMaxChunk = 768;
// Up to this many rows, vectors run along features, not rows.
inline constexpr int kFewProductRows = 12;
// More rows are packed in groups. Their blocks start at multiples of these steps, which fill the
// registers of every instruction set.
inline constexpr int kPackedGroup = 16;
inline constexpr int kProductRowStep = 48;
inline constexpr int kProductColumnStep = 24;
// A gated column counts twice.
inline constexpr int kMaxBlockColumns = 16 * kProductColumnStep;

// Features are padded with zeros to a multiple of kPartialSums.
struct Chunks {
  ROPEWALK_INLINE explicit Chunks(int features)
      : padded(CeilDiv(features, kPartialSums) * kPartialSums),
        length(CeilDiv(features, CeilDiv(features, kMaxChunk) * kPartialSums) * kPartialSums) {}

  ROPEWALK_INLINE int Count() const { return CeilDiv(padded, length); }
  ROPEWALK_INLINE int SizeFrom(int first_feature) const {
    return Min(length, padded - first_feature);
  }
  // Between the rows of a few-row product: an odd number of cache lines.
  ROPEWALK_INLINE int64_t RowStride() const { return padded | 16; }

  int32_t padded;
  int32_t length;
};

// A rectangle of the output.
struct ProductBlock {
  const float* x = nullptr;  // all rows, as `load_row` or `pack_rows` left them
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t first_column = 0;
  int32_t num_columns = 0;
};

}  // namespace ropewalk::cpu
