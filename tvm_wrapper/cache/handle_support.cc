// What Python's KVCache asks of a cache. These functions are private to the package.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/extra/json.h>

#include <string>

#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/adapter/registry.h"
#include "tvm_wrapper/cache/known_caches.h"

namespace ropewalk::cache {
namespace {

namespace ffi = tvm::ffi;

ffi::Any Describe(CacheState& state) {
  const Settings& settings = state.settings();
  const ops::Device& device = state.device();
  ffi::json::Array kinds;
  for (const LayerKind kind : settings.layers) kinds.push_back(NameOf(kind));
  const char* dtype = state.dtype() == DType::kFloat32   ? "float32"
                      : state.dtype() == DType::kFloat16 ? "float16"
                                                         : "bfloat16";
  return ffi::json::Stringify(
      ffi::json::Object{{"attn_kind", kinds},
                        {"num_qo_heads", settings.num_qo_heads},
                        {"num_kv_heads", settings.num_kv_heads},
                        {"head_dim", settings.head_dim},
                        {"v_head_dim", settings.v_head_dim},
                        {"layer_sliding_window_size", settings.layer_window},
                        {"rope_mode", NameOf(state.rope_mode())},
                        {"max_batch_size", state.sizes().max_batch_size},
                        {"prefill_chunk_size", state.sizes().prefill_chunk_size},
                        {"page_size", state.sizes().page_size},
                        {"support_sliding_window", state.sizes().sequence_windows},
                        {"dtype", dtype},
                        {"device", device.is_cuda ? "cuda" : "cpu"},
                        {"device_index", device.id},
                        {"stream", reinterpret_cast<int64_t>(device.stream)}});
}

ffi::Any ForgetStoredLayers(CacheState& state) {
  state.ForgetStoredLayers();
  return nullptr;
}

ffi::Any UnstoredLayers(CacheState& state) { return ffi::Shape(state.UnstoredLayers()); }

void Register(const char* name, const char* signature, ffi::Any (*function)(CacheState&)) {
  adapter::RegisterGlobal(
      std::string("ropewalk.") + name, signature,
      ffi::Function::FromPacked([name, function](ffi::PackedArgs args, ffi::Any* result) {
        if (args.size() != 1) {
          adapter::Raise("TypeError", name,
                         "got " + std::to_string(args.size()) + " arguments, expected 1 (cache)");
        }
        *result = function(*StateOf(name, args[0]));
      }));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  Register("_describe_cache", "(cache: any) -> str", Describe);
  Register("_forget_stored_layers", "(cache: any)", ForgetStoredLayers);
  Register("_unstored_layers", "(cache: any) -> Shape", UnstoredLayers);
}

}  // namespace
}  // namespace ropewalk::cache
