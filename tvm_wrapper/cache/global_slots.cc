// The slots as global functions. They keep no state, so they have TVM's default settings: the whole
// head rotates, unscaled, `split_rotary` uses a theta of 10000, and a layer's window is 1024.
#include <stdexcept>

#include "tvm_wrapper/cache/settings.h"
#include "tvm_wrapper/cache/slots.h"
#include "tvm_wrapper/rope_scaling.h"

namespace ropewalk::cache {
namespace {

class DefaultRunner final : public SlotRunner {
 public:
  void SplitRotary(const RopeParams& params, bool rotate, const ops::Device& device) override {
    if (!rotate) return ops::Run(params, device);
    RopeSettings settings;
    settings.head_dim = params.head_dim;
    const auto frequencies = FrequenciesFor(settings);
    RopeParams rotating = params;
    rotating.rotation = frequencies->rotation();
    ops::Run(rotating, device);
  }

  void Append(const RopeParams& params, const ops::Device& device) override {
    ops::Run(params, device);
  }

  void Attend(AttentionParams& p, const SlotOptions& options, const ops::Device& device) override {
    if (options.window_slot && options.causal) {
      // Here TVM's flag says that the keys are the window of a layer, just before the queries.
      p.mask.window = kDefaultLayerWindow;
      p.mask.by_position = true;
      p.positions.first_keys = {};
      p.positions.keys_include_queries = false;
    } else {
      p.mask.causal = options.causal;
    }
    if (!options.inline_rope) return ops::Run(p, device);
    if (p.mask.tree_indptr) {
      throw std::invalid_argument("inline_rope is 1, expected 0: a tree's keys have no positions");
    }
    RopeSettings settings;
    settings.head_dim = p.qk_dim;
    settings.theta = options.rope_theta;
    settings.position_scale = options.rope_scale;
    const auto frequencies = FrequenciesFor(settings);
    p.rotation = frequencies->rotation();
    ops::Run(p, device);
  }
};

TVM_FFI_STATIC_INIT_BLOCK() {
  SlotBinder(std::make_shared<DefaultRunner>(), /*global=*/true).BindAll();
}

}  // namespace
}  // namespace ropewalk::cache
