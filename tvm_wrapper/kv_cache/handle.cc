#include "tvm_wrapper/kv_cache/handle.h"

#include <tvm/ffi/container/shape.h>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/registry.h"
#include "tvm_wrapper/kv_cache/interface.h"
#include "tvm_wrapper/kv_cache/tvm_cache.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;
namespace json = ffi::json;

constexpr char kName[] = "_open_cache";

std::vector<int64_t> Unpack(const ffi::Bytes& bytes) {
  std::vector<int64_t> numbers(bytes.size() / sizeof(int64_t));
  std::copy_n(bytes.data(), numbers.size() * sizeof(int64_t),
              reinterpret_cast<char*>(numbers.data()));
  return numbers;
}

void Begin(PagedCache& cache, ffi::Bytes ids, ffi::Bytes lengths, ffi::Optional<ffi::Bytes> parents,
           ffi::Optional<ffi::Bytes> positions) {
  const std::vector<int64_t> batch = Unpack(ids), nodes = Unpack(parents.value_or(ffi::Bytes()));
  const std::vector<int64_t> places = Unpack(positions.value_or(ffi::Bytes()));
  // TVM only reserves by it, so the builtin takes more.
  if (const int32_t most = cache.settings().sizes.max_batch_size; std::ssize(batch) > most) {
    ops::Refuse("the step has ", batch.size(), " sequences, expected at most max_batch_size, ",
                most);
  }
  cache.BeginStep(batch, Unpack(lengths),
                  parents.has_value() ? std::optional(std::span(nodes)) : std::nullopt,
                  positions.has_value() ? std::optional(std::span(places)) : std::nullopt);
  for (cache::Sequence* sequence : cache.table().step()) sequence->unconfirmed = 0;
}

// The description and, for a cache of ours, forms of the builtins that keep none of TVM's habits.
ffi::Any Open(ffi::AnyView object) {
  PagedCache* cache = PagedCacheOf(object);
  if (!cache) return DescriptionOfTvmCache(kName, object);
  json::Object opened = Describe(cache->settings(), cache->device());
  const auto add = [&]<class... Arguments>(const char* key, const char* name,
                                           void (*call)(PagedCache&, Arguments...)) {
    opened.Set(key, ffi::Function::FromTyped([=, owner = ffi::Any(object)](Arguments... arguments) {
                 Named(name, [&] { call(*cache, arguments...); });
               }));
  };
  add("begin", "KVCache.step", Begin);
  add("end", "KVCache.step", +[](PagedCache& c) { c.EndStep(/*strict=*/true); });
  add("undo", "KVCache.step", +[](PagedCache& c) { c.UndoStep(); });
  add(
      "window", "KVCache.window", +[](PagedCache& c, int64_t id, int64_t size, int64_t sinks) {
        c.table().SetWindow(id, size, sinks);
      });
  add(
      "commit", "KVCache.commit", +[](PagedCache& c, ffi::Shape ids, ffi::Shape leaves) {
        c.table().Commit({ids.data(), ids.size()}, {leaves.data(), leaves.size()}, false);
      });
  // -1 for an unknown id. `in_step` counts the open step, however far it has come.
  opened.Set("length",
             ffi::Function::FromTyped([cache, owner = ffi::Any(object)](int64_t id, bool in_step) {
               const cache::Sequence* sequence = cache->AnyTable().Find(id);
               if (!sequence) return -1;
               const int32_t length = cache->AnyTable().Length(id);
               return in_step && sequence->new_tokens ? sequence->length : length;
             }));
  return opened;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal(std::string("ropewalk.") + kName, "(cache: any) -> dict",
                          ffi::Function::FromPacked([](ffi::PackedArgs args, ffi::Any* result) {
                            if (args.size() != 1)
                              adapter::Raise("TypeError", kName, "expected 1 argument (cache)");
                            *result = Open(args[0]);
                          }));
}

}  // namespace

json::Object Describe(const Settings& settings, const ops::Device& device) {
  json::Array outputs;
  for (const LayerSettings& layer : settings.layers) {
    outputs.push_back(json::Array{layer.num_qo_heads, layer.v_head_dim});
  }
  return {{"outputs", outputs},
          {"device", device.is_cuda ? "cuda:" + std::to_string(device.id) : "cpu"},
          {"stream", reinterpret_cast<int64_t>(device.stream)}};
}

}  // namespace ropewalk::kv_cache
