// The functions that TVM's paged KV cache calls, under its "tirx" convention.
#pragma once

#include <tvm/ffi/function.h>

#include <memory>

#include "tvm_wrapper/adapter/bind.h"
#include "tvm_wrapper/cache/slot_runner.h"

namespace ropewalk::cache {

struct Slots {
  tvm::ffi::Function split_rotary, append, append_mla;
  tvm::ffi::Function ragged, prefill, decode, prefill_sw, decode_sw, tree_ragged, tree_paged, mla;
  tvm::ffi::Function merge, copy_page, compact, debug_get_kv, debug_get_kv_mla;
};

// Makes the slots of one runner, which then lives as long as they do.
class SlotBinder {
 public:
  // With `global`, each also becomes the global function of its name.
  SlotBinder(std::shared_ptr<SlotRunner> runner, bool global)
      : runner_(std::move(runner)), global_(global) {}

  Slots BindAll() const {
    Slots slots;
    BindPageSlots(slots);
    BindAttentionSlots(slots);
    return slots;
  }

 private:
  void BindPageSlots(Slots& slots) const;
  void BindAttentionSlots(Slots& slots) const;

  // `entry` takes the runner and then what the adapter passes.
  template <const adapter::Signature& kSignature, class... Parameters>
  tvm::ffi::Function Bind(void (*entry)(SlotRunner&, const adapter::Call<kSignature>&,
                                        Parameters...)) const {
    const auto closure = [entry, runner = runner_](const adapter::Call<kSignature>& call,
                                                   Parameters... arguments) {
      entry(*runner, call, arguments...);
    };
    if (global_) adapter::Register<kSignature>(closure);
    return adapter::Bind<kSignature>(closure);
  }

  std::shared_ptr<SlotRunner> runner_;
  bool global_;
};

}  // namespace ropewalk::cache
