// Argmax and sampling, as core/sampling.h defines them: a block for each row, and no sort.
//
// Top-k is a radix select. Top-p is by rejection: a draw that lies outside the nucleus rules out
// every token that is no likelier, and the same noise then draws among the rest.
#include "ropewalk/core/sampling.h"
#include "ropewalk/cuda/primitives/vectors.cuh"
#include "ropewalk/cuda/ptx/pdl.cuh"
#include "ropewalk/cuda/ptx/sync.cuh"
#include "ropewalk/cuda/runtime/launch.h"

namespace ropewalk::cuda {
namespace {

using namespace sampling;

constexpr int kThreads = 1024;
// One block reads a long row too slowly, so for an argmax of few rows a cluster shares it.
constexpr int kParts = 8;
constexpr int kLongRow = 1 << 15;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

struct Shared {
  alignas(16) uint64_t best;  // other blocks read 16 bytes
  alignas(16) uint64_t warps[kThreads / 32];
  uint32_t bins[kBins];
};

// Every method is for the whole block, and gives all threads the same result.
template <class T>
class Row {
 public:
  __device__ __forceinline__ Row(const SampleParams& p, Shared& shared, int parts)
      : p_(p),
        shared_(shared),
        parts_(parts),
        first_(blockIdx.x % parts * CeilDiv(p.vocab_size, parts)),
        size_(min(CeilDiv(p.vocab_size, parts), p.vocab_size - first_)),
        logits_(RowOf<T>(p.logits, blockIdx.x / parts) + first_) {}

  __device__ __forceinline__ int Choose() const {
    uint32_t key = 0;
    int token = 0;
    ForEach([&](int other, float logit) {
      if (const uint32_t other_key = OrderKey(logit); other_key > key)
        key = other_key, token = other;
    });
    if (parts_ > 1) return FirstHighestInCluster(key, first_ + token);
    token = FirstHighest(key, token);
    const float peak = static_cast<float>(logits_[token]);
    if (p_.temperature == 0.0f || !IsFinite(OrderKey(peak))) return token;

    uint32_t lowest = p_.top_k > 0 && p_.top_k < p_.vocab_size ? KthKey(p_.top_k) : 0;
    const bool nucleus = p_.top_p < 1.0f;
    const uint64_t wanted = nucleus ? MassWanted(MassFrom(lowest, peak), p_.top_p) : 0;
    for (;;) {
      const int drawn = Draw(lowest, peak, token);
      lowest = OrderKey(static_cast<float>(logits_[drawn])) + 1;
      if (!nucleus || MassFrom(lowest, peak) < wanted) return drawn;
    }
  }

 private:
  // A thread meets its tokens in rising order.
  template <class Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    constexpr int kWidth = 16 / sizeof(T), kBatch = 4, kStep = kThreads * kWidth;
    // The two ends of a row may not fill an aligned vector.
    const int skew = reinterpret_cast<uintptr_t>(logits_) % 16 / sizeof(T);
    const int head = min(size_, (kWidth - skew) % kWidth);
    if (threadIdx.x < head) visit(threadIdx.x, static_cast<float>(logits_[threadIdx.x]));
    const int end = head + (size_ - head) / kWidth * kWidth;
#pragma unroll 1
    for (int first = head + threadIdx.x * kWidth; first < end; first += kBatch * kStep) {
      Vector<T, kWidth> logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        logits[i] = LoadVector<kWidth, true>(logits_ + first + i * kStep, end - first - i * kStep);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStep >= end) break;
#pragma unroll
        for (int j = 0; j < kWidth; ++j)
          visit(first + i * kStep + j, static_cast<float>(logits[i][j]));
      }
    }
    if (const int last = end + threadIdx.x; last < size_)
      visit(last, static_cast<float>(logits_[last]));
  }

  template <class Combine>
  __device__ __forceinline__ uint64_t Reduce(uint64_t value, Combine combine) const {
    const auto over_warp = [&] {
      for (int step = 16; step > 0; step /= 2)
        value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    };
    over_warp();
    __syncthreads();
    if (Lane() == 0) shared_.warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = shared_.warps[Lane()];
    over_warp();
    return value;
  }

  __device__ __forceinline__ uint64_t Highest(uint64_t value) const {
    return Reduce(value, [](uint64_t a, uint64_t b) { return Max(a, b); });
  }

  __device__ __forceinline__ int FirstHighest(uint32_t key, uint32_t token) const {
    return ~static_cast<uint32_t>(Highest(uint64_t{key} << 32 | ~token));
  }

  __device__ __forceinline__ int FirstHighestInCluster(uint32_t key, uint32_t token) const {
    uint64_t best = Highest(uint64_t{key} << 32 | ~token);
    if constexpr (ptx::kHopper) {
      if (threadIdx.x == 0) shared_.best = best;
      ptx::ArriveCluster();
      ptx::WaitCluster();
      if (threadIdx.x < parts_) {
        const float4 word = ptx::LoadFromBlock(ptx::SharedAddress(&shared_.best), threadIdx.x);
        best = uint64_t{__float_as_uint(word.y)} << 32 | __float_as_uint(word.x);
      }
      best = Highest(best);
      // A block stays while others may read from it.
      ptx::ArriveClusterRelaxed();
      ptx::WaitCluster();
    }
    return ~static_cast<uint32_t>(best);
  }

  // A histogram of the next digit, among the keys that have the digits found so far.
  __device__ __forceinline__ uint32_t KthKey(uint32_t k) const {
    constexpr int kThreadBins = kBins / kThreads;
    uint32_t prefix = 0, known = 0;
#pragma unroll 1
    for (int shift = 32 - kDigitBits; known != ~0u; shift = max(shift - kDigitBits, 0)) {
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared_.bins[bin] = 0;
      __syncthreads();
      ForEach([&](int, float logit) {
        const uint32_t key = OrderKey(logit);
        if ((key & known) == prefix) atomicAdd(shared_.bins + (key >> shift) % kBins, 1);
      });
      __syncthreads();
      // A prefix sum from the highest bin down.
      const int top = kBins - 1 - threadIdx.x * kThreadBins;
      uint32_t own = 0;
      for (int i = 0; i < kThreadBins; ++i) own += shared_.bins[top - i];
      uint32_t through = own;
      for (int step = 1; step < 32; step *= 2) {
        const uint32_t earlier = __shfl_up_sync(kAllLanes, through, step);
        if (Lane() >= step) through += earlier;
      }
      if (Lane() == 31) shared_.warps[threadIdx.x / 32] = through;
      __syncthreads();
      const uint32_t of_warp = Lane() < threadIdx.x / 32 ? shared_.warps[Lane()] : 0;
      uint32_t above = __reduce_add_sync(kAllLanes, of_warp) + through - own;
      uint64_t found = 0;
      for (int bin = top; bin > top - kThreadBins; above += shared_.bins[bin--]) {
        if (above < k && k <= above + shared_.bins[bin]) found = uint64_t{k - above} << 32 | bin;
      }
      found = Highest(found);
      k = found >> 32;
      prefix |= static_cast<uint32_t>(found) << shift;
      known |= uint32_t{kBins - 1} << shift;
    }
    return prefix;
  }

  __device__ __forceinline__ uint64_t MassFrom(uint32_t lowest, float peak) const {
    uint64_t mass = 0;
    ForEach([&](int, float logit) {
      if (OrderKey(logit) >= lowest) mass += Mass(Score(logit, peak, p_.temperature));
    });
    return Reduce(mass, [](uint64_t a, uint64_t b) { return a + b; });
  }

  // Gumbel-max. The peak scores its own noise, so a token that cannot pass that needs no
  // logarithms.
  __device__ __forceinline__ int Draw(uint32_t lowest, float peak, int peak_token) const {
    const uint64_t state = RowState(p_.seed, p_.counters[blockIdx.x]);
    float best = Gumbel(Hash(state, peak_token));
    int token = peak_token;
    ForEach([&](int other, float logit) {
      if (OrderKey(logit) < lowest) return;
      const float score = Score(logit, peak, p_.temperature);
      const uint64_t bits = Hash(state, other);
      if (score + 0.7f * (__clzll(bits) + 1) < best) return;
      const float noisy = score + Gumbel(bits);
      if (noisy > best || (noisy == best && other < token)) best = noisy, token = other;
    });
    return FirstHighest(OrderKey(best), token);
  }

  const SampleParams& p_;
  Shared& shared_;
  const int parts_, first_, size_;
  const T* logits_;
};

template <class T>
__global__ void __launch_bounds__(kThreads) SampleKernel(const __grid_constant__ SampleParams p) {
  __shared__ Shared shared;
  ptx::PdlWaitAndTrigger();
  const int parts = gridDim.x / p.num_rows, row = blockIdx.x / parts;
  const int token = Row<T>(p, shared, parts).Choose();
  if (threadIdx.x > 0 || blockIdx.x % parts > 0) return;
  if (p.out_is_int64) {
    static_cast<int64_t*>(p.out)[row] = token;
  } else {
    static_cast<int32_t*>(p.out)[row] = token;
  }
}

}  // namespace

void Run(const SampleParams& p, Stream stream) {
  const DeviceScope scope(stream.device);
  VisitElement(p.dtype, [&]<class T>(T) {
    const Kernel kernel(SampleKernel<T>, stream, kThreads);
    const bool shared = p.temperature == 0.0f && p.vocab_size >= kLongRow &&
                        kernel.BuiltForHopper() && PropertiesOf(stream.device).has_clusters &&
                        p.num_rows <= PropertiesOf(stream.device).multiprocessors / kParts;
    const int parts = shared ? kParts : 1;
    kernel.Launch(p.num_rows * parts, &p, true, parts);
  });
}

}  // namespace ropewalk::cuda
