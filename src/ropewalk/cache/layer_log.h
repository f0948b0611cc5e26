// Which layers have stored their K/V, in the open step and ever.
//
// A model need not store in every layer, so a step is whole once it has run those in use. They are
// ranked by their first store. A sequence that began when n were in use has K/V in the first n.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace ropewalk::cache {

class LayerLog {
 public:
  explicit LayerLog(int num_layers) : ranks_(num_layers, kUnused), states_(num_layers) {}

  int32_t in_use() const { return in_use_; }
  bool IsAmongFirst(int layer, int32_t count) const {
    return ranks_[layer] < count || count == std::ssize(ranks_);
  }
  bool HasStored(int layer) const { return states_[layer] == State::kStored; }
  // Until some step has been kept, the layers in use may be only those before an interrupt.
  bool StepIsWhole() const { return Count(State::kStored) == (known_ ? in_use_ : states_.size()); }
  bool AnyHasRun() const { return Count(State::kIdle) < states_.size(); }
  bool AnyHasFailed() const { return Count(State::kBegun) > 0; }

  // Such as "1, 3": the layers that have not stored, of all or of those in use.
  std::string Missing(bool of_all) const {
    std::string list;
    for (int layer = 0; layer < std::ssize(states_); ++layer) {
      if (HasStored(layer) || (!of_all && ranks_[layer] == kUnused)) continue;
      list += (list.empty() ? "" : ", ") + std::to_string(layer);
    }
    return list;
  }

  void BeginStep() { std::ranges::fill(states_, State::kIdle); }
  // A layer that begins and does not end has failed.
  void Begin(int layer) {
    if (!HasStored(layer)) states_[layer] = State::kBegun;
  }
  void End(int layer) {
    if (ranks_[layer] == kUnused) ranks_[layer] = in_use_++;
    states_[layer] = State::kStored;
  }
  void Fail(int layer) { states_[layer] = State::kBegun; }
  void KeepStep() { known_ = in_use_ > 0; }

 private:
  enum class State : uint8_t { kIdle, kBegun, kStored };
  static constexpr int32_t kUnused = INT32_MAX;

  size_t Count(State state) const { return std::ranges::count(states_, state); }

  std::vector<int32_t> ranks_;
  std::vector<State> states_;
  int32_t in_use_ = 0;
  bool known_ = false;
};

}  // namespace ropewalk::cache
