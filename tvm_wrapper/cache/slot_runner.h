// What a slot hands its checked arguments to. TVM tells a slot little, so the runner supplies the
// rest: the rotation, the mask and the moment of the launch.
#pragma once

#include "ropewalk/ops/run.h"

namespace ropewalk::cache {

// What TVM passes to an attention slot besides tensors and the scale.
struct SlotOptions {
  enum class Keys { kRagged, kPaged, kLatent };
  Keys keys = Keys::kPaged;
  bool window_slot = false;  // prefill_sw or decode_sw
  bool causal = false;
  bool inline_rope = false;
  double rope_scale = 1.0;
  double rope_theta = 1e4;
};

class SlotRunner {
 public:
  virtual ~SlotRunner() = default;

  // `params` copies q, k and v and has positions, but no rotation.
  virtual void SplitRotary(const RopeParams& params, bool rotate, const ops::Device& device) = 0;
  virtual void Append(const RopeParams& params, const ops::Device& device) = 0;
  // `params` has positions and any tree, but no other mask and no rotation.
  virtual void Attend(AttentionParams& params, const SlotOptions& options,
                      const ops::Device& device) = 0;
  virtual void Merge(const MergeParams& params, const ops::Device& device) {
    ops::Run(params, device);
  }

  // Called before slots of `pages` are copied within the pool, or out of it.
  virtual void BeforeMove(const void* /*pages*/, const ops::Device&) {}
  virtual void BeforeGather(const ops::Device&) {}
};

}  // namespace ropewalk::cache
