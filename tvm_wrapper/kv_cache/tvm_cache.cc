#include "tvm_wrapper/kv_cache/tvm_cache.h"

#include <tvm/ffi/container/array.h>

#include <mutex>
#include <unordered_map>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/builtin.h"
#include "tvm_wrapper/slots/slots.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;

// TVM's object has no place for our data. Its slots own an entry, which thus expires before the
// object's address can be reused.
struct Entry : slots::SlotSettings {
  ffi::Any description;
};

struct KnownCaches {
  std::mutex mutex;
  std::unordered_map<const ffi::Object*, std::weak_ptr<const Entry>> entries;
};

KnownCaches& Known() {
  static auto* known = new KnownCaches;  // never destroyed: other threads may outlive `main`
  return *known;
}

}  // namespace

ffi::ObjectRef CreateInTvm(const Settings& settings, const ffi::Shape& partition,
                           const ffi::Tensor& example, const ops::Device& device,
                           ffi::Any description) {
  settings.RequireServedBySlots();
  const LayerSettings& layer = settings.layers[0];
  const auto entry = std::make_shared<const Entry>(
      Entry{{layer.frequencies, layer.soft_cap, layer.sm_scale, layer.score_factor, device},
            description});
  // A slot is the global function of its name, unless it needs these settings.
  const slots::Slots own(entry, /*global=*/false);
  const auto slot = [&own](const std::string& name, bool needs_settings = false) {
    return needs_settings ? own[name] : TvmFunction("ropewalk." + name);
  };
  const auto attention = [&](const char* name) {
    const bool plain = layer.soft_cap == 0 && !layer.sm_scale && layer.score_factor == 1 &&
                       layer.rope_mode != RopeMode::kInline;
    return ffi::Array<ffi::Any>{ffi::String("tirx"), slot(name, !plain)};
  };
  const cache::Sizes& sizes = settings.sizes;
  ffi::ObjectRef cache;
  try {
    cache = Builtin("paged_attention_kv_cache_create")(
                ffi::Shape{sizes.max_batch_size, sizes.max_total_seq_len, sizes.prefill_chunk_size,
                           sizes.page_size, sizes.support_sliding_window},
                partition, layer.num_qo_heads, layer.num_kv_heads, layer.head_dim, layer.v_head_dim,
                /*kinds=*/ffi::Shape(std::vector<int64_t>(settings.layers.size(), settings.latent)),
                /*enable_kv_transfer=*/false, static_cast<int64_t>(layer.rope_mode),
                settings.rope_scale, layer.rope_theta, /*rope_ext_factors=*/nullptr, example,
                slot("append"), slot("append_mla"), attention("ragged"), attention("prefill"),
                attention("decode"), attention("prefill_sw"), attention("decode_sw"),
                attention("tree_paged"), attention("tree_ragged"), attention("mla"),
                ffi::Array<ffi::Function>(2, slot("merge")),
                slot("split_rotary", layer.rope_mode == RopeMode::kNormal), slot("copy_page", true),
                slot(settings.latent ? "debug_get_kv_mla" : "debug_get_kv"), slot("compact", true))
                .cast<ffi::ObjectRef>();
  } catch (const ffi::Error& error) {
    if (error.message().find("num_groups") == std::string::npos) throw;
    ops::Refuse("layer_partition has ", partition.size() - 1,
                " stages, expected one for each of the Disco worker groups that TVM's cache sees");
  }
  const std::lock_guard lock(Known().mutex);
  std::erase_if(Known().entries, [](const auto& known) { return known.second.expired(); });
  Known().entries[cache.get()] = entry;
  return cache;
}

ffi::Any DescriptionOfTvmCache(std::string_view function, ffi::AnyView cache) {
  const std::lock_guard lock(Known().mutex);
  const auto found = Known().entries.find(cache.as<ffi::Object>());
  if (found != Known().entries.end()) {
    if (const auto entry = found->second.lock()) return entry->description;
  }
  adapter::Raise("TypeError", function,
                 "cache is a " + cache.GetTypeKey() +
                     " that ropewalk did not create, expected one from "
                     "ropewalk.create_paged_kv_cache or ropewalk.relax.PagedKVCache");
}

}  // namespace ropewalk::kv_cache
