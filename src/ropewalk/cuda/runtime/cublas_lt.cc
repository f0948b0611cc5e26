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

}  // namespace

bool IsAvailable() { return Library(); }

void Run(const Gemm& gemm, void* workspace, Stream stream) {
  const Projection& projection = gemm.projection;
  const Matrix<const void> addend =
      gemm.addend ? gemm.addend : Matrix<const void>{gemm.out.data, gemm.out.row_stride};
  const Layout a =
      LayoutOf(gemm.dtype, projection.out_features, gemm.in_features, projection.weight.row_stride);
  const Layout b = LayoutOf(gemm.dtype, gemm.rows, gemm.in_features, gemm.x.row_stride);
  const Layout c = LayoutOf(gemm.out_dtype, gemm.rows, projection.out_features, addend.row_stride);
  const Layout d =
      LayoutOf(gemm.out_dtype, gemm.rows, projection.out_features, gemm.out.row_stride);

  const Object<"cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy"> product(kComputeFloat32,
                                                                                CUDA_R_32F);
  constexpr Name kSetProduct = "cublasLtMatmulDescSetAttribute";
  product.Set<kSetProduct>(kTransposeA, kTransposed);
  if (projection.bias) {
    product.Set<kSetProduct>(kEpilogue, kBiasEpilogue);
    product.Set<kSetProduct>(kBiasPointer, projection.bias);
  }
  const Object<"cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy"> preference;
  constexpr Name kSetPreference = "cublasLtMatmulPreferenceSetAttribute";
  preference.Set<kSetPreference>(kMaxWorkspace, kWorkspaceBytes);
  preference.Set<kSetPreference>(kReductionSchemes, kReduceInComputeType);
  for (int matrix = 0; matrix < 4; ++matrix)
    preference.Set<kSetPreference>(kAlignmentOfA + matrix, uint32_t{16});

  void* const handle = HandleOf(stream.device);
  Heuristic best;
  int found = 0;
  Call<"cublasLtMatmulAlgoGetHeuristic">(handle, product.handle, a.handle, b.handle, c.handle,
                                         d.handle, preference.handle, 1, &best, &found);
  if (found == 0) throw std::runtime_error("cuBLASLt has no kernel for this product");
  const float alpha = 1.0f, beta = gemm.addend ? 1.0f : 0.0f;
  Call<"cublasLtMatmul">(handle, product.handle, &alpha, projection.weight.data, a.handle,
                         gemm.x.data, b.handle, &beta, addend.data, c.handle, gemm.out.data,
                         d.handle, best.algorithm, workspace, kWorkspaceBytes, Handle(stream));
}

}  // namespace ropewalk::cuda::cublas_lt
