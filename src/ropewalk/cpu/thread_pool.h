// Runs numbered tasks on the calling thread and on workers.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "ropewalk/cpu/processors.h"

namespace ropewalk::cpu {

// The caller never waits for a worker to arrive, only for tasks that one has begun. So a call
// costs little when the workers sleep, or when other pools hold their processors.
class ThreadPool {
 public:
  // `size` counts the caller. Workers start when a call first needs them, and run where its
  // caller may. With `fits_affinity` a call takes no more threads than its caller has processors.
  explicit ThreadPool(int size, bool fits_affinity = false);
  ~ThreadPool();

  // The pool of this process. A child of fork() gets a new one.
  static ThreadPool& Shared();

  int size() const { return size_; }

  // Calls `task(i)` once for each i below `count`, on at most `threads` threads, and in the
  // default floating-point mode. Any number of threads may call this; while one has the workers,
  // the others work alone. An exception from a task is thrown here, once no task is running.
  template <class Task>
  void Run(int64_t count, int threads, const Task& task) {
    Run(count, threads,
        {&task, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }});
  }

 private:
  struct Job {
    const void* task;
    void (*call)(const void* task, int64_t index);
  };

  // Each thread starts on a run of tasks of its own, whose data it may still have in its cache
  // from the last call, and then helps with the others'.
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  struct alignas(64) Bed {
    std::atomic<int32_t> asleep = 0;
  };

  void Run(int64_t count, int threads, Job job);
  void RunTogether(int64_t first, int64_t end, int threads, Job job);
  int FollowCaller(int threads);
  int StartWorkers(int threads);
  void Drain(int self);
  void Work(int self);
  bool AwaitJob(int self, uint64_t& last_job);
  void Wake(int worker);
  void WakeFollowers(int self, int threads);

  const int size_;
  const bool fits_affinity_;
  const std::unique_ptr<Share[]> shares_;
  const std::unique_ptr<Bed[]> beds_;
  std::atomic<bool> stopping_ = false;

  // Whoever sets `taken_` owns the members below it.
  alignas(64) std::atomic<bool> taken_ = false;
  std::vector<std::thread> workers_;
  Affinity affinity_;
  uint64_t jobs_started_ = 0;
  Job job_{};
  int job_threads_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;

  // The open job's number and thread count, or 0.
  alignas(64) std::atomic<uint64_t> open_job_ = 0;
  alignas(64) std::atomic<int32_t> workers_inside_ = 0;
};

}  // namespace ropewalk::cpu
