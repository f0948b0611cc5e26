#include "ropewalk/ops/replay.h"

#include <algorithm>
#include <list>
#include <span>
#include <utility>
#include <vector>

#include "ropewalk/ops/cuda_access.h"

namespace ropewalk::ops {
namespace {

constexpr size_t kMostTraces = 64;
// Building a graph costs about what several replays save.
constexpr int kRepeatsBeforeGraph = 3;

// Frequencies lie in host memory, where others may take their place.
std::span<const double> TurnsOf(const Operation& operation) {
  return std::visit(
      [](const auto& p) -> std::span<const double> {
        if constexpr (requires { p.rotation; }) {
          if (p.rotation.turns) return {p.rotation.turns, static_cast<size_t>(p.rotation.dim / 2)};
        }
        return {};
      },
      operation);
}

bool FitsGraph(const Operation& operation, [[maybe_unused]] const Device& device) {
  if constexpr (kBuiltWithCuda) {
    if (auto* linear = std::get_if<LinearParams>(&operation))
      return cuda::FitsGraph(*linear, StreamOf(device));
  }
  if (auto* rope = std::get_if<RopeParams>(&operation))
    return rope->length_rule.kind == LengthRule::Kind::kFixed;
  return operation.index() > 0;
}

struct Trace {
  struct Entry {
    Operation operation;
    std::vector<double> turns;
  };

  bool Has(size_t index, const Operation& operation) const {
    return index < entries.size() && entries[index].operation == operation &&
           std::ranges::equal(entries[index].turns, TurnsOf(operation));
  }

  void Launch(size_t count) const {
    for (const Entry& entry : std::span(entries).first(count)) {
      std::visit(
          [this](const auto& p) {
            if constexpr (kBuiltWithCuda && requires { p.dtype; }) cuda::Run(p, StreamOf(device));
          },
          entry.operation);
    }
  }

  void Repeat() {
    if (graph && graph()) return;
    graph = nullptr;
    const auto launch = [this] { Launch(entries.size()); };
    if (++repeats < kRepeatsBeforeGraph) return launch();
    repeats = 0;
    if constexpr (kBuiltWithCuda) graph = cuda::RunAndRecord(StreamOf(device), launch);
  }

  Device device;
  std::vector<Entry> entries;
  int repeats = 0;
  cuda::Graph graph;
};

thread_local std::list<Trace> traces;  // the latest used comes first

class Run {
 public:
  Run() { current = this; }
  ~Run() { current = nullptr; }

  bool HoldBack(const Operation& operation, const Device& device) {
    if (!std::exchange(begun_, true)) Begin(device);
    if (device != own_.device) Abandon();
    if (abandoned_) return false;
    const auto differs = [&](auto trace) { return !trace->Has(held_, operation); };
    if (!std::ranges::all_of(candidates_, differs)) {
      std::erase_if(candidates_, differs);
      ++held_;
      return true;
    }
    LaunchHeld();
    abandoned_ = !FitsGraph(operation, device);
    const std::span turns = TurnsOf(operation);
    own_.entries.push_back({operation, {turns.begin(), turns.end()}});
    return false;
  }

  void Abandon() {
    abandoned_ = true;
    LaunchHeld();
  }

  void End() {
    for (const auto trace : candidates_) {
      if (trace->entries.size() != held_) continue;
      traces.splice(traces.begin(), traces, trace);
      return trace->Repeat();
    }
    LaunchHeld();
    if (abandoned_ || own_.entries.empty()) return;
    traces.push_front(std::move(own_));
    if (traces.size() > kMostTraces) traces.pop_back();
  }

  static inline thread_local Run* current = nullptr;

 private:
  void Begin(const Device& device) {
    own_.device = device;
    if constexpr (kBuiltWithCuda) abandoned_ = !cuda::UsesGraphs() || IsCapturing(device);
    for (auto trace = traces.begin(); !abandoned_ && trace != traces.end(); ++trace) {
      if (trace->device == device) candidates_.push_back(trace);
    }
  }

  void LaunchHeld() {
    const auto candidates = std::exchange(candidates_, {});
    if (candidates.empty()) return;
    const auto first = candidates[0]->entries.begin();
    own_.entries.assign(first, first + held_);
    own_.Launch(held_);
  }

  bool begun_ = false, abandoned_ = false;
  std::vector<std::list<Trace>::iterator> candidates_;  // those that begin with the held operations
  size_t held_ = 0;
  Trace own_;  // once no candidate is left
};

}  // namespace

void RunAsGraph(const std::function<void()>& run) {
  if (IsInRun()) return run();
  Run state;
  try {
    run();
  } catch (...) {
    state.Abandon();
    throw;
  }
  state.End();
}

bool IsInRun() { return Run::current; }

bool HoldBack(const Operation& operation, const Device& device) {
  return Run::current->HoldBack(operation, device);
}

}  // namespace ropewalk::ops
