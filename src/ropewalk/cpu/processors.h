// How many threads to use, and where they may run.
#pragma once

#include <filesystem>
#include <optional>

namespace ropewalk::cpu {

inline constexpr int kMaxThreads = 1024;

// ROPEWALK_NUM_THREADS, else TVM_NUM_THREADS, else OMP_NUM_THREADS, else the processors that the
// affinity mask and the cgroup's quota allow. Throws if the first is set but is no thread count.
int ConfiguredThreadCount();

// The tightest CPU quota, in processors rounded up, on the cgroups that `membership` lists (as
// /proc/self/cgroup does) and their ancestors under `mount`.
std::optional<int> CgroupQuota(const std::filesystem::path& membership,
                               const std::filesystem::path& mount);

// Lets this thread run wherever the process could when the library was loaded. A new thread
// inherits its creator's mask, and TVM narrows that of the thread which runs a model.
void RestoreAffinity();

}  // namespace ropewalk::cpu
