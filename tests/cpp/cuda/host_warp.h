// CUDA's warp intrinsics on the host. Each lane is a fiber, which runs until the next intrinsic.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <type_traits>
#include <vector>

#define __device__
#define __forceinline__ inline

struct Dim {
  unsigned x = 0;
};
inline Dim threadIdx, blockIdx, gridDim;

class HostWarp {
 public:
  using Values = std::array<int64_t, 32>;

  // `body` must not throw, and all lanes must reach the same intrinsics.
  static void Run(std::function<void()> body) {
    static std::vector<char> stacks(32 * kStackBytes);
    body_ = std::move(body);
    for (int lane = 0; lane < 32; ++lane) {
      getcontext(&lanes_[lane]);
      lanes_[lane].uc_stack = {&stacks[lane * kStackBytes], 0, kStackBytes};
      lanes_[lane].uc_link = &caller_;
      makecontext(&lanes_[lane], [] { body_(); }, 0);
    }
    for (threadIdx.x = 0; threadIdx.x < 32; ++threadIdx.x)
      swapcontext(&caller_, &lanes_[threadIdx.x]);
  }

  // What each lane gives.
  static const Values& Exchange(int64_t value) {
    const unsigned lane = threadIdx.x;
    given_[lane] = value;
    if (lane == 31) taken_ = given_;
    threadIdx.x = (lane + 1) % 32;
    swapcontext(&lanes_[lane], &lanes_[threadIdx.x]);
    return taken_;
  }

 private:
  static constexpr size_t kStackBytes = 1 << 17;
  static inline std::function<void()> body_;
  static inline ucontext_t caller_, lanes_[32];
  static inline Values given_, taken_;
};

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return HostWarp::Exchange(value)[lane & 31];
}
template <class T>
T __shfl_up_sync(unsigned, T value, unsigned step) {
  return __shfl_sync(~0u, value, threadIdx.x < step ? threadIdx.x : threadIdx.x - step);
}
template <class T>
T __reduce_add_sync(unsigned, T value) {
  const HostWarp::Values& all = HostWarp::Exchange(value);
  return std::reduce(all.begin(), all.end());
}
inline int __reduce_max_sync(unsigned, int value) {
  return std::ranges::max(HostWarp::Exchange(value));
}
inline int __reduce_min_sync(unsigned, int value) {
  return std::ranges::min(HostWarp::Exchange(value));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  return __reduce_add_sync(~0u, unsigned{vote} << threadIdx.x);
}
inline bool __any_sync(unsigned, bool vote) { return __ballot_sync(~0u, vote); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class A, class B>
auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
auto max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

// The tests hand out tile indices themselves.
uint32_t atomicAdd(uint32_t*, uint32_t);
uint32_t atomicInc(uint32_t*, uint32_t);
