// The few declarations that this needs stand here, since a toolkit may come without cuBLAS.
#include "ropewalk/cuda/runtime/cublas_lt.h"

#include <dlfcn.h>
#include <library_types.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "ropewalk/cuda/runtime/capture.h"

namespace ropewalk::cuda::cublas_lt {
namespace {

constexpr int kComputeFloat32 = 68;
constexpr int kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8;  // attributes of a product
constexpr int kMaxWorkspace = 1, kReductionSchemes = 3, kAlignmentOfA = 5;  // of a preference
constexpr int32_t kTransposed = 1, kBiasEpilogue = 4, kReduceInComputeType = 2;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

void* Library() {
  // The library's run path names the folder where NVIDIA's wheel puts it.
  static void* const library = [] {
    const std::string name = "libcublasLt.so." + std::to_string(CUDART_VERSION / 1000);
    void* loaded = dlopen(name.c_str(), RTLD_LAZY);
    if (!loaded) {
      std::fprintf(stderr,
                   "ropewalk: linear layers of over %d rows use a slower kernel, because cuBLASLt "
                   "did not load (%s). The extra `cuda` installs it.\n",
                   kMaxInvariantRows, dlerror());
    }
    return loaded;
  }();
  return library;
}

template <size_t kSize>
struct Name {
  constexpr Name(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize];
};

// The arguments must have the types of the C function's parameters.
template <Name kName, class... Arguments>
int TryCall(Arguments... arguments) {
  static const auto function =
      reinterpret_cast<int (*)(Arguments...)>(dlsym(Library(), kName.text));
  return function(arguments...);
}

template <Name kName, class... Arguments>
void Call(Arguments... arguments) {
  if (const int status = TryCall<kName>(arguments...))
    throw std::runtime_error(kName.text + (" failed with status " + std::to_string(status)));
}

template <Name kCreate, Name kDestroy>
struct Object {
  template <class... Arguments>
  explicit Object(Arguments... arguments) {
    Call<kCreate>(&handle, arguments...);
  }
  ~Object() { TryCall<kDestroy>(handle); }
  Object(const Object&) = delete;

  template <Name kSetter, class Value>
  void Set(int attribute, Value value) const {
    Call<kSetter>(handle, attribute, &value, sizeof value);
  }

  void* handle = nullptr;
};

constexpr Name kSetProduct = "cublasLtMatmulDescSetAttribute";
using Layout = Object<"cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy">;

// cuBLAS counts in columns, so it sees each matrix transposed.
Layout LayoutOf(DType dtype, uint64_t rows, uint64_t features, int64_t row_stride) {
  const cudaDataType type = dtype == DType::kFloat32   ? CUDA_R_32F
                            : dtype == DType::kFloat16 ? CUDA_R_16F
                                                       : CUDA_R_16BF;
  return Layout(type, features, rows, row_stride);
}

void* HandleOf(int device) {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  const std::lock_guard lock(mutex);
  void*& handle = handles[device];
  if (!handle) {
    const RelaxedCapture relaxed;
    Call<"cublasLtCreate">(&handle);
  }
  return handle;
}

// All that the choice of a kernel depends on.
struct Problem {
  int device;
  DType dtype, out_dtype;
  int rows, in_features, out_features;
  int64_t weight_stride, x_stride, addend_stride, out_stride;
  bool has_bias;
  auto operator<=>(const Problem&) const = default;
};

struct Plan {
  explicit Plan(const Problem& p)
      : handle(HandleOf(p.device)),
        a(LayoutOf(p.dtype, p.out_features, p.in_features, p.weight_stride)),
        b(LayoutOf(p.dtype, p.rows, p.in_features, p.x_stride)),
        c(LayoutOf(p.out_dtype, p.rows, p.out_features, p.addend_stride)),
        d(LayoutOf(p.out_dtype, p.rows, p.out_features, p.out_stride)),
        product(kComputeFloat32, CUDA_R_32F) {
    product.Set<kSetProduct>(kTransposeA, kTransposed);
    if (p.has_bias) product.Set<kSetProduct>(kEpilogue, kBiasEpilogue);
  }

  void Choose() {
    const Object<"cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy"> preference;
    constexpr Name kSetPreference = "cublasLtMatmulPreferenceSetAttribute";
    preference.Set<kSetPreference>(kMaxWorkspace, kWorkspaceBytes);
    preference.Set<kSetPreference>(kReductionSchemes, kReduceInComputeType);
    for (int matrix = 0; matrix < 4; ++matrix)
      preference.Set<kSetPreference>(kAlignmentOfA + matrix, uint32_t{16});
    Call<"cublasLtMatmulAlgoGetHeuristic">(handle, product.handle, a.handle, b.handle, c.handle,
                                           d.handle, preference.handle, 1, &best, &found);
    if (found == 0) throw std::runtime_error("cuBLASLt has no kernel for this product");
  }

  void* handle;
  Layout a, b, c, d;
  Object<"cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy"> product;
  Heuristic best;
  int found = 0;
};

// A model's layers repeat a few problems, and planning one takes longer than its launch.
Plan& PlanOf(const Problem& problem) {
  constexpr size_t kMostPlans = 256;
  thread_local std::map<Problem, Plan> plans;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.try_emplace(problem, problem).first->second;
}

}  // namespace

bool IsAvailable() { return Library(); }

void Run(const Gemm& gemm, void* workspace, Stream stream) {
  const Projection& projection = gemm.projection;
  const Matrix<const void> addend =
      gemm.addend ? gemm.addend : Matrix<const void>{gemm.out.data, gemm.out.row_stride};
  Plan& plan = PlanOf({stream.device, gemm.dtype, gemm.out_dtype, gemm.rows, gemm.in_features,
                       projection.out_features, projection.weight.row_stride, gemm.x.row_stride,
                       addend.row_stride, gemm.out.row_stride, projection.bias != nullptr});
  if (projection.bias) plan.product.Set<kSetProduct>(kBiasPointer, projection.bias);
  if (!plan.found) plan.Choose();
  const float alpha = 1.0f, beta = gemm.addend ? 1.0f : 0.0f;
  Call<"cublasLtMatmul">(plan.handle, plan.product.handle, &alpha, projection.weight.data,
                         plan.a.handle, gemm.x.data, plan.b.handle, &beta, addend.data,
                         plan.c.handle, gemm.out.data, plan.d.handle, plan.best.algorithm,
                         workspace, kWorkspaceBytes, Handle(stream));
}

}  // namespace ropewalk::cuda::cublas_lt
