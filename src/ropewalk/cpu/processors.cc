#include "ropewalk/cpu/processors.h"

#include <pthread.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ropewalk/core/config.h"

namespace ropewalk::cpu {
namespace {

namespace fs = std::filesystem;

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<int> ParseThreadCount(std::string_view text) {
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end) return std::nullopt;
  return count >= 1 && count <= kMaxThreads ? std::optional(count) : std::nullopt;
}

// Version 2 has both numbers in one file. No quota is "max" there, and -1 in version 1.
std::optional<int> QuotaOf(const fs::path& group) {
  int64_t quota = 0, period = 0;
  if (std::ifstream both(group / "cpu.max"); both) {
    both >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(CeilDiv(quota, period), kMaxThreads));
}

}  // namespace

std::optional<int> CgroupQuota(const fs::path& membership, const fs::path& mount) {
  std::optional<int> tightest;
  std::ifstream lines(membership);
  std::string id, controllers, path;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<int> quota = QuotaOf(mount / controllers / group);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
      if (group.empty()) break;
    }
  }
  return tightest;
}

std::optional<int> RequestedThreadCount() {
  if (const std::string_view own = Variable("ROPEWALK_NUM_THREADS"); !own.empty()) {
    if (const std::optional<int> count = ParseThreadCount(own)) return *count;
    throw std::invalid_argument("ROPEWALK_NUM_THREADS is '" + std::string(own) +
                                "', expected a number from 1 to " + std::to_string(kMaxThreads));
  }
  for (const char* name : {"TVM_NUM_THREADS", "OMP_NUM_THREADS"}) {
    // OpenMP allows a list, with a count for each level of nesting.
    const std::string_view value = Variable(name);
    if (const auto count = ParseThreadCount(value.substr(0, value.find(',')))) return *count;
  }
  return std::nullopt;
}

int UsableProcessors() {
  return std::min(Affinity::OfThisThread().count(),
                  CgroupQuota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(kMaxThreads));
}

Affinity Affinity::OfThisThread() {
  Affinity affinity;
  sched_getaffinity(0, sizeof affinity.set_, &affinity.set_);
  return affinity;
}

int Affinity::count() const {
  const int count = CPU_COUNT(&set_);
  return count ? count : std::max<int>(std::thread::hardware_concurrency(), 1);
}

void Affinity::ApplyTo(std::thread& thread) const {
  pthread_setaffinity_np(thread.native_handle(), sizeof set_, &set_);
}

}  // namespace ropewalk::cpu
