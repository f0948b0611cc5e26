// How many threads to use, and where they may run.
#pragma once

#include <sched.h>

#include <filesystem>
#include <optional>
#include <thread>

namespace ropewalk::cpu {

inline constexpr int kMaxThreads = 1024;

// ROPEWALK_NUM_THREADS, else TVM_NUM_THREADS, else OMP_NUM_THREADS. Throws if the first is set but
// is no thread count.
std::optional<int> RequestedThreadCount();

// The processors that this thread's affinity mask and the cgroup's quota allow.
int UsableProcessors();

// The tightest CPU quota, in processors rounded up, on the cgroups that `membership` lists (as
// /proc/self/cgroup does) and their ancestors under `mount`.
std::optional<int> CgroupQuota(const std::filesystem::path& membership,
                               const std::filesystem::path& mount);

// The processors on which a thread may run.
class Affinity {
 public:
  static Affinity OfThisThread();

  int count() const;
  void ApplyTo(std::thread& thread) const;
  bool operator==(const Affinity& other) const { return CPU_EQUAL(&set_, &other.set_); }

 private:
  cpu_set_t set_{};  // Empty if the machine has too many processors for it.
};

}  // namespace ropewalk::cpu
