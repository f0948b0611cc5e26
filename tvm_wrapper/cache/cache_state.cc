#include "tvm_wrapper/cache/cache_state.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "ropewalk/core/overlap.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cache {
namespace {

Pages<const void> AsOnePage(const Rows<const void>& rows) {
  return {rows.data, 0, rows.head_stride, rows.token_stride};
}

Rows<const void> AsRows(const Pages<const void>& page) {
  return {page.data, page.slot_stride, page.head_stride};
}

// Whether attention may read the inputs of `split` where they are while it writes `out`.
bool CanReadInPlace(const RopeParams& split, const Rows<void>& out) {
  const int bytes = ByteSize(split.dtype);
  const int64_t offset = reinterpret_cast<intptr_t>(split.q.data) / bytes;
  if ((offset | split.q.token_stride | split.q.head_stride) % cuda::kRowAlignment != 0)
    return false;
  const int64_t fused_heads = split.num_qo_heads + 2 * split.num_kv_heads;
  const int64_t qkv_sizes[] = {split.num_tokens, fused_heads, split.head_dim};
  const int64_t qkv_strides[] = {split.q.token_stride, split.q.head_stride, 1};
  const int64_t out_sizes[] = {split.num_tokens, split.num_qo_heads, split.head_dim};
  const int64_t out_strides[] = {out.token_stride, out.head_stride, 1};
  return Compare({split.q.data, bytes, 3, qkv_sizes, qkv_strides},
                 {out.data, bytes, 3, out_sizes, out_strides}) == Overlap::kDisjoint;
}

}  // namespace

CacheState::CacheState(Settings settings, Sizes sizes, LayerFrequencies frequencies, DType dtype,
                       ops::Device device)
    : settings_(std::move(settings)),
      sizes_(sizes),
      frequencies_(std::move(frequencies)),
      dtype_(dtype),
      device_(device),
      // An eviction moves the kept keys to new positions, so they cannot be stored rotated.
      rope_mode_(sizes.sequence_windows && settings_.rope_mode == RopeMode::kNormal
                     ? RopeMode::kInline
                     : settings_.rope_mode) {}

void CacheState::ForgetStoredLayers() {
  for (auto& [pages, layer] : layers_) layer.stored = false;
}

std::vector<int64_t> CacheState::UnstoredLayers() const {
  std::vector<int64_t> indices;
  for (const auto& [pages, layer] : layers_) {
    if (!layer.stored) indices.push_back(layer.index);
  }
  std::ranges::sort(indices);
  return indices;
}

void CacheState::SplitRotary(const RopeParams& params, bool, const ops::Device&) {
  fused_.split = params;
  fused_.launched = fused_.reads_qkv = fused_.merged = false;
  fused_.ragged.reset();
}

void CacheState::Append(const RopeParams& params, const ops::Device& device) {
  if (probed_layer_) {
    const bool slides = settings_.layers[*probed_layer_] == LayerKind::kSliding;
    if (layers_.empty()) first_pages_ = params.cache.k.data;
    layers_[params.cache.k.data] = {*probed_layer_, slides};
    return;
  }
  Layer& layer = LayerOf(params.cache.k.data);
  if (params.k.data == fused_.split.k_out.data && !fused_.launched) {
    LaunchSplit(layer.slides, &params.cache, device);
    if (fused_.ragged) RunRagged(*fused_.ragged, layer.slides, device);
  } else {
    RopeParams p = params;
    if (IsInQkv(p.k.data)) p.k = fused_.split.k;
    if (IsInQkv(p.v.data)) p.v = fused_.split.v;
    ops::Run(p, device);
  }
  layer.stored = true;
  pages_lack_step_ = false;
}

void CacheState::Attend(AttentionParams& p, const SlotOptions& options, const ops::Device& device) {
  if (probed_layer_) {
    first_lse_ = p.lse.data;
    return;
  }
  ++attention_calls_;
  p.soft_cap = static_cast<float>(settings_.soft_cap);
  switch (options.keys) {
    case SlotOptions::Keys::kRagged:
      p.mask.causal = options.causal;
      return AttendRagged(p, device);
    case SlotOptions::Keys::kPaged:
      return AttendPaged(p, device);
    case SlotOptions::Keys::kLatent:
      return ops::Run(p, device);
  }
}

void CacheState::Merge(const MergeParams& p, const ops::Device& device) {
  if (!std::exchange(fused_.merged, false)) ops::Run(p, device);
}

// TVM copies pages on a stream of its own, which never waits for the `append` before it.
void CacheState::BeforeMove(const void* pages, const ops::Device& device) {
  if (pages != first_pages_ || device == device_) return;
  ops::OrderAfter(device, device_);
  copy_stream_ = device;
}

void CacheState::BeforeGather(const ops::Device& device) {
  if (copy_stream_) ops::OrderAfter(device, *copy_stream_);
}

CacheState::Layer& CacheState::LayerOf(const void* pages) {
  const auto found = layers_.find(pages);
  if (found == layers_.end()) throw std::logic_error("TVM passed pages that belong to no layer");
  return found->second;
}

Rotation CacheState::RotationOf(bool slides, RopeMode when) const {
  if (rope_mode_ != when) return {};
  return (slides ? frequencies_.sliding : frequencies_.full)->rotation();
}

bool CacheState::UnannouncedLayerSlides(const AttentionParams& p) const {
  if (!settings_.Has(LayerKind::kSliding)) return false;
  if (!settings_.Has(LayerKind::kFull)) return true;
  const bool rotations_differ =
      rope_mode_ == RopeMode::kInline && frequencies_.full != frequencies_.sliding;
  if (p.num_tokens <= settings_.layer_window && !rotations_differ) return false;
  throw std::invalid_argument(
      "the result depends on whether the layer slides, which TVM's builtin does not say. Call "
      "ropewalk.self_attention or ropewalk.attention_with_shared_kv, with the same arguments");
}

void CacheState::AttendRagged(AttentionParams& p, const ops::Device& device) {
  pages_lack_step_ = p.lse.data == first_lse_;
  next_depth_ = 0;
  if (p.q.data != fused_.split.q_out.data) {
    const bool slides = announced_layer_
                            ? settings_.layers[*announced_layer_] == LayerKind::kSliding
                            : UnannouncedLayerSlides(p);
    return RunRagged(p, slides, device);
  }
  ops::Check(p, device);
  fused_.reads_qkv = CanReadInPlace(fused_.split, p.out);
  fused_.ragged = p;
}

void CacheState::RunRagged(AttentionParams& p, bool slides, const ops::Device& device) const {
  if (slides) p.mask.window = static_cast<int32_t>(settings_.layer_window);
  p.rotation = RotationOf(slides, RopeMode::kInline);
  ops::Run(p, device);
}

void CacheState::AttendPaged(AttentionParams& p, const ops::Device& device) {
  const bool slides = LayerOf(p.k.data).slides;
  const bool launches_held = p.q.data == fused_.split.q_out.data && !fused_.launched;
  if (launches_held) LaunchSplit(slides, nullptr, device);
  if (IsInQkv(p.q.data)) p.q = fused_.split.q;
  p.rotation = RotationOf(slides, RopeMode::kInline);
  if (launches_held && fused_.ragged) {
    if (sizes_.sequence_windows && ops::TakesOwnKeys(p, device)) return RunWithOwnKeys(p, device);
    RunRagged(*fused_.ragged, slides, device);
  }
  if (p.lse.data == first_lse_) {
    pages_lack_step_ = false;
    next_depth_ = 0;
  }
  const int depth = next_depth_++;

  if (p.mask.tree_indptr || sizes_.sequence_windows) return ops::Run(p, device);
  // In a tree's later rounds the pages hold several new tokens, yet TVM asks for no mask.
  p.mask.causal = p.q_indptr && !pages_lack_step_;
  // TVM cuts a window from each depth on its own, so a fork would see up to two of them.
  p.mask.window = slides ? static_cast<int32_t>(settings_.layer_window) : 0;
  p.mask.by_position = p.mask.causal || slides;
  if (slides && depth > 0) {
    // TVM's first position is wrong for a block shorter than the window, so count from the end.
    p.positions.first_keys = {};
    p.positions.keys_include_queries = !pages_lack_step_;
  }
  ops::Run(p, device);
}

// Under per-sequence windows TVM appends last, since the new token may take a slot that this step
// still reads. A decode's `ragged` then has one key for each token, which the paged pass can add.
void CacheState::RunWithOwnKeys(AttentionParams& p, const ops::Device& device) {
  const AttentionParams& ragged = *fused_.ragged;
  p.own_k = AsRows(ragged.k);
  p.own_v = AsRows(ragged.v);
  p.out = ragged.out;
  p.lse = ragged.lse;
  ops::Run(p, device);
  fused_.merged = true;
}

// Also points the held `ragged` at its inputs.
void CacheState::LaunchSplit(bool slides, const CacheWrite* write, const ops::Device& device) {
  fused_.launched = true;
  RopeParams split = fused_.split;
  split.rotation = RotationOf(slides, RopeMode::kNormal);
  // Write only what a later slot will read.
  if (IsInQkv(split.q_out.data)) split.q = {}, split.q_out = {};
  if (!fused_.ragged || IsInQkv(split.k_out.data)) split.k_out = {};
  if (!fused_.ragged || IsInQkv(split.v_out.data)) split.v_out = {};
  if (write) split.cache = *write;
  if (!write && !split.v_out) split.v = {};
  if (write || split.q_out) ops::Run(split, device);
  if (!fused_.ragged) return;

  AttentionParams& ragged = *fused_.ragged;
  if (IsInQkv(ragged.q.data)) ragged.q = fused_.split.q;
  if (IsInQkv(ragged.k.data)) ragged.k = AsOnePage(fused_.split.k);
  if (IsInQkv(ragged.v.data)) ragged.v = AsOnePage(fused_.split.v);
}

// Whether `buffer` is one of TVM's q, k and v buffers that stays unwritten.
bool CacheState::IsInQkv(const void* buffer) const {
  if (!fused_.reads_qkv) return false;
  const RopeParams& split = fused_.split;
  if (buffer == split.v_out.data) return true;
  return rope_mode_ != RopeMode::kNormal &&
         (buffer == split.q_out.data || buffer == split.k_out.data);
}

}  // namespace ropewalk::cache
