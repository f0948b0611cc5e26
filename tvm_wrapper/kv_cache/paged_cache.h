// The page table with its memory: each layer's pages, and the index arrays of the open step.
// It serves one thread at a time, on whichever stream is current.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include "ropewalk/cache/step_indices.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/layout.h"
#include "tvm_wrapper/kv_cache/settings.h"

namespace ropewalk::kv_cache {

class PagedCache {
 public:
  using Layout = adapter::Layout;
  using Numbers = cache::PageTable::Numbers;

  struct Layer : LayerSettings {
    int group = 0;
    int pool = 0;
    tvm::ffi::Tensor memory;  // [pages, 2, heads, slots, features]; MLA has no V half
    tvm::ffi::Tensor k_scales, v_scales;
    SlotPool k, v, whole;  // `whole` has the V heads after the K heads
    // What every call on this layer has in common.
    RopeParams store;
    AttentionParams attend;
  };

  // The arguments that a layer's calls share. `device` is that of the tensors.
  struct LayerCall {
    int64_t layer;
    double sm_scale;
    ops::Device device;
  };

  PagedCache(Settings settings, DType dtype, ops::Device device);
  PagedCache(const PagedCache&) = delete;

  const Settings& settings() const { return settings_; }
  DType dtype() const { return dtype_; }
  const ops::Device& device() const { return device_; }
  // Refuses while a checkpoint is half imported, unless the caller asks for `AnyTable`.
  cache::PageTable& table();
  const cache::PageTable& AnyTable() const { return table_; }

  void Clear();
  void Remove(int64_t id);
  // `positions` is [axes, tokens], for multimodal RoPE.
  void BeginStep(Numbers ids, Numbers lengths, std::optional<Numbers> parents,
                 std::optional<Numbers> positions = {});
  void EndStep(bool strict);
  void UndoStep();
  tvm::ffi::Tensor QueryPositions();
  // Into [layers, tokens, heads, features]. MLA has no heads and no `v`.
  void ReadBack(int64_t id, int64_t begin, int64_t end, const Layout& k, const Layout& v,
                const ops::Device& device);

  // In layers.cc. A layer that is announced and then does not store has failed.
  void Announce(int64_t layer);
  // The layer counts as failed, even if it has stored.
  void Revoke(int64_t layer);
  void Attend(const LayerCall& call, const Layout& qkv, const Layout& sinks, const Layout& out,
              const HeadNorm& norm = {});
  void AppendLatent(const LayerCall& call, const Layout& kv);
  void AttendShared(const LayerCall& call, const Layout& q, const Layout& k, const Layout& out);
  void AttendPast(const LayerCall& call, const Layout& q, const Layout& out, const Layout& lse);
  void AttendNew(const LayerCall& call, const Layout& q, const Layout& k, const Layout& v,
                 const Layout& out, const Layout& lse);

  // In checkpoint.cc.
  std::string LayoutHash() const;
  std::string CheckpointMetadata(int64_t id);
  void ExportPages(int64_t id, int64_t layer, const tvm::ffi::Tensor& target);
  void PrepareImport(int64_t id, std::string_view metadata);
  void ImportPages(int64_t id, int64_t layer, const tvm::ffi::Tensor& source);
  void FinishImport(int64_t id);

 private:
  using Keys = cache::StepIndices::Keys;

  struct Import {
    int64_t id;
    std::vector<bool> arrived;  // for each layer
  };

  tvm::ffi::Tensor Allocate(int64_t count, DLDataType type) const;
  HeadScales UploadScales(const std::vector<float>& scales, tvm::ffi::Tensor& memory);
  Layer MakeLayer(const LayerSettings& settings);
  void CheckPositions(Numbers positions, Numbers lengths, bool has_trees) const;
  bool FollowStream();
  void MarkStepDone();
  void MoveSlots(int pool, std::span<const cache::Move> moves);
  Indices UploadAside(std::span<const int32_t> values);
  void RequireStep() const;
  void RequireDevice(const char* name, const ops::Device& device) const;

  const Layer& Enter(const LayerCall& call, const char* name, const Layout& first);
  void RequireRows(const char* name, const Layout& tensor, int heads, int features,
                   bool may_pad = false) const;
  void RequireStored(int64_t layer);
  void Store(const LayerCall& call, RopeParams& p);
  void AttendPages(const LayerCall& call, Keys keys, Rows<const void> q, const float* sinks,
                   Rows<void> out, Rows<float> lse);

  const cache::Sequence& Checkpointed(int64_t id);
  Import& Importing(int64_t id);
  void CopyPages(const cache::Sequence& sequence, int64_t layer, const tvm::ffi::Tensor& tensor,
                 bool to_tensor);

  const Settings settings_;
  const DType dtype_;
  ops::Device device_;  // with the stream of the latest work, outside graph capture
  ops::Event done_;     // marks that work, for a caller that changes streams
  bool capturing_ = false;
  cache::PageTable table_;
  cache::StepIndices indices_;
  std::vector<Layer> layers_;
  std::vector<bool> attended_new_;  // for each layer: self-attention has run in this step
  // On the device. `aside_` holds the indices of copies, which may come during a step.
  tvm::ffi::Tensor index_memory_, aside_, positions_;
  tvm::ffi::Tensor queries_, shared_out_, lse_;
  std::optional<Import> import_;
};

DLDataType DataTypeOf(DType dtype);

}  // namespace ropewalk::kv_cache
