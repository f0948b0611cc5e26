// TVM calls these methods by their place in the vtable, so each class here adds its virtual methods
// in the order of TVM's src/runtime/vm/kv_state.h, and nothing else may be virtual.
#include "tvm_wrapper/kv_cache/interface.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/optional.h>

#include <iterator>
#include <set>
#include <sstream>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/builtin.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;
using adapter::Signature;
using ffi::Shape;
using ffi::Tensor;

PagedCache::Numbers NumbersOf(const Shape& shape) {
  if (!shape.defined()) ops::Refuse("a list is None, expected a Shape");
  return {shape.data(), shape.size()};
}

template <class... Values>
adapter::Arguments Checked(const Signature& signature, const Values&... values) {
  const ffi::AnyView views[] = {values...};
  adapter::Arguments arguments;
  adapter::Match(signature, views, arguments);
  return arguments;
}

// `out` is checked apart, since it may lie over `qkv`.
constexpr Signature kQkv("attention", "qkv: real[T,H,D]");
constexpr Signature kOut("attention", "out: mut real[T,H,D]");
constexpr Signature kLatent("append_mla", "kv: real[T,D]");
constexpr Signature kReadBack("debug_get_kv", "k: mut stored[L,T,H,D], v: mut stored[L,T,H,D]");
constexpr Signature kReadBackLatent("debug_get_kv_mla", "kv: mut stored[L,T,D]");

[[noreturn]] void Lacks(const char* what) {
  adapter::Raise("RuntimeError", "KVCache", what + std::string(" is not supported"));
}

// These two only place our type in TVM's hierarchy.
struct KVStateKey : ffi::Object {
  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO("relax.vm.KVState", KVStateKey, ffi::Object);
};

struct AttentionKVCacheKey : KVStateKey {
  TVM_FFI_DECLARE_OBJECT_INFO("relax.vm.AttentionKVCache", AttentionKVCacheKey, KVStateKey);
};

struct CacheObj : AttentionKVCacheKey {
  CacheObj(Settings settings, DType dtype, ops::Device device)
      : cache(std::move(settings), dtype, device) {}

  virtual void Clear() { cache.Clear(); }
  virtual void AddSequence(int64_t id) {
    Named("KVCache.add", [&] { cache.table().Add(id); });
  }
  virtual void RemoveSequence(int64_t id) {
    Named("KVCache.remove", [&] { cache.Remove(id); });
  }
  virtual void ForkSequence(int64_t parent, int64_t child, int64_t position) {
    Named("KVCache.fork", [&] { cache.table().Fork(parent, child, position); });
  }
  virtual void PopN(int64_t id, int32_t count) {
    Named("KVCache.pop", [&] { cache.table().Pop(id, count); });
  }
  virtual void BeginForward(const Shape& ids, const Shape& lengths,
                            const ffi::Optional<Shape>& parents) {
    Named("KVCache.step", [&] {
      cache.BeginStep(NumbersOf(ids), NumbersOf(lengths),
                      parents.has_value() ? std::optional(NumbersOf(*parents)) : std::nullopt);
    });
  }
  virtual void EndForward() {
    Named("KVCache.step", [&] { cache.EndStep(/*strict=*/false); });
  }
  virtual bool Empty() const { return cache.AnyTable().Empty(); }
  virtual int32_t GetNumAvailablePages() const { return cache.AnyTable().FreePages(); }
  virtual int32_t GetTotalSequenceLength() const {
    return static_cast<int32_t>(Min<int64_t>(cache.AnyTable().TotalLength(), INT32_MAX));
  }

  PagedCache cache;
  TVM_FFI_DECLARE_OBJECT_INFO("ropewalk.PagedKVCache", CacheObj, AttentionKVCacheKey);
};

struct WithCheckpoints : CacheObj {
  using CacheObj::CacheObj;

  virtual ffi::String GetCheckpointMetadata(int64_t id) {
    return Named("KVCache.get_checkpoint_metadata", [&] { return cache.CheckpointMetadata(id); });
  }
  virtual ffi::String GetLayoutHash() {
    return Named("KVCache.get_layout_hash", [&] { return cache.LayoutHash(); });
  }
  virtual void ExportPageGroup(int64_t id, int64_t group, Tensor target) {
    Named("KVCache.export_page_group", [&] { cache.ExportPages(id, group, target); });
  }
  virtual void PrepareImport(int64_t id, ffi::String metadata) {
    Named("KVCache.prepare_import",
          [&] { cache.PrepareImport(id, {metadata.data(), metadata.size()}); });
  }
  virtual void ImportPageGroup(int64_t id, int64_t group, Tensor source) {
    Named("KVCache.import_page_group", [&] { cache.ImportPages(id, group, source); });
  }
  virtual void FinishImport(int64_t id) {
    Named("KVCache.finish_import", [&] { cache.FinishImport(id); });
  }
  virtual int32_t GetSequenceLength(int64_t id) {
    return Named("KVCache.length", [&] { return cache.table().Length(id); });
  }
};

template <class Base>
struct WithAttention : Base {
  using Base::Base;
  using Base::cache;

  virtual void EnableSlidingWindowForSeq(int64_t id, int32_t size, int32_t sinks) {
    Named("KVCache.window", [&] {
      // MLC's engine passes on the window of "mha_sliding" layers, and TVM then evicts nothing.
      const Settings& s = cache.settings();
      const bool evicts = s.sizes.support_sliding_window && !s.free_sliding_pages;
      if (s.sliding_kind_window && (size == s.sliding_kind_window || !evicts)) {
        cache.table().Get(id);
      } else {
        cache.table().SetWindow(id, size, sinks);
      }
    });
  }
  virtual void CommitAcceptedTokenTreeNodes(const Shape& ids, const Shape& leaves) {
    Named("KVCache.commit",
          [&] { cache.table().Commit(NumbersOf(ids), NumbersOf(leaves), /*plain_steps=*/true); });
  }
  virtual Shape DisaggPrepareRecv(int64_t, int) { Lacks("KV transfer between machines"); }
  virtual void DisaggMarkSend(int64_t, int64_t, const Shape&, int32_t) {
    Lacks("KV transfer between machines");
  }
  virtual void AttentionWithFusedQKV(int64_t layer, Tensor qkv, ffi::Optional<Tensor> /*mask*/,
                                     Tensor out, double sm_scale) {
    Named("KVCache.attention", [&] {
      cache.Announce(layer);
      const adapter::Arguments input = Checked(kQkv, qkv), output = Checked(kOut, out);
      if (output.device != input.device || output.layouts[0].dtype != input.layouts[0].dtype) {
        ops::Refuse("out has another dtype or device, expected those of qkv");
      }
      cache.Attend({layer, sm_scale, input.device}, input.layouts[0], {}, output.layouts[0]);
    });
  }
  virtual void SelfAttention(int64_t layer, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                             double sm_scale) {
    static const ffi::Function attend = TvmFunction("ropewalk.self_attention");
    Named("self_attention",
          [&] { attend(static_cast<ffi::Object*>(this), layer, sm_scale, q, k, v, out, lse); });
  }
  virtual void CrossAttention(int64_t layer, Tensor q, Tensor out, Tensor lse, double sm_scale) {
    static const ffi::Function attend = TvmFunction("ropewalk.cross_attention");
    Named("cross_attention",
          [&] { attend(static_cast<ffi::Object*>(this), layer, sm_scale, q, out, lse); });
  }
};

template <class Base>
struct WithSharedKv : Base {
  using Base::Base;

  virtual void AttentionWithSharedKV(int64_t layer, Tensor q, Tensor k, Tensor v, Tensor out,
                                     double sm_scale) {
    static const ffi::Function attend = TvmFunction("ropewalk.attention_with_shared_kv");
    Named("attention_with_shared_kv",
          [&] { attend(static_cast<ffi::Object*>(this), layer, sm_scale, q, k, v, out); });
  }
};

template <class Base>
struct WithTheRest final : Base {
  using Base::Base;
  using Base::cache;

  virtual void AppendMLAKV(int64_t layer, Tensor kv) {
    Named("KVCache.append_mla", [&] {
      cache.Announce(layer);
      const adapter::Arguments input = Checked(kLatent, kv);
      cache.AppendLatent({layer, 0, input.device}, input.layouts[0]);
    });
  }
  virtual ffi::Array<Tensor> MergeAttnOutputInplace(Tensor out, Tensor lse, Tensor other,
                                                    Tensor other_lse) {
    static const ffi::Function merge = TvmFunction("ropewalk.merge");
    merge(out, lse, other, other_lse);
    return {out, lse};
  }
  virtual void LinearAttention(int64_t, Tensor, Tensor, Tensor, double) {
    Lacks("linear attention");
  }
  virtual Tensor GetQueryPositions() {
    return Named("KVCache.get_query_positions", [&] { return cache.QueryPositions(); });
  }
  virtual void DebugGetKV(int64_t id, int64_t begin, int64_t end, Tensor k, Tensor v) {
    Named("KVCache.debug_get_kv", [&] {
      const adapter::Arguments outputs = Checked(kReadBack, k, v);
      cache.ReadBack(id, begin, end, outputs.layouts[0], outputs.layouts[1], outputs.device);
    });
  }
  virtual void DebugGetKVMLA(int64_t id, int64_t begin, int64_t end, Tensor kv) {
    Named("KVCache.debug_get_kv_mla", [&] {
      const adapter::Arguments output = Checked(kReadBackLatent, kv);
      cache.ReadBack(id, begin, end, output.layouts[0], {}, output.device);
    });
  }
  virtual void DebugSetKV(int64_t, int64_t, Tensor, Tensor) { Lacks("debug_set_kv"); }
};

using CacheUpTo026 = WithTheRest<WithAttention<CacheObj>>;
using Cache027 = WithTheRest<WithSharedKv<WithAttention<WithCheckpoints>>>;

constexpr char kBuiltinsUpTo026[] =
    "clear add_sequence remove_sequence fork_sequence popn begin_forward end_forward empty "
    "get_num_available_pages get_total_sequence_length enable_sliding_window_for_seq "
    "commit_accepted_token_tree_nodes disagg_prepare_recv disagg_mark_send "
    "attention_with_fused_qkv self_attention cross_attention append_mla_kv "
    "merge_attn_output_inplace get_query_positions debug_get_kv debug_get_kv_mla";
constexpr char kBuiltinsFrom027[] =
    "get_checkpoint_metadata get_layout_hash export_page_group prepare_import import_page_group "
    "finish_import get_sequence_length attention_with_shared_kv";
// Of an older type of cache, which shares their prefix.
constexpr char kOtherBuiltins[] =
    "create update append window_override window_override_with_sinks view array_popn array_clear";

std::set<std::string> Words(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

}  // namespace

void RethrowAsCacheError(const char* name) {
  try {
    throw;
  } catch (const cache::CacheFull& error) {
    adapter::Raise("CacheFullError", name, error.what());
  } catch (...) {
    try {
      adapter::RethrowFrom(name);
    } catch (const ffi::Error& error) {
      if (error.kind() != "ValueError") throw;
      throw ffi::Error("CacheError", error.message(), "");
    }
  }
}

Interface RecognizeInterface() {
  std::set<std::string> found;
  const auto names = TvmFunction("ffi.FunctionListGlobalNamesFunctor")().cast<ffi::Function>();
  for (int64_t i = names(-1).cast<int64_t>(); i-- > 0;) {
    const auto name = names(i).cast<std::string>();
    for (const std::string_view prefix :
         {"vm.builtin.kv_state_", "vm.builtin.kv_cache_", "vm.builtin.attention_kv_cache_"}) {
      if (name.starts_with(prefix)) found.insert(name.substr(prefix.size()));
    }
  }
  for (const std::string& name : Words(kOtherBuiltins)) found.erase(name);
  std::set<std::string> known = Words(kBuiltinsUpTo026);
  if (found == known) return Interface::kUpTo026;
  known.merge(Words(kBuiltinsFrom027));
  return found == known ? Interface::k027 : Interface::kUnknown;
}

ffi::ObjectRef MakeCacheObject(Interface interface, Settings settings, DType dtype,
                               ops::Device device) {
  if (interface == Interface::k027) {
    return ffi::ObjectRef(ffi::make_object<Cache027>(std::move(settings), dtype, device));
  }
  return ffi::ObjectRef(ffi::make_object<CacheUpTo026>(std::move(settings), dtype, device));
}

PagedCache* PagedCacheOf(ffi::AnyView object) {
  const CacheObj* found = object.as<CacheObj>();
  return found ? &const_cast<CacheObj*>(found)->cache : nullptr;
}

}  // namespace ropewalk::kv_cache
