// The back end's operations on a given instruction set and pool.
#pragma once

#include <algorithm>

#include "ropewalk/cpu/kernel_table.h"
#include "ropewalk/cpu/thread_pool.h"

namespace ropewalk::cpu {

struct Executor {
  const Kernels& kernels;
  ThreadPool& pool;

  void Run(const AttentionParams& p) const;
  void Run(const RopeParams& p) const;
  void Run(const MergeParams& p) const;
  void Run(const NormParams& p) const;
  void Run(const GateParams& p) const;
  void Run(const LinearParams& p) const;
  void Run(const SampleParams& p) const;
};

// How many threads pay off for a call that takes one thread about this long.
inline int ThreadsFor(const ThreadPool& pool, double nanoseconds) {
  constexpr double kLeastShare = 4000;
  return static_cast<int>(std::clamp<double>(nanoseconds / kLeastShare, 1, pool.size()));
}

// Calls `body(first, end)` on runs that cover `count` items, each of which moves `item_bytes`.
template <class Body>
void ForRuns(ThreadPool& pool, int count, double item_bytes, const Body& body) {
  constexpr double kBytesPerNanosecond = 16;
  constexpr int kRunsPerThread = 4;
  const int threads = ThreadsFor(pool, count * item_bytes / kBytesPerNanosecond);
  const int64_t runs = std::min(count, threads == 1 ? 1 : threads * kRunsPerThread);
  pool.Run(runs, threads, [&](int64_t run) {
    body(static_cast<int>(count * run / runs), static_cast<int>(count * (run + 1) / runs));
  });
}

}  // namespace ropewalk::cpu
