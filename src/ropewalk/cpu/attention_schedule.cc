// The CPU's attention scheduler. It estimates each sequence's cost and cuts the call into tasks of
// about equal cost for the thread pool. A task is a block of rows or, where those are too few, one
// KV split of a block, as in Flash-Decoding; the thread that finishes a block's last split combines
// them. Nothing chosen here changes the bits: see row_block.h.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "ropewalk/cpu/executor.h"
#include "ropewalk/cpu/scratch.h"

namespace ropewalk::cpu {
namespace {

// Enough that the threads finish at about the same time.
constexpr int kTasksPerThread = 4;
// Keeps a block's queries and sums within a core's second-level cache.
constexpr int kBlockBytes = 384 << 10;

struct SequencePlan {
  Sequence sequence;
  KvSplits splits;
  int rows = 0;
  double head_cost = 0;  // rough nanoseconds for one KV head
  int block_heads = 1;
  int block_rows = 0;
  int row_blocks = 1;       // for each KV head
  int tasks_per_block = 1;  // 1, or the number of splits
  int64_t first_task = 0;
  // If the splits are tasks: where the first block's states and counter are.
  int64_t first_state = 0;
  int64_t first_counter = 0;
};

int Ceil(double x) { return static_cast<int>(std::ceil(x)); }

double HeadCost(const AttentionParams& p, const SequencePlan& plan) {
  constexpr double kProductsPerNanosecond = 48, kReadsPerNanosecond = 8, kKeysPerRowSetUp = 32;
  const double keys = Min(plan.splits.length * plan.splits.count, plan.sequence.keys.size);
  const double products = plan.rows * (keys + kKeysPerRowSetUp);
  return (p.qk_dim + p.v_dim) * (products / kProductsPerNanosecond + keys / kReadsPerNanosecond);
}

class Schedule {
 public:
  Schedule(const AttentionParams& p, const ThreadPool& pool) : p_(p) {
    double cost = 0;
    plans_.reserve(p.num_sequences);
    for (int index = 0; index < p.num_sequences; ++index) {
      const Sequence sequence = SequenceOf(p, index);
      if (sequence.queries.size == 0) continue;
      SequencePlan plan{sequence, KvSplitsOf(p, sequence), RowsOf(p, sequence)};
      plan.head_cost = HeadCost(p, plan);
      cost += plan.head_cost * p.num_kv_heads;
      plans_.push_back(plan);
    }
    threads_ = ThreadsFor(pool, cost);
    const double task_cost = threads_ == 1 ? cost : cost / (threads_ * kTasksPerThread);
    for (SequencePlan& plan : plans_) Cut(plan, task_cost);
    if (num_counters_ == 0) return;
    states_ = Scratch(Use::kSharedStates, states_size_);
    splits_done_ = std::vector<std::atomic<int>>(num_counters_);
  }

  int threads() const { return threads_; }
  int64_t num_tasks() const { return num_tasks_; }

  void RunTask(const Kernels& kernels, int64_t task) {
    const SequencePlan& plan =
        *(std::ranges::upper_bound(plans_, task, {}, &SequencePlan::first_task) - 1);
    const auto index = static_cast<int>((task - plan.first_task) / plan.tasks_per_block);
    const auto split = static_cast<int>((task - plan.first_task) % plan.tasks_per_block);
    // Later rows see more keys, and long tasks should start first.
    const int first_row = (plan.row_blocks - 1 - index % plan.row_blocks) * plan.block_rows;
    const int first_head = index / plan.row_blocks * plan.block_heads;
    const RowBlock block{plan.sequence, plan.splits,
                         first_head,    Min(plan.block_heads, p_.num_kv_heads - first_head),
                         first_row,     Min(plan.block_rows, plan.rows - first_row)};
    if (plan.tasks_per_block == 1) return kernels.attend(p_, block);

    float* states = states_ + plan.first_state + index * BlockStatesSize(plan);
    kernels.attend_split(p_, block, split, states + split * StateSize(p_, block.Size()));
    if (++splits_done_[plan.first_counter + index] == plan.splits.count) {
      kernels.combine_splits(p_, block, states);
    }
  }

 private:
  int64_t BlockStatesSize(const SequencePlan& plan) const {
    return plan.splits.count * StateSize(p_, plan.block_heads * plan.block_rows);
  }

  // Blocks of whole heads, which read whole pages if the tasks are long enough.
  void CutHeads(SequencePlan& plan, double wanted_tasks) const {
    const int heads = p_.num_kv_heads;
    if (wanted_tasks > 1) plan.tasks_per_block = plan.splits.count;
    const int blocks = Clamp(Ceil(wanted_tasks / plan.tasks_per_block),
                             CeilDiv(heads, kMaxDecodeBlockRows / plan.rows), heads);
    plan.block_heads = p_.k_scales || p_.v_scales ? 1 : CeilDiv(heads, blocks);
    plan.block_rows = plan.rows;
  }

  void CutRows(SequencePlan& plan, double wanted_tasks) const {
    const double wanted = wanted_tasks / p_.num_kv_heads;
    const int steps = CeilDiv(plan.rows, kRowStep);
    // Cutting rows comes first, since it needs no states.
    if (wanted > steps) plan.tasks_per_block = plan.splits.count;
    const int row_bytes = (p_.qk_dim + p_.v_dim) * sizeof(float);
    const int most_steps = Clamp(kBlockBytes / row_bytes, kRowStep, kMaxBlockRows) / kRowStep;
    const int blocks =
        Clamp(Ceil(wanted / plan.tasks_per_block), CeilDiv(steps, most_steps), steps);
    plan.block_rows = Min(CeilDiv(steps, blocks) * kRowStep, plan.rows);
    plan.row_blocks = CeilDiv(plan.rows, plan.block_rows);
  }

  // Only a sequence that costs more than a task runs its splits apart, so their states take memory
  // in proportion to the threads, not the batch.
  void Cut(SequencePlan& plan, double task_cost) {
    const double wanted_tasks = plan.head_cost * p_.num_kv_heads / task_cost;
    plan.rows <= kMaxDecodeRows ? CutHeads(plan, wanted_tasks) : CutRows(plan, wanted_tasks);
    const int64_t all_blocks =
        int64_t{plan.row_blocks} * CeilDiv(p_.num_kv_heads, plan.block_heads);
    plan.first_task = num_tasks_;
    num_tasks_ += all_blocks * plan.tasks_per_block;
    if (plan.tasks_per_block == 1) return;
    plan.first_state = states_size_;
    plan.first_counter = num_counters_;
    states_size_ += all_blocks * BlockStatesSize(plan);
    num_counters_ += all_blocks;
  }

  const AttentionParams& p_;
  std::vector<SequencePlan> plans_;
  int threads_ = 1;
  int64_t num_tasks_ = 0;
  int64_t states_size_ = 0;
  int64_t num_counters_ = 0;
  float* states_ = nullptr;
  std::vector<std::atomic<int>> splits_done_;
};

}  // namespace

void Executor::Run(const AttentionParams& p) const {
  if (p.num_tokens == 0 || p.num_qo_heads == 0) return;
  Schedule schedule(p, pool);
  pool.Run(schedule.num_tasks(), schedule.threads(),
           [&](int64_t task) { schedule.RunTask(kernels, task); });
}

}  // namespace ropewalk::cpu
