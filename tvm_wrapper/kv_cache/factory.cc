// ropewalk.create_paged_kv_cache.
// Compiled models call this function, so its signature never changes; the settings carry a version.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <stdexcept>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/builtin.h"
#include "tvm_wrapper/kv_cache/handle.h"
#include "tvm_wrapper/kv_cache/interface.h"
#include "tvm_wrapper/kv_cache/tvm_cache.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;

constexpr char kName[] = "create_paged_kv_cache";

template <class T>
T Argument(ffi::AnyView value, const char* name, const char* expected) {
  // tvm-ffi would turn None into a null reference.
  if (auto typed = value.try_cast<T>(); typed && value != nullptr) return *std::move(typed);
  adapter::Raise("TypeError", kName,
                 name + (" is a " + value.GetTypeKey()) + ", expected " + expected);
}

ops::Device DeviceOf(const ffi::Tensor& tensor, const char* name) {
  const DLDevice device = tensor.device();
  if (device.device_type == kDLCPU) return {};
  if (device.device_type == kDLCUDA) {
    return {true, device.device_id, TVMFFIEnvGetStream(kDLCUDA, device.device_id)};
  }
  throw std::invalid_argument(name +
                              (" is on a device of type " + std::to_string(device.device_type)) +
                              ", expected the CPU or CUDA");
}

DType DTypeOf(const ffi::Tensor& example) {
  const std::string name = ffi::DLDataTypeToString(example.dtype());
  if (name == "float16") return DType::kFloat16;
  if (name == "bfloat16") return DType::kBFloat16;
  if (name == "float32") return DType::kFloat32;
  throw std::invalid_argument("dtype is " + name + ", expected float16, bfloat16 or float32");
}

// As in TVM, anything but a tensor means none.
std::vector<float> LongRopeFactors(ffi::AnyView value) {
  const auto tensor = value.as<ffi::Tensor>();
  if (!tensor || value == nullptr) return {};
  if (tensor->dtype() != DLDataType{kDLFloat, 32, 1} || tensor->ndim() != 1 ||
      tensor->size(0) < 2 || tensor->size(0) > kMaxRotaryDim || !tensor->IsContiguous()) {
    throw std::invalid_argument(
        "rope_ext_factors is another tensor, expected float32[rotary_dim]: the long factors, then "
        "the short ones");
  }
  std::vector<float> factors(tensor->size(0));
  ops::CopyToHost(factors.data(), static_cast<char*>(tensor->data_ptr()) + tensor->byte_offset(),
                  factors.size() * sizeof(float), DeviceOf(*tensor, "rope_ext_factors"));
  return factors;
}

void CheckPartition(const ffi::Shape& partition, const Settings& settings) {
  if (partition.size() >= 2 && partition[0] == 0 &&
      partition.back() == std::ssize(settings.layers) &&
      std::adjacent_find(partition.begin(), partition.end(), std::greater_equal()) ==
          partition.end()) {
    return;
  }
  throw std::invalid_argument(
      "layer_partition is another list, expected one that rises from 0 to " +
      std::to_string(settings.layers.size()));
}

// Refuses what the pages cannot hold.
void CheckKvDType(const Settings& settings, DType dtype) {
  const std::string name = ffi::DLDataTypeToString(DataTypeOf(dtype));
  if (settings.IsFp8() ? dtype != DType::kFloat32
                       : settings.kv_dtype.empty() || settings.kv_dtype == name)
    return;
  ops::Refuse("kv_dtype is ", settings.kv_dtype, " and dtype ", name,
              ", expected the same, or FP8 under float16 or bfloat16");
}

// Unknown unless our own page table is to serve.
Interface ChooseInterface(const Settings& settings, const ffi::Shape& partition) {
  if (settings.manager == "tvm") return Interface::kUnknown;
  Builtin("kv_state_begin_forward");  // says so if TVM's runtime is not loaded
  const Interface interface = RecognizeInterface();
  // Only TVM's cache can learn which stage its Disco worker runs.
  const char* obstacle = partition.size() > 2 ? "the model has pipeline stages"
                         : interface == Interface::kUnknown
                             ? "this TVM's cache interface is unknown"
                             : nullptr;
  if (!obstacle) return interface;
  if (settings.manager == "ropewalk") ops::Refuse("manager is \"ropewalk\", but ", obstacle);
  static std::once_flag logged;
  std::call_once(logged, [obstacle] {
    std::fprintf(stderr, "ropewalk: %s, so TVM manages the pages, as with manager=\"tvm\"\n",
                 obstacle);
  });
  return Interface::kUnknown;
}

ffi::ObjectRef Create(ffi::PackedArgs args) {
  if (args.size() != 5) {
    adapter::Raise("TypeError", kName,
                   "got " + std::to_string(args.size()) +
                       " arguments, expected 5 (sizes, layer_partition, settings, example, "
                       "rope_ext_factors)");
  }
  const auto size_list = Argument<ffi::Shape>(args[0], "sizes", "a Shape");
  const auto partition = Argument<ffi::Shape>(args[1], "layer_partition", "a Shape");
  const auto text = Argument<std::string>(args[2], "settings", "a str");
  const auto example = Argument<ffi::Tensor>(args[3], "example", "a tensor");

  Settings settings =
      Settings::Parse(text, {size_list.data(), size_list.size()}, LongRopeFactors(args[4]));
  CheckPartition(partition, settings);
  const DType dtype = DTypeOf(example);
  CheckKvDType(settings, dtype);
  const ops::Device device = DeviceOf(example, "example");
  ops::Check(MergeParams{.head_dim = 1}, device);  // refuses a device that this build lacks
  const Interface interface = ChooseInterface(settings, partition);
  if (interface != Interface::kUnknown) {
    return MakeCacheObject(interface, std::move(settings), dtype, device);
  }
  return CreateInTvm(settings, partition, example, device, Describe(settings, device));
}

// Lets a model fail as it is built, and not only when it runs.
constexpr adapter::Signature kCheckSettings("_check_cache_settings",
                                            "settings: str, num_rope_ext_factors: int");

void CheckSettings(const adapter::Call<kCheckSettings>&, std::string_view text, int64_t factors) {
  constexpr int64_t kSmallest[] = {1, 1, 1, 1, 0};
  const std::vector<float> ones(Clamp<int64_t>(factors, 0, kMaxRotaryDim), 1.0f);
  const Settings settings = Settings::Parse(text, kSmallest, ones);
  if (settings.manager == "tvm") settings.RequireServedBySlots();
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal(std::string("ropewalk.") + kName,
                          "(sizes: Shape, layer_partition: Shape, settings: str, example: Tensor, "
                          "rope_ext_factors: any) -> cache",
                          ffi::Function::FromPacked([](ffi::PackedArgs args, ffi::Any* result) {
                            try {
                              *result = Create(args);
                            } catch (...) {
                              adapter::RethrowFrom(kName);
                            }
                          }));
  adapter::Register<kCheckSettings>(CheckSettings);
}

}  // namespace
}  // namespace ropewalk::kv_cache
