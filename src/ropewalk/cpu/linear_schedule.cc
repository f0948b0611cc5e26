// Cuts a linear layer into tasks. Nothing chosen here changes the bits: see product_block.h.
#include <unistd.h>

#include <cmath>
#include <numeric>

#include "ropewalk/cpu/executor.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu {
namespace {

constexpr double kProductsPerNanosecond = 32, kWeightBytesPerNanosecond = 16;
constexpr int kTasksPerThread = 4;
// Bounds the packed rows that a thread keeps from call to call.
constexpr int64_t kMaxPackedBytes = 32 << 20;

// `size` items in `parts` runs of whole steps, as even as they can be.
struct Cut {
  int size, step, parts;

  int Steps() const { return CeilDiv(size, step); }
  int Begin(int64_t part) const { return Min<int64_t>(Steps() * part / parts * step, size); }
  int Size(int64_t part) const { return Begin(part + 1) - Begin(part); }
};

// At least `wanted` runs if there are so many steps, and if possible a multiple of `multiple`.
Cut CutColumns(const LinearParams& p, int step, int wanted, int multiple) {
  Cut cut{p.OutFeatures(), step};
  const int least = CeilDiv(cut.Steps(), kMaxBlockColumns / (p.gated ? 2 : 1) / step);
  cut.parts = Min(CeilDiv(Max(least, wanted), multiple) * multiple, cut.Steps());
  return cut;
}

double WeightRows(const LinearParams& p) { return (p.gated ? 2.0 : 1.0) * p.OutFeatures(); }

double WeightBytes(const LinearParams& p) {
  return WeightRows(p) * p.in_features * ByteSize(p.weight_dtype);
}

int ThreadsFor(const ThreadPool& pool, const LinearParams& p) {
  const double products = WeightRows(p) * p.in_features * p.num_rows;
  return cpu::ThreadsFor(
      pool, products / kProductsPerNanosecond + WeightBytes(p) / kWeightBytesPerNanosecond);
}

void MultiplyFewRows(const Executor& on, const LinearParams& p) {
  constexpr int kColumnStep = 4, kLeastTaskBytes = 128 << 10;
  const int64_t stride = Chunks(p.in_features).RowStride();
  float* x = Scratch(Use::kRows, p.num_rows * stride);
  ForRuns(on.pool, p.num_rows, 2.0 * stride * sizeof(float), [&](int first, int end) {
    for (int row = first; row < end; ++row) on.kernels.load_row(p, row, x + row * stride);
  });
  const int threads = ThreadsFor(on.pool, p);
  const double tasks = WeightBytes(p) / kLeastTaskBytes;
  const int wanted = static_cast<int>(Clamp<double>(tasks, 1, threads * kTasksPerThread));
  const Cut columns = CutColumns(p, kColumnStep, wanted, threads);
  on.pool.Run(columns.parts, threads, [&](int64_t part) {
    on.kernels.multiply_few_rows(p, {x, 0, p.num_rows, columns.Begin(part), columns.Size(part)});
  });
}

void Pack(const Executor& on, const LinearParams& p, float* x) {
  const Chunks chunks(p.in_features);
  // A norm reads whole rows, so they are not shared out by chunks.
  const int length = p.norm.kind == NormKind::kNone ? chunks.length : chunks.padded;
  const int runs = CeilDiv(chunks.padded, length);
  ForRuns(on.pool, CeilDiv(p.num_rows, kPackedGroup) * runs,
          2.0 * kPackedGroup * length * sizeof(float), [&](int first, int end) {
            for (int i = first; i < end; ++i) {
              const int feature = i % runs * length;
              on.kernels.pack_rows(p, i / runs * kPackedGroup, feature,
                                   Min(feature + length, chunks.padded), x);
            }
          });
}

// A block's rows meet every strip of its weights, so one chunk of them must stay in the
// second-level cache, which a sibling thread may share.
int MaxRowSteps(const LinearParams& p) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr int64_t cache = 0;
#endif
  const int64_t bytes = Clamp<int64_t>(cache / 2, 300 << 10, 640 << 10);
  const int64_t step_bytes = kProductRowStep * Chunks(p.in_features).length * sizeof(float);
  return static_cast<int>(Min<int64_t>(bytes / step_bytes, 8));
}

void MultiplyManyRows(const Executor& on, const LinearParams& p) {
  const int64_t padded_rows = CeilDiv(p.num_rows, kPackedGroup) * kPackedGroup;
  float* x = Scratch(Use::kRows, padded_rows * Chunks(p.in_features).padded);
  Pack(on, p, x);

  // A thread reads the least when its share of the output is square.
  const int threads = ThreadsFor(on.pool, p);
  Cut rows{p.num_rows, kProductRowStep};
  const int square = static_cast<int>(std::sqrt(threads * (p.num_rows / WeightRows(p))));
  rows.parts = Clamp(square, CeilDiv(rows.Steps(), MaxRowSteps(p)), rows.Steps());
  const int wanted = threads == 1 ? 1 : CeilDiv(threads * kTasksPerThread, rows.parts);
  const Cut columns =
      CutColumns(p, kProductColumnStep, wanted, threads / std::gcd(threads, rows.parts));
  on.pool.Run(int64_t{rows.parts} * columns.parts, threads, [&](int64_t task) {
    const int64_t down = task / columns.parts, across = task % columns.parts;
    on.kernels.multiply_many_rows(
        p, {x, rows.Begin(down), rows.Size(down), columns.Begin(across), columns.Size(across)});
  });
}

template <class T>
Matrix<T> FromRow(Matrix<T> matrix, int row, DType dtype) {
  if (!matrix) return matrix;
  const auto address = reinterpret_cast<uintptr_t>(matrix.data);
  return {reinterpret_cast<T*>(address + row * matrix.row_stride * ByteSize(dtype)),
          matrix.row_stride};
}

}  // namespace

void Executor::Run(const LinearParams& all) const {
  const int64_t step_bytes = kProductRowStep * sizeof(float) * Chunks(all.in_features).padded;
  Cut passes{all.num_rows, kProductRowStep};
  passes.parts = CeilDiv<int64_t>(passes.Steps(), Max<int64_t>(kMaxPackedBytes / step_bytes, 1));
  for (int pass = 0; pass < passes.parts; ++pass) {
    LinearParams p = all;
    p.num_rows = passes.Size(pass);
    p.x = FromRow(p.x, passes.Begin(pass), p.dtype);
    p.residual = FromRow(p.residual, passes.Begin(pass), p.dtype);
    p.out = FromRow(p.out, passes.Begin(pass), p.out_dtype);
    (p.num_rows <= kFewProductRows ? MultiplyFewRows : MultiplyManyRows)(*this, p);
  }
}

}  // namespace ropewalk::cpu
