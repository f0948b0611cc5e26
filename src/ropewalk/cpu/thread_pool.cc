#include "ropewalk/cpu/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#ifdef __SSE2__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace ropewalk::cpu {
namespace {

// Bridges the gaps between the calls of a step, where a wake-up would cost more than the call.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kThreadBits = 16;

int ThreadsOf(uint64_t job) { return job & ((1 << kThreadBits) - 1); }

// Keeps a caller's rounding mode or flush-to-zero from reaching the tasks that it runs itself.
class DefaultFloatMode {
 public:
#ifdef __SSE2__
  DefaultFloatMode() {
    if (Differs()) _mm_setcsr(_MM_MASK_MASK);
  }
  ~DefaultFloatMode() {
    if (Differs()) _mm_setcsr(saved_);
  }

 private:
  bool Differs() const { return (saved_ & ~_MM_EXCEPT_MASK) != _MM_MASK_MASK; }

  const unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Polls for a while, and says whether `ready` came true. It yields between bursts, as TVM's
// workers do, so that whichever pool has work gets the processor.
template <class Ready>
bool Spin(const Ready& ready) {
  using Clock = std::chrono::steady_clock;
  if (ready()) return true;
  const Clock::time_point deadline = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
#ifdef __SSE2__
      _mm_pause();
#endif
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  return false;
}

// Never destroyed, since other threads may be in a call while the process exits.
std::atomic<ThreadPool*> shared_pool = nullptr;

// The child has none of the workers, and perhaps a job that will never end.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { shared_pool = nullptr; });

}  // namespace

ThreadPool::ThreadPool(int size, bool fits_affinity)
    : size_(size), fits_affinity_(fits_affinity), shares_(new Share[size]), beds_(new Bed[size]) {}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (int worker = 1; worker < size_; ++worker) Wake(worker);
  for (std::thread& worker : workers_) worker.join();
}

ThreadPool& ThreadPool::Shared() {
  ThreadPool* pool = shared_pool;
  if (pool) return *pool;
  const std::optional<int> requested = RequestedThreadCount();
  auto fresh =
      std::make_unique<ThreadPool>(requested ? *requested : UsableProcessors(), !requested);
  return shared_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

void ThreadPool::Run(int64_t count, int threads, Job job) {
  const DefaultFloatMode mode;
  for (int64_t index = 0; index < count; ++index) {
    const int useful = static_cast<int>(std::min<int64_t>(std::min(threads, size_), count - index));
    if (useful > 1 && !taken_.exchange(true, std::memory_order_acquire)) {
      return RunTogether(index, count, useful, job);
    }
    job.call(job.task, index);
  }
}

void ThreadPool::RunTogether(int64_t first, int64_t end, int threads, Job job) {
  threads = StartWorkers(FollowCaller(threads));
  for (int i = 0; i < threads; ++i) {
    shares_[i].next.store(first + (end - first) * i / threads, std::memory_order_relaxed);
    shares_[i].end = first + (end - first) * (i + 1) / threads;
  }
  job_ = job;
  job_threads_ = threads;
  open_job_ = ++jobs_started_ << kThreadBits | threads;
  WakeFollowers(0, threads);
  Drain(0);

  open_job_ = 0;
  if (!Spin([&] { return workers_inside_ == 0; })) {
    while (const int32_t inside = workers_inside_) workers_inside_.wait(inside);
  }
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  failed_.store(false, std::memory_order_relaxed);
  taken_.store(false, std::memory_order_release);
  if (failure) std::rethrow_exception(failure);
}

// Moves the workers if the caller's affinity has changed. New ones inherit it.
int ThreadPool::FollowCaller(int threads) {
  if (const Affinity affinity = Affinity::OfThisThread(); affinity != affinity_) {
    affinity_ = affinity;
    for (std::thread& worker : workers_) affinity.ApplyTo(worker);
  }
  return fits_affinity_ ? std::min(threads, affinity_.count()) : threads;
}

// Returns how many threads there are to use, which is fewer if the system refuses one.
int ThreadPool::StartWorkers(int threads) {
  if (std::ssize(workers_) + 1 >= threads) return threads;
  // Workers inherit the blocked signals, which leaves them to the application's threads.
  sigset_t blocked, saved;
  sigemptyset(&blocked);
  for (int signal : {SIGINT, SIGTERM, SIGHUP, SIGCHLD, SIGALRM, SIGUSR1, SIGUSR2}) {
    sigaddset(&blocked, signal);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, &saved);
  try {
    for (int self = std::ssize(workers_) + 1; self < threads; ++self) {
      workers_.emplace_back([this, self] { Work(self); });
    }
  } catch (const std::exception&) {
    threads = std::ssize(workers_) + 1;
  }
  pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  return threads;
}

void ThreadPool::Drain(int self) {
  try {
    for (int i = 0; i < job_threads_; ++i) {
      Share& share = shares_[(self + i) % job_threads_];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) job_.call(job_.task, index);
      }
    }
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::Work(int self) {
#ifdef __linux__
  pthread_setname_np(pthread_self(), "ropewalk");
#endif
  const DefaultFloatMode mode;
  for (uint64_t job = 0; AwaitJob(self, job);) {
    WakeFollowers(self, ThreadsOf(job));
    // Either the caller sees this count after closing the job, or this thread sees it closed.
    ++workers_inside_;
    if (open_job_ == job) Drain(self);
    if (--workers_inside_ == 0) workers_inside_.notify_one();
  }
}

// Waits for a new job that wants this worker. Returns false when the pool stops.
bool ThreadPool::AwaitJob(int self, uint64_t& last_job) {
  uint64_t job = 0;
  const auto ready = [&] {
    job = open_job_;
    return (job != last_job && self < ThreadsOf(job)) || stopping_;
  };
  std::atomic<int32_t>& asleep = beds_[self].asleep;
  while (!Spin(ready)) {
    asleep = 1;
    if (!ready()) asleep.wait(1);
    asleep = 0;
  }
  last_job = job;
  return !stopping_;
}

void ThreadPool::Wake(int worker) {
  std::atomic<int32_t>& asleep = beds_[worker].asleep;
  if (asleep && asleep.exchange(0)) asleep.notify_one();
}

// Each wake-up is a system call, so the threads pass them on as a tree.
void ThreadPool::WakeFollowers(int self, int threads) {
  for (int worker = 2 * self + 1; worker <= 2 * self + 2 && worker < threads; ++worker)
    Wake(worker);
}

}  // namespace ropewalk::cpu
