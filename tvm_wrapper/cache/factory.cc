// ropewalk.create_paged_kv_cache: TVM's cache, with a fresh set of our slots in it.
// Compiled models call this function, so its signature never changes; the settings carry a version.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <stdexcept>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/cache/builtin.h"
#include "tvm_wrapper/cache/known_caches.h"
#include "tvm_wrapper/cache/slots.h"

namespace ropewalk::cache {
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

ffi::ObjectRef CreateInTvm(const std::shared_ptr<CacheState>& state, const ffi::Shape& partition,
                           const ffi::Tensor& example) {
  const Settings& s = state->settings();
  const Sizes& sizes = state->sizes();
  std::vector<int64_t> kinds;
  for (const LayerKind kind : s.layers) kinds.push_back(static_cast<int64_t>(kind));
  // TVM allocates its q, k and v buffers only if it sees a full layer. This one gets no pages.
  if (s.Has(LayerKind::kSliding) && !s.Has(LayerKind::kFull)) {
    kinds.push_back(static_cast<int64_t>(LayerKind::kFull));
  }
  const Slots slots = SlotBinder(state, /*global=*/false).BindAll();
  const auto tirx = [](const ffi::Function& slot) {
    return ffi::Array<ffi::Any>{ffi::String("tirx"), slot};
  };
  const ffi::Shape config{sizes.max_batch_size, sizes.max_total_seq_len, sizes.prefill_chunk_size,
                          sizes.page_size,      sizes.sequence_windows,  s.layer_window};
  return Builtin("paged_attention_kv_cache_create")(
             config, partition, s.num_qo_heads, s.num_kv_heads, s.head_dim, s.v_head_dim,
             ffi::Shape(kinds), /*enable_kv_transfer=*/false,
             static_cast<int64_t>(state->rope_mode()), s.rope_scale, s.rope_theta,
             /*rope_ext_factors=*/nullptr, example, slots.append, slots.append_mla,
             tirx(slots.ragged), tirx(slots.prefill), tirx(slots.decode), tirx(slots.prefill_sw),
             tirx(slots.decode_sw), tirx(slots.tree_paged), tirx(slots.tree_ragged),
             tirx(slots.mla), ffi::Array<ffi::Function>{slots.merge, slots.merge},
             slots.split_rotary, slots.copy_page,
             s.Has(LayerKind::kLatent) ? slots.debug_get_kv_mla : slots.debug_get_kv, slots.compact)
      .cast<ffi::ObjectRef>();
}

// Runs a step of one token in which no kernel is launched, to see each layer's pages.
void ProbeLayers(const ffi::ObjectRef& cache, CacheState& state, const ffi::Shape& partition,
                 const ffi::Tensor& example) {
  const Settings& s = state.settings();
  const auto empty = [&](ffi::Shape shape) {
    return TvmFunction("runtime.TVMTensorAllocWithScope")(shape, example.dtype(), example.device(),
                                                          nullptr);
  };
  const ffi::Any qkv = empty({1, s.num_qo_heads + 2 * s.num_kv_heads, s.head_dim});
  const ffi::Any out = empty({1, s.num_qo_heads, s.head_dim});
  const ffi::Any latent = empty({1, s.head_dim});
  const auto probe = [&](int64_t layer) {
    state.Probe(static_cast<int>(layer));
    if (s.Has(LayerKind::kLatent)) {
      Builtin("attention_kv_cache_append_mla_kv")(cache, layer, latent);
    } else {
      Builtin("attention_kv_cache_attention_with_fused_qkv")(cache, layer, 1.0, qkv, out);
    }
  };

  Builtin("kv_state_add_sequence")(cache, 0);
  Builtin("kv_state_begin_forward")(cache, ffi::Shape{0}, ffi::Shape{1});
  // The cache holds one pipeline stage, and says which only by refusing the layers of the others.
  for (size_t stage = 0;; ++stage) {
    try {
      for (int64_t layer = partition[stage]; layer < partition[stage + 1]; ++layer) probe(layer);
      break;
    } catch (const ffi::Error&) {
      if (stage + 2 == partition.size()) throw;
    }
  }
  state.Probe(std::nullopt);
  Builtin("kv_state_end_forward")(cache);
  Builtin("kv_state_clear")(cache);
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

  const Settings settings = Settings::Parse(text);
  const Sizes sizes = Sizes::Parse({size_list.data(), size_list.size()}, settings);
  CheckPartition(partition, settings);
  const DType dtype = DTypeOf(example);
  const ops::Device device = DeviceOf(example, "example");
  ops::Check(MergeParams{.head_dim = 1}, device);  // refuses a device that this build lacks
  const auto state = std::make_shared<CacheState>(
      settings, sizes, FrequenciesOf(settings, sizes.max_total_seq_len, LongRopeFactors(args[4])),
      dtype, device);
  ffi::ObjectRef cache;
  try {
    cache = CreateInTvm(state, partition, example);
  } catch (const ffi::Error& error) {
    if (error.message().find("num_groups") == std::string::npos) throw;
    ops::Refuse("layer_partition has ", partition.size() - 1,
                " stages, expected one for each of the Disco worker groups that TVM's cache sees");
  }
  ProbeLayers(cache, *state, partition, example);
  Remember(cache, state);
  return cache;
}

// Lets a model fail as it is built, and not only when it runs.
constexpr adapter::Signature kCheckSettings("_check_cache_settings",
                                            "settings: str, has_rope_ext_factors: bool");

void CheckSettings(const adapter::Call<kCheckSettings>&, std::string_view text, bool has_factors) {
  const Settings settings = Settings::Parse(text);
  const std::vector<float> factors(has_factors ? settings.rotary_dim.value_or(0) : 0, 1.0f);
  if (!has_factors || !factors.empty()) FrequenciesOf(settings, 1, factors);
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
}  // namespace ropewalk::cache
