// The thread pool and its settings. Build with -DROPEWALK_SANITIZE=thread to look for races.
#include "ropewalk/cpu/thread_pool.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <fstream>
#include <latch>
#include <mutex>
#include <set>

#include "cpu/fixtures.h"
#include "harness.h"
#include "ropewalk/cpu/processors.h"

using namespace ropewalk::cpu;
namespace fs = std::filesystem;

// A forked child starts threads here on purpose.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {
  return "die_after_fork=0";
}

namespace {

bool RunsEachOnce(ThreadPool& pool, int count, int threads) {
  std::vector<int> runs(count);
  pool.Run(count, threads, [&](int64_t i) { ++runs[i]; });
  return runs == std::vector<int>(count, 1);
}

// Returns only if every thread of the pool takes part.
template <class Body>
void OnEveryThread(ThreadPool& pool, Body body) {
  std::latch arrived(pool.size());
  pool.Run(pool.size(), pool.size(), [&](int64_t) {
    arrived.arrive_and_wait();
    body();
  });
}

int AllowedHere() {
  cpu_set_t set;
  sched_getaffinity(0, sizeof set, &set);
  return CPU_COUNT(&set);
}

void Write(const fs::path& path, const char* text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

}  // namespace

TEST(RunsEveryTaskOnce) {
  ThreadPool pool(5);
  for (int round = 0; round < 3000; ++round) CHECK(RunsEachOnce(pool, round % 41, 1 + round % 7));
}

TEST(UsesNoMoreThreadsThanAsked) {
  ThreadPool pool(6);
  OnEveryThread(pool, [] {});
  std::mutex mutex;
  std::set<std::thread::id> used;
  pool.Run(200, 2, [&](int64_t) {
    std::this_thread::yield();
    const std::lock_guard lock(mutex);
    used.insert(std::this_thread::get_id());
  });
  CHECK(used.size() <= 2, used.size());
}

TEST(WakesWorkersThatSleep) {
  ThreadPool pool(9);
  std::atomic<int> arrivals = 0;
  for (int round = 0; round < 60; ++round) {
    std::this_thread::sleep_for(std::chrono::microseconds(25 * round));
    OnEveryThread(pool, [&] { ++arrivals; });
  }
  CHECK_EQ(arrivals.load(), 60 * 9);
}

TEST(ServesCallersAtOnceAndNested) {
  ThreadPool pool(4);
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> callers;
    for (int caller = 0; caller < 4; ++caller) {
      callers.emplace_back([&] {
        for (int round = 0; round < 500; ++round) wrong += !RunsEachOnce(pool, round % 60, 4);
        pool.Run(8, 4, [&](int64_t) { wrong += !RunsEachOnce(pool, 10, 4); });
      });
    }
  }
  CHECK_EQ(wrong.load(), 0);
}

TEST(HandsAnExceptionToTheCaller) {
  ThreadPool pool(3);
  CHECK_THROWS(OnEveryThread(pool, [] { throw std::runtime_error("no memory"); }), "no memory");
  CHECK(RunsEachOnce(pool, 50, 3));
}

TEST(TasksIgnoreTheCallersRoundingMode) {
  ThreadPool pool(3);
  const auto rounds_up = [] {
    const volatile float tiny = 1e-20f;
    return 1.0f + tiny > 1.0f;
  };
  std::atomic<int> affected = 0;
  std::fesetround(FE_UPWARD);
  OnEveryThread(pool, [&] { affected += rounds_up(); });
  const volatile bool kept = rounds_up();
  std::fesetround(FE_TONEAREST);
  CHECK(kept && affected == 0);
}

TEST(WorkersRunWhereTheirCallerMay) {
  ThreadPool pool(3), fitted(3, true);
  const auto total_allowed = [&] {
    std::atomic<int> total = 0;
    OnEveryThread(pool, [&] { total += AllowedHere(); });
    return total.load();
  };
  CHECK_EQ(total_allowed(), 3 * AllowedHere());
  int pinned = 0;
  std::atomic<int> by_workers = 0;
  std::thread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    pinned = total_allowed();
    const std::thread::id caller = std::this_thread::get_id();
    fitted.Run(1000, 3, [&](int64_t) {
      by_workers += std::this_thread::get_id() != caller;
      std::this_thread::yield();
    });
  }).join();
  CHECK_EQ(pinned, 3);
  CHECK_EQ(by_workers.load(), 0);
  CHECK_EQ(total_allowed(), 3 * AllowedHere());
}

TEST(ThreadCountFromTheEnvironment) {
  for (const char* name : {"ROPEWALK_NUM_THREADS", "TVM_NUM_THREADS"}) unsetenv(name);
  setenv("OMP_NUM_THREADS", "auto", 1);
  CHECK(!RequestedThreadCount());
  CHECK(UsableProcessors() >= 1 && UsableProcessors() <= AllowedHere());
  setenv("OMP_NUM_THREADS", "7,2", 1);
  CHECK_EQ(RequestedThreadCount().value(), 7);
  setenv("TVM_NUM_THREADS", "5", 1);
  CHECK_EQ(RequestedThreadCount().value(), 5);
  for (const char* bad : {"0", "-1", "2x", "99999999999"}) {
    setenv("ROPEWALK_NUM_THREADS", bad, 1);
    CHECK_THROWS(RequestedThreadCount(), std::string("ROPEWALK_NUM_THREADS is '") + bad);
  }
  setenv("ROPEWALK_NUM_THREADS", "3", 1);
  CHECK_EQ(RequestedThreadCount().value(), 3);
}

TEST(CgroupQuotas) {
  const fs::path root = fs::temp_directory_path() / ("ropewalk-cgroup-" + std::to_string(getpid()));
  Write(root / "v2", "0::/a/b\n");
  Write(root / "a/b/cpu.max", "max 100000\n");
  const std::optional<int> none = CgroupQuota(root / "v2", root);
  Write(root / "a/cpu.max", "250000 100000\n");
  Write(root / "cpu.max", "800000 100000\n");
  const std::optional<int> inherited = CgroupQuota(root / "v2", root);
  Write(root / "v1", "5:cpuset:/\n4:cpu,cpuacct:/not/mounted\n");
  Write(root / "cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  Write(root / "cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  const std::optional<int> old = CgroupQuota(root / "v1", root);
  fs::remove_all(root);
  CHECK(!none && inherited == 3 && old == 1 && !CgroupQuota(root / "v2", root));
}

TEST(AnUnknownInstructionSetIsRefused) {
  CHECK_EQ(std::string(ChooseIsa("baseline").name), "baseline");
  CHECK_THROWS(ChooseIsa("mmx"), "ROPEWALK_CPU_ISA is 'mmx', expected one that this machine runs");
}

TEST(AChildForkedDuringAJobHasWorkers) {
  setenv("ROPEWALK_NUM_THREADS", "3", 1);
  std::latch running(3), forked(1);
  std::jthread caller([&] {
    OnEveryThread(ThreadPool::Shared(), [&] {
      running.count_down();
      forked.wait();
    });
  });
  running.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    std::atomic<int> threads = 0;
    OnEveryThread(ThreadPool::Shared(), [&] { ++threads; });
    _exit(threads);
  }
  forked.count_down();
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 3, status);
}
