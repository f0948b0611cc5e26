// The stateless functions that TVM's own paged KV cache calls, under its "tirx" convention.
#pragma once

#include <tvm/ffi/function.h>

#include <map>
#include <memory>
#include <optional>

#include "ropewalk/core/frequencies.h"
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk::slots {

// What TVM tells no slot. The global functions have these defaults, as TVM's own kernels do.
struct SlotSettings {
  std::shared_ptr<const Frequencies> frequencies;  // null: the whole head rotates, unscaled
  float soft_cap = 0;
  std::optional<double> sm_scale;  // replaces each call's
  double score_factor = 1;
  // TVM copies pages on a stream of its own, which never waits for the `append` before it.
  std::optional<ops::Device> compute_stream;
};

// Every slot, by name, over one set of settings that lives as long as they do.
class Slots {
 public:
  // With `global`, each also becomes the global function of its name.
  Slots(std::shared_ptr<const SlotSettings> settings, bool global)
      : settings_(std::move(settings)), global_(global) {
    BindPageSlots();
    BindAttentionSlots();
  }

  const tvm::ffi::Function& operator[](std::string_view name) const { return slots_.at(name); }

 private:
  void BindPageSlots();
  void BindAttentionSlots();

  // `entry` takes the settings and then what the adapter passes.
  template <const adapter::Signature& kSignature, class... Parameters>
  void Bind(void (*entry)(const SlotSettings&, const adapter::Call<kSignature>&, Parameters...)) {
    const auto closure = [entry, settings = settings_](const adapter::Call<kSignature>& call,
                                                       Parameters... arguments) {
      entry(*settings, call, arguments...);
    };
    if (global_) adapter::Register<kSignature>(closure);
    slots_[kSignature.function] = adapter::Bind<kSignature>(closure);
  }

  std::shared_ptr<const SlotSettings> settings_;
  bool global_;
  std::map<std::string_view, tvm::ffi::Function> slots_;
};

}  // namespace ropewalk::slots
