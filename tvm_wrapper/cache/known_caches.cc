#include "tvm_wrapper/cache/known_caches.h"

#include <mutex>
#include <unordered_map>

#include "tvm_wrapper/adapter/refusals.h"

namespace ropewalk::cache {
namespace {

// A state dies with its cache's slots, so an entry expires before its address can be reused.
struct KnownCaches {
  std::mutex mutex;
  std::unordered_map<const tvm::ffi::Object*, std::weak_ptr<CacheState>> states;
};

KnownCaches& Known() {
  static auto* known = new KnownCaches;  // never destroyed: other threads may outlive `main`
  return *known;
}

}  // namespace

void Remember(const tvm::ffi::ObjectRef& cache, const std::shared_ptr<CacheState>& state) {
  const std::lock_guard lock(Known().mutex);
  std::erase_if(Known().states, [](const auto& entry) { return entry.second.expired(); });
  Known().states[cache.get()] = state;
}

std::shared_ptr<CacheState> StateOf(std::string_view function, tvm::ffi::AnyView cache) {
  {
    const std::lock_guard lock(Known().mutex);
    const auto found = Known().states.find(cache.as<tvm::ffi::Object>());
    if (found != Known().states.end()) {
      if (auto state = found->second.lock()) return state;
    }
  }
  adapter::Raise("TypeError", function,
                 "cache is a " + cache.GetTypeKey() +
                     " that ropewalk did not create, expected one from "
                     "ropewalk.create_paged_kv_cache or ropewalk.relax.PagedKVCache");
}

}  // namespace ropewalk::cache
