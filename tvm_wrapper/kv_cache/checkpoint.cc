// TVM's checkpoints, format 1: JSON about one sequence, and a tensor of pages for each layer.
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/json_text.h"
#include "tvm_wrapper/kv_cache/paged_cache.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;
namespace json = ffi::json;
using ops::Refuse;

// TVM's own fields say nothing of rope_scaling, rotary_dim, FP8 scales or single layers.
constexpr char kKeysField[] = "ropewalk_keys_hash";

std::ostringstream NewText(int digits) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(digits);
  return text;
}

std::string Fnv1a(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return (NewText(0) << std::hex << std::setw(16) << std::setfill('0') << hash).str();
}

// Few digits, since another machine's pow may round differently.
std::string KeysHash(const Settings& settings) {
  auto text = NewText(7);
  for (const LayerSettings& layer : settings.layers) {
    text << NameOf(layer.rope_mode) << ' ' << layer.k_scale << ' ' << layer.v_scale << ';';
    for (const float scale : layer.k_scales) text << 'k' << scale;
    for (const float scale : layer.v_scales) text << 'v' << scale;
    if (!layer.frequencies) continue;
    const Rotation rotation = layer.frequencies->rotation();
    text << rotation.interleaved << ' ' << rotation.magnitude;
    for (int pair = 0; pair < rotation.dim / 2; ++pair) text << ' ' << rotation.turns[pair];
    if (const QueryScale scale = layer.frequencies->query_scale())
      text << 'q' << scale.beta << ' ' << scale.period;
  }
  return Fnv1a(text.str());
}

std::string StoredType(const PagedCache& cache) {
  return ffi::DLDataTypeToString(DataTypeOf(cache.settings().StoredType(cache.dtype())));
}

// The fields that TVM hashes, in its order.
json::Object LayoutOf(const PagedCache& cache) {
  const Settings& s = cache.settings();
  const LayerSettings& first = s.layers[0];
  const auto fits = [&](const LayerSettings& layer) {
    return layer.reach.Keys() == 0 && layer.num_kv_heads == first.num_kv_heads &&
           layer.head_dim == first.head_dim;
  };
  if (s.latent || s.sizes.support_sliding_window || !std::ranges::all_of(s.layers, fits)) {
    Refuse("TVM's checkpoint format holds only layers of one shape, without MLA or windows");
  }
  const int64_t layers = std::ssize(s.layers);
  return {{"format_version", 1},
          {"cache_type", "relax.vm.PagedAttentionKVCache"},
          {"page_size", s.sizes.page_size},
          {"num_layers", layers},
          {"layer_begin", 0},
          {"layer_end", layers},
          {"num_qo_heads", first.num_qo_heads},
          {"num_kv_heads", first.num_kv_heads},
          {"qk_head_dim", first.head_dim},
          {"v_head_dim", first.head_dim},
          {"dtype", StoredType(cache)},
          {"rope_mode", NameOf(first.rope_mode)},
          {"rotary_scale", s.rope_scale},
          {"rotary_theta", first.rope_theta},
          {"has_rope_ext_factors", false},
          {"support_sliding_window", false},
          {"support_layer_sliding_window", false},
          {"page_group_layout", "1,num_logical_pages,2,num_kv_heads,page_size,qk_head_dim"},
          {"attn_kinds", json::Array(layers, ffi::String("mha"))}};
}

std::vector<int64_t> GroupShape(const Settings& s, int64_t length) {
  const int64_t size = s.sizes.page_size;
  return {1, CeilDiv(length, size), 2, s.layers[0].num_kv_heads, size, s.layers[0].head_dim};
}

// All that an importing cache must agree with.
json::Object Describe(const PagedCache& cache, int64_t id, int64_t length) {
  const Settings& s = cache.settings();
  json::Object metadata = LayoutOf(cache);
  const std::vector<int64_t> shape = GroupShape(s, length);
  const int64_t size = s.sizes.page_size;
  int64_t bytes = s.IsFp8() ? 1 : ByteSize(cache.dtype());
  for (const int64_t extent : shape) bytes *= extent;
  json::Array pages, groups;
  for (int64_t page = 0; page < shape[1]; ++page) {
    pages.push_back(json::Object{{"logical_page_index", page},
                                 {"start_pos", page * size},
                                 {"length", Min(size, length - page * size)}});
  }
  for (int64_t layer = 0; layer < std::ssize(s.layers); ++layer) {
    groups.push_back(json::Object{{"group_index", layer},
                                  {"layer_begin", layer},
                                  {"layer_end", layer + 1},
                                  {"num_logical_pages", shape[1]},
                                  {"dtype", StoredType(cache)},
                                  {"shape", json::Array(shape.begin(), shape.end())},
                                  {"nbytes", bytes}});
  }
  metadata.Set("layout_hash", cache.LayoutHash());
  metadata.Set("seq_id", id);
  metadata.Set("seq_length", length);
  metadata.Set("logical_pages", pages);
  metadata.Set("groups", groups);
  return metadata;
}

// Keys may come in any order, and further keys are allowed.
void RequireSame(const ffi::Any& given, const ffi::Any& expected, const std::string& field) {
  const auto number = expected.try_cast<double>();
  if (const auto keys = expected.as<json::Object>(); keys && given.as<json::Object>()) {
    for (const auto& [key, value] : *keys) {
      RequireSame(given.cast<json::Object>().Get(key).value_or(nullptr), value,
                  key.cast<std::string>());
    }
  } else if (const auto list = expected.as<json::Array>(); list && given.as<json::Array>()) {
    const auto items = given.cast<json::Array>();
    RequireSame(std::ssize(items), std::ssize(*list), "length of " + field);
    for (size_t i = 0; i < items.size(); ++i) RequireSame(items[i], (*list)[i], field);
  } else if (number ? given.try_cast<double>() != number : !ffi::AnyEqual()(given, expected)) {
    Refuse("the checkpoint's ", field, " is ", JsonText(given), ", expected this cache's ",
           JsonText(expected));
  }
}

}  // namespace

std::string PagedCache::LayoutHash() const {
  auto text = NewText(17);
  for (const auto& [key, value] : LayoutOf(*this)) {
    text << key.cast<std::string>() << '=';
    if (const auto kinds = value.as<json::Array>()) {
      for (size_t i = 0; i < kinds->size(); ++i) text << (i ? ",mha" : "mha");
    } else if (const auto number = value.try_cast<double>()) {
      text << *number << ';';
    } else {
      text << value.cast<std::string>() << ';';
    }
  }
  return Fnv1a(text.str());
}

const cache::Sequence& PagedCache::Checkpointed(int64_t id) {
  LayoutOf(*this);
  const cache::Sequence& sequence = table().Committed(id);
  if (!sequence.shifts.empty()) {
    Refuse("sequence ", id, " has multimodal positions, which TVM's checkpoint format cannot hold");
  }
  return sequence;
}

std::string PagedCache::CheckpointMetadata(int64_t id) {
  json::Object metadata = Describe(*this, id, Checkpointed(id).length);
  metadata.Set("reserved_num_seqs", settings_.sizes.max_batch_size);
  metadata.Set("num_total_pages", table_.Capacity());
  metadata.Set("prefill_chunk_size", settings_.sizes.prefill_chunk_size);
  metadata.Set(kKeysField, KeysHash(settings_));
  return JsonText(metadata);
}

void PagedCache::PrepareImport(int64_t id, std::string_view text) {
  // A long sequence has an object for each page, so only the depth can be bounded.
  int depth = 0;
  bool quoted = false;
  for (const char c : text) {
    quoted ^= c == '"';
    if (!quoted) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > 8 || c == '\\') Refuse("the metadata has deep nesting or escapes, unlike TVM's");
  }
  ffi::String problem;
  const ffi::Any parsed = json::Parse(ffi::String(text.data(), text.size()), &problem);
  if (!problem.empty() || parsed == nullptr || !parsed.as<json::Object>()) {
    Refuse("the metadata is other text, expected a JSON object");
  }
  const auto metadata = parsed.cast<json::Object>();
  const auto length = metadata.Get("seq_length").value_or(nullptr).as<int64_t>();
  const int64_t room = int64_t{table_.Capacity()} * settings_.sizes.page_size;
  if (!length || *length < 0 || *length > room) {
    Refuse("the checkpoint's seq_length is not from 0 to this cache's ", room, " tokens");
  }
  RequireSame(metadata, Describe(*this, id, *length), "metadata");
  const auto hash = metadata.Get(kKeysField);
  if (hash && hash->try_cast<std::string>() != KeysHash(settings_)) {
    Refuse("the checkpoint's keys have another RoPE or other FP8 scales than this cache's");
  }
  table_.Restore(id, static_cast<int32_t>(*length));
  import_ = {id, std::vector<bool>(layers_.size())};
}

void PagedCache::CopyPages(const cache::Sequence& sequence, int64_t layer,
                           const ffi::Tensor& tensor, bool to_tensor) {
  if (layer < 0 || layer >= std::ssize(layers_)) {
    Refuse("group_id is ", layer, ", expected a value from 0 to ", layers_.size() - 1);
  }
  const SlotPool& pool = layers_[layer].whole;
  const std::vector<int64_t> shape = GroupShape(settings_, sequence.length);
  if (!tensor.defined() || tensor.dtype() != DataTypeOf(pool.dtype) ||
      !std::ranges::equal(tensor.shape(), shape) || !tensor.IsContiguous()) {
    Refuse("the pages are another tensor, expected dense ", StoredType(*this), " of shape ",
           JsonText(json::Array(shape.begin(), shape.end())));
  }
  FollowStream();
  ops::Device device = device_;
  if (const DLDevice other = tensor.device(); other.device_type == kDLCUDA && !device.is_cuda) {
    device = {true, other.device_id, TVMFFIEnvGetStream(kDLCUDA, other.device_id)};
  } else if (other.device_type != kDLCUDA && other.device_type != kDLCPU &&
             other.device_type != kDLCUDAHost) {
    Refuse("the pages are on a device of type ", other.device_type, ", expected the CPU or CUDA");
  }

  const size_t head_bytes = pool.pages.head_stride * ByteSize(pool.dtype);
  const size_t page_bytes = head_bytes * pool.num_heads;
  char* outside = static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
  const std::vector<int32_t>& ids = sequence.pages[0].ids;
  for (size_t first = 0, end; first < ids.size(); first = end) {
    for (end = first + 1; end < ids.size() && ids[end] == ids[end - 1] + 1;) ++end;
    char* inside = static_cast<char*>(pool.pages.data) + ids[first] * page_bytes;
    char* place = outside + first * page_bytes;
    ops::Copy(to_tensor ? place : inside, to_tensor ? inside : place, (end - first) * page_bytes,
              device);
  }
  // Unused slots become zeros, so a checkpoint is repeatable and holds no other sequence's data.
  const size_t unused = ids.size() * pool.page_size - sequence.length;
  const std::vector<char> zeros(to_tensor ? unused * head_bytes / pool.page_size : 0);
  for (int head = 0; head < pool.num_heads && !zeros.empty(); ++head) {
    ops::Copy(outside + ids.size() * page_bytes - head * head_bytes - zeros.size(), zeros.data(),
              zeros.size(), device);
  }
  ops::Synchronize(device);
}

void PagedCache::ExportPages(int64_t id, int64_t layer, const ffi::Tensor& target) {
  CopyPages(Checkpointed(id), layer, target, /*to_tensor=*/true);
}

PagedCache::Import& PagedCache::Importing(int64_t id) {
  if (!import_ || import_->id != id) Refuse("no import into sequence ", id, " has been prepared");
  return *import_;
}

void PagedCache::ImportPages(int64_t id, int64_t layer, const ffi::Tensor& source) {
  Import& pending = Importing(id);
  CopyPages(table_.Get(id), layer, source, /*to_tensor=*/false);
  pending.arrived[layer] = true;
}

void PagedCache::FinishImport(int64_t id) {
  const std::vector<bool>& arrived = Importing(id).arrived;
  const auto missing = std::find(arrived.begin(), arrived.end(), false);
  if (missing != arrived.end()) Refuse("the import is missing group ", missing - arrived.begin());
  import_.reset();
}

}  // namespace ropewalk::kv_cache
