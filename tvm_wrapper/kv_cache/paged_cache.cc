// Memory, streams, steps and copies.
#include "tvm_wrapper/kv_cache/paged_cache.h"

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>

#include "ropewalk/ops/refuse.h"
#include "tvm_wrapper/builtin.h"

namespace ropewalk::kv_cache {
namespace {

namespace ffi = tvm::ffi;
using ops::Refuse;

constexpr DLDataType kInt32{kDLInt, 32, 1};
constexpr size_t kSlotsAtOnce = 4096;

cache::Config ConfigOf(const Settings& s) {
  cache::Config config{
      s.sizes, static_cast<int32_t>(s.layers.size()), {}, s.free_sliding_pages, s.rope_axes};
  for (const LayerSettings& layer : s.layers) {
    if (std::ranges::count(config.reaches, layer.reach) == 0) config.reaches.push_back(layer.reach);
  }
  // The first pool is the one whose free pages engines are told.
  std::ranges::stable_partition(config.reaches, [](auto reach) { return reach.Keys() == 0; });
  return config;
}

}  // namespace

DLDataType DataTypeOf(DType dtype) {
  const DLDataTypeCode code = dtype == DType::kBFloat16     ? kDLBfloat
                              : dtype == DType::kFloat8E4M3 ? kDLFloat8_e4m3fn
                              : dtype == DType::kFloat8E5M2 ? kDLFloat8_e5m2
                                                            : kDLFloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * ByteSize(dtype)), 1};
}

PagedCache::PagedCache(Settings settings, DType dtype, ops::Device device)
    : settings_(std::move(settings)),
      dtype_(dtype),
      device_(device),
      done_(device),
      table_(ConfigOf(settings_), std::bind_front(&PagedCache::MoveSlots, this)),
      indices_(table_),
      index_memory_(Allocate(indices_.capacity(), kInt32)),
      aside_(Allocate(3 * kSlotsAtOnce + 1, kInt32)) {
  indices_.SetAddress(static_cast<const int32_t*>(index_memory_.data_ptr()));
  int64_t heads = 0, q_row = 0, out_row = 0;
  for (const LayerSettings& layer : settings_.layers) {
    layers_.push_back(MakeLayer(layer));
    heads = Max<int64_t>(heads, layer.num_qo_heads);
    q_row = Max<int64_t>(q_row, layer.num_qo_heads * layer.head_dim);
    out_row = Max<int64_t>(out_row, layer.num_qo_heads * layer.v_head_dim);
  }
  const int64_t tokens = settings_.sizes.prefill_chunk_size;
  queries_ = Allocate(settings_.latent ? 1 : tokens * q_row, DataTypeOf(dtype));
  shared_out_ = Allocate(tokens * out_row, DataTypeOf(dtype));
  lse_ = Allocate(2 * tokens * heads, DataTypeOf(DType::kFloat32));
}

// From TVM's allocator, which engines count their memory by.
ffi::Tensor PagedCache::Allocate(int64_t count, DLDataType type) const {
  const DLDevice device{device_.is_cuda ? kDLCUDA : kDLCPU, device_.id};
  return TvmFunction("runtime.TVMTensorAllocWithScope")(ffi::Shape{count}, type, device, nullptr)
      .cast<ffi::Tensor>();
}

HeadScales PagedCache::UploadScales(const std::vector<float>& scales, ffi::Tensor& memory) {
  if (scales.empty()) return {};
  memory = Allocate(std::ssize(scales), DataTypeOf(DType::kFloat32));
  ops::Upload(memory.data_ptr(), scales.data(), scales.size() * sizeof(float), device_);
  done_.Record(device_);
  return {static_cast<const float*>(memory.data_ptr())};
}

PagedCache::Layer PagedCache::MakeLayer(const LayerSettings& s) {
  Layer layer{s};
  const cache::Config& config = table_.config();
  layer.group = std::ranges::find(config.reaches, s.reach) - config.reaches.begin();
  layer.pool = config.PoolOf(layer.group);
  const DType stored = settings_.StoredType(dtype_);
  const int32_t pages = table_.PoolSize(layer.pool), halves = settings_.latent ? 1 : 2;
  const int64_t head = int64_t{config.page_size} * s.head_dim, half = head * s.num_kv_heads;
  layer.memory = Allocate(pages * halves * half, DataTypeOf(stored));
  char* data = static_cast<char*>(layer.memory.data_ptr());
  layer.k = {stored,           pages,      s.num_kv_heads,
             config.page_size, s.head_dim, {data, halves * half, head, s.head_dim}};
  layer.v = layer.whole = layer.k;
  layer.v.pages.data = data + (halves - 1) * half * ByteSize(stored);
  layer.whole.num_heads *= halves;

  layer.store = {.dtype = dtype_,
                 .num_qo_heads = s.num_qo_heads,
                 .num_kv_heads = s.num_kv_heads,
                 .head_dim = s.head_dim,
                 .rotation = s.RotationIf(RopeMode::kNormal),
                 .cache = {.dtype = stored,
                           .k = layer.k.pages,
                           .v = settings_.latent ? Pages<void>{} : layer.v.pages,
                           .table = {true, pages, config.page_size},
                           .k_scale = s.k_scale,
                           .v_scale = s.v_scale},
                 .constant_indices = true};
  layer.attend = {.dtype = dtype_,
                  .kv_dtype = stored,
                  .num_qo_heads = s.num_qo_heads,
                  .num_kv_heads = s.num_kv_heads,
                  .qk_dim = s.head_dim,
                  .v_dim = s.v_head_dim,
                  .k = {data, halves * half, head, s.head_dim},
                  .v = {layer.v.pages.data, halves * half, head, s.head_dim},
                  .k_scale = s.k_scale,
                  .v_scale = s.v_scale,
                  .soft_cap = s.soft_cap,
                  .rotation = s.RotationIf(RopeMode::kInline),
                  .constant_indices = true};
  layer.attend.k_scales = layer.store.cache.k_scales = UploadScales(s.k_scales, layer.k_scales);
  layer.attend.v_scales = layer.store.cache.v_scales = UploadScales(s.v_scales, layer.v_scales);
  layer.store.query_scale = s.query_scale;
  if (s.frequencies && settings_.rope_axes) layer.store.sections = s.frequencies->sections();
  return layer;
}

// Makes the current stream the cache's, after the work on the last one. False during graph
// capture, which may wait for nothing outside the graph.
bool PagedCache::FollowStream() {
  if (!device_.is_cuda) return true;
  const ops::Device current{true, device_.id, TVMFFIEnvGetStream(kDLCUDA, device_.id)};
  if (ops::IsCapturing(current)) return false;
  if (current != device_) done_.WaitOn(current);
  device_ = current;
  return true;
}

cache::PageTable& PagedCache::table() {
  if (import_) {
    Refuse("a checkpoint is half imported into sequence ", import_->id,
           ". Finish the import, or remove the sequence");
  }
  return table_;
}

void PagedCache::Clear() {
  table_.Clear();
  import_.reset();
}

void PagedCache::Remove(int64_t id) {
  table_.Remove(id);
  if (import_ && import_->id == id) import_.reset();
}

void PagedCache::CheckPositions(Numbers positions, Numbers lengths, bool has_trees) const {
  if (settings_.rope_axes == 0) {
    Refuse("positions is given, expected it only with an mrope_section in rope_scaling, and RoPE ",
           "that is \"normal\" and not inline, as it is with support_sliding_window");
  }
  if (has_trees) Refuse("positions is given, expected none with parents: a node's is its depth");
  int64_t tokens = 0;
  for (const int64_t length : lengths) tokens += Clamp<int64_t>(length, 0, kMaxCount);
  if (std::ssize(positions) != settings_.rope_axes * tokens) {
    Refuse("positions has ", positions.size(), " elements, expected [", settings_.rope_axes, ", ",
           tokens, "]");
  }
  for (const int64_t position : positions) {
    if (position < 0 || position > kMaxCount)
      Refuse("positions holds ", position, ", expected 0 to 2^30");
  }
}

void PagedCache::BeginStep(Numbers ids, Numbers lengths, std::optional<Numbers> parents,
                           std::optional<Numbers> positions) {
  if (!FollowStream()) Refuse("a CUDA graph is being captured. Begin the step before the capture");
  const auto is_inline = [](const Layer& layer) { return layer.rope_mode == RopeMode::kInline; };
  if (parents && std::ranges::any_of(layers_, is_inline)) {
    Refuse("token trees need rope_mode \"normal\" or \"none\", but RoPE runs inline, as it does ",
           "with support_sliding_window");
  }
  if (positions) CheckPositions(*positions, lengths, parents.has_value());
  table().BeginStep(ids, lengths, parents);
  attended_new_.assign(layers_.size(), false);
  try {
    // TVM's pages hold a decode step's tokens before it attends, unless it has windows to slide.
    indices_.Build(!settings_.sizes.support_sliding_window || settings_.sliding_kind_window,
                   positions.value_or(Numbers{}));
    ops::Upload(index_memory_.data_ptr(), indices_.data().data(), indices_.data().size_bytes(),
                device_);
    done_.Record(device_);
  } catch (...) {
    table_.UndoStep();
    throw;
  }
}

void PagedCache::MarkStepDone() {
  if (!table_.step().empty() && !ops::IsCapturing(device_)) done_.Record(device_);
}

void PagedCache::EndStep(bool strict) {
  MarkStepDone();
  table_.EndStep(strict);
}

void PagedCache::UndoStep() {
  MarkStepDone();
  table_.UndoStep(/*strict=*/true);
}

void PagedCache::RequireStep() const {
  if (table_.step().empty())
    Refuse("no step is open. Call it inside `step`, or after begin_forward");
}

void PagedCache::RequireDevice(const char* name, const ops::Device& device) const {
  if (device.is_cuda == device_.is_cuda && device.id == device_.id) return;
  const auto text = [](auto& d) { return d.is_cuda ? "cuda:" + std::to_string(d.id) : "cpu"; };
  Refuse(name, " is on ", text(device), ", expected the cache's ", text(device_));
}

ffi::Tensor PagedCache::QueryPositions() {
  RequireStep();
  FollowStream();
  const int64_t tokens = indices_.num_tokens(), stride = 1;
  if (!positions_.defined() || positions_.size(0) != tokens) {
    positions_ = index_memory_.as_strided({&tokens, 1}, {&stride, 1});
  }
  return positions_;
}

Indices PagedCache::UploadAside(std::span<const int32_t> values) {
  ops::Upload(aside_.data_ptr(), values.data(), values.size_bytes(), device_);
  return {aside_.data_ptr(), 1, static_cast<int32_t>(values.size())};
}

void PagedCache::MoveSlots(int pool, std::span<const cache::Move> moves) {
  FollowStream();
  for (size_t count; (count = Min(moves.size(), kSlotsAtOnce)) > 0; moves = moves.subspan(count)) {
    std::vector<int32_t> values(2 * count);  // sources, targets, and then where each run begins
    for (size_t i = 0; i < count; ++i) {
      values[i] = moves[i].source;
      values[count + i] = moves[i].target;
      if (i == 0 || !moves[i].after_previous) values.push_back(i);
    }
    values.push_back(count);
    const Indices all = UploadAside(values);
    const auto size = static_cast<int32_t>(count);
    for (const Layer& layer : layers_) {
      if (layer.pool != pool) continue;
      ops::Launch(MoveSlotsParams{layer.whole,
                                  {all.Address(2 * size), 1, all.size - 2 * size},
                                  {all.data, 1, size},
                                  {all.Address(size), 1, size}},
                  device_);
    }
    done_.Record(device_);
  }
}

void PagedCache::ReadBack(int64_t id, int64_t begin, int64_t end, const Layout& k, const Layout& v,
                          const ops::Device& device) {
  const cache::Sequence& sequence = table().Get(id);
  if (begin < 0 || end <= begin || end > sequence.length) {
    Refuse("the range is ", begin, " to ", end, ", expected tokens within 0 to ", sequence.length);
  }
  RequireDevice("an output", device);
  if (settings_.latent == static_cast<bool>(v)) Refuse("debug_get_kv_mla is for MLA, and only it");
  for (const Layer& layer : layers_) {
    table_.Locate(sequence, layer.pool, begin);
    if (k.dtype == layer.k.dtype && k.Size(0) == std::ssize(layers_) && k.Size(1) == end - begin &&
        (k.rank == 3 || k.Size(2) == layer.num_kv_heads) && k.Size(k.rank - 1) == layer.head_dim) {
      continue;
    }
    Refuse("an output does not fit a layer, expected ", DataTypeOf(layer.k.dtype), " for ",
           layers_.size(), " layers of ", end - begin, " tokens with ", layer.num_kv_heads,
           " heads of ", layer.head_dim);
  }
  FollowStream();
  for (int index = 0; index < std::ssize(layers_); ++index) {
    const Layer& layer = layers_[index];
    for (int64_t first = begin; first < end; first += kSlotsAtOnce) {
      std::vector<int32_t> slots(Min<int64_t>(end - first, kSlotsAtOnce));
      for (size_t i = 0; i < slots.size(); ++i) {
        slots[i] = table_.Locate(sequence, layer.pool, first + i);
      }
      const Indices on_device = UploadAside(slots);
      for (const auto& [pool, out] : {std::pair(&layer.k, &k), std::pair(&layer.v, &v)}) {
        if (!*out) continue;
        void* rows = out->Step(out->Step(out->data, 0, index), 1, first - begin);
        ops::Launch(GatherSlotsParams{*pool, on_device, {rows, out->strides[1], out->strides[2]}},
                    device_);
      }
    }
  }
  done_.Record(device_);
}

}  // namespace ropewalk::kv_cache
