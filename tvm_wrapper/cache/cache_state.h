// The runner behind the slots of one cache. Like TVM's cache, it serves one thread at a time.
//
// Only the slots that get `pages` can tell which layer runs, yet `split_rotary` and `ragged` depend
// on the layer. So those two only check and hold their arguments, and the next slot that shows
// `pages` launches them. TVM always calls one before its builtin returns. That also makes a single
// launch of `split_rotary` and an `append` that comes before any paged attention, and of a
// decode step's `ragged`, `decode_sw` and `merge`.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "tvm_wrapper/cache/settings.h"
#include "tvm_wrapper/cache/slot_runner.h"

namespace ropewalk::cache {

class CacheState final : public SlotRunner {
 public:
  // `device` has the stream that TVM will compute on.
  CacheState(Settings settings, Sizes sizes, LayerFrequencies frequencies, DType dtype,
             ops::Device device);

  const Settings& settings() const { return settings_; }
  const Sizes& sizes() const { return sizes_; }
  DType dtype() const { return dtype_; }
  const ops::Device& device() const { return device_; }
  RopeMode rope_mode() const { return rope_mode_; }

  // While a layer is probed the slots launch nothing, and note the buffers that TVM passes.
  void Probe(std::optional<int> layer) { probed_layer_ = layer; }

  // For the builtins that have no `split_rotary`, and so may never show `pages`.
  void Announce(std::optional<int> layer) { announced_layer_ = layer; }
  // Rises with each attention slot that runs.
  int64_t attention_calls() const { return attention_calls_; }

  void ForgetStoredLayers();
  std::vector<int64_t> UnstoredLayers() const;

  void SplitRotary(const RopeParams& params, bool rotate, const ops::Device& device) override;
  void Append(const RopeParams& params, const ops::Device& device) override;
  void Attend(AttentionParams& params, const SlotOptions& options,
              const ops::Device& device) override;
  void Merge(const MergeParams& params, const ops::Device& device) override;
  void BeforeMove(const void* pages, const ops::Device& device) override;
  void BeforeGather(const ops::Device& device) override;

 private:
  struct Layer {
    int index = 0;
    bool slides = false;
    bool stored = false;
  };

  // An `attention_with_fused_qkv`. TVM's q, k and v buffers show that a slot belongs to it, so what
  // a failed call leaves here can mislead no later one.
  struct FusedCall {
    RopeParams split;
    bool launched = false;
    // Inputs that `split` would only copy are read from qkv instead.
    bool reads_qkv = false;
    std::optional<AttentionParams> ragged;
    // One launch did the work of `ragged`, of the slot after it and of the `merge` to come.
    bool merged = false;
  };

  Layer& LayerOf(const void* pages);
  Rotation RotationOf(bool slides, RopeMode when) const;
  bool UnannouncedLayerSlides(const AttentionParams& p) const;

  void AttendRagged(AttentionParams& p, const ops::Device& device);
  void AttendPaged(AttentionParams& p, const ops::Device& device);
  void RunRagged(AttentionParams& p, bool slides, const ops::Device& device) const;
  void RunWithOwnKeys(AttentionParams& p, const ops::Device& device);
  void LaunchSplit(bool slides, const CacheWrite* write, const ops::Device& device);
  bool IsInQkv(const void* buffer) const;

  const Settings settings_;
  const Sizes sizes_;
  const LayerFrequencies frequencies_;
  const DType dtype_;
  const ops::Device device_;
  const RopeMode rope_mode_;

  std::unordered_map<const void*, Layer> layers_;  // by the address of their pages
  const void* first_pages_ = nullptr;
  // Where TVM has the first kernel of a whole attention write its LSE.
  const float* first_lse_ = nullptr;
  std::optional<ops::Device> copy_stream_;
  std::optional<int> probed_layer_;
  std::optional<int> announced_layer_;
  int64_t attention_calls_ = 0;

  FusedCall fused_;
  bool pages_lack_step_ = false;  // `ragged` covered the step's own tokens
  int next_depth_ = 0;
};

}  // namespace ropewalk::cache
