// What the registered functions hand to the back ends: the entry, the device and the stream.
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdlib>

#include "fake_back_ends.h"
#include "harness.h"
#include "ropewalk/ops/replay.h"
#include "ropewalk/ops/run.h"
#include "test_tensor.h"

namespace ropewalk {
namespace {

using namespace testing;

constexpr DLDevice kGpu{kDLCUDA, 1};

alignas(256) float memory[6][1024];
int32_t positions[] = {0, 1};

tvm::ffi::Function Global(const std::string& name) {
  notes = {.capturing = notes.capturing};
  return tvm::ffi::Function::GetGlobalRequired("ropewalk." + name);
}

// q and k are cut from one fused [2, 4 + 2 + 2, 8] buffer.
const TestTensor kQ{memory[0], kF32, {2, 4, 8}, {64, 8, 1}};
const TestTensor kK{memory[0], kF32, {2, 2, 8}, {64, 8, 1}, 32 * sizeof(float)};
const TestTensor kQOut{memory[1], kF32, {2, 4, 8}};
const TestTensor kKOut{memory[2], kF32, {2, 2, 8}};
const TestTensor kPositions{positions, kI32, {2}};
const TestTensor kTable{memory[3], kF32, {4, 8}};

std::string EntryAfter(const std::string& outcome) {
  CHECK_EQ(notes.cpu_runs, outcome == "ok" ? 1 : 0);
  return outcome != "ok" ? "refused" : notes.rope.in_place ? "in place" : "restrict";
}

template <class Rotate>
void CheckEntries(Rotate rotate) {
  CHECK_EQ(EntryAfter(rotate(kQOut, kKOut)), "restrict");
  CHECK_EQ(EntryAfter(rotate(kQOut, kK.At(48 * sizeof(float)))), "restrict");
  CHECK_EQ(EntryAfter(rotate(kQ, kK)), "in place");
  CHECK_EQ(EntryAfter(rotate(kQOut, kK)), "in place");
  CHECK_EQ(EntryAfter(rotate(kQ.At(sizeof(float)), kKOut)), "refused");
  CHECK_EQ(EntryAfter(rotate(kQOut, kK.At(0))), "refused");
  CHECK_EQ(EntryAfter(rotate(kQOut, TestTensor{memory[1], kF32, {2, 2, 8}})), "refused");
}

TEST(EveryOutOfPlaceRopeChoosesItsEntry) {
  int32_t bounds[] = {0, 1, 2};
  CheckEntries([](const TestTensor& q_out, const TestTensor& k_out) {
    return Outcome(Global("apply_rope_pos_ids"), kQ, kK, kPositions, nullptr, false, 1.0, 1e4,
                   nullptr, q_out, k_out);
  });
  CheckEntries([&bounds](const TestTensor& q_out, const TestTensor& k_out) {
    return Outcome(Global("apply_rope"), kQ, kK, TestTensor{bounds, kI32, {3}}, kPositions, nullptr,
                   false, 1.0, 1e4, nullptr, q_out, k_out);
  });
  CheckEntries([](const TestTensor& q_out, const TestTensor& k_out) {
    return Outcome(Global("apply_rope_with_cos_sin_cache"), kPositions, kQ, kK, 8, kTable, true,
                   q_out, k_out);
  });
}

TEST(InPlaceFunctionsSaySo) {
  CHECK_EQ(EntryAfter(Outcome(Global("apply_rope_pos_ids_inplace"), kQ, kK, kPositions, nullptr,
                              false, 1.0, 1e4, nullptr)),
           "in place");
  CHECK_EQ(
      EntryAfter(Outcome(Global("rotary_embedding"), kPositions, kQ, nullptr, 8, kTable, true)),
      "in place");
}

std::string RotateOnGpu(const TestTensor& at = kPositions) {
  return Outcome(Global("rotary_embedding"), at.On(kGpu), kQ.On(kGpu), kK.On(kGpu), 8,
                 kTable.On(kGpu), true);
}

TEST(EachCallReadsTheCurrentStreamOfTheTensorsDevice) {
  int other_device, first, second;
  TVMFFIEnvSetStream(kDLCUDA, 0, &other_device, nullptr);
  for (void* stream : {&first, &second}) {
    TVMFFIEnvSetStream(kDLCUDA, kGpu.device_id, stream, nullptr);
    CHECK_EQ(RotateOnGpu(), "ok");
    CHECK(notes.cuda_runs == 1 && notes.cpu_runs == 0);
    CHECK(notes.stream.device == kGpu.device_id && notes.stream.handle == stream);
  }
}

TEST(DeviceIndicesAreReadOnlyOnRequestAndNeverDuringCapture) {
  int64_t backwards[] = {4, 0, 0, 3};
  const TestTensor bad{backwards, kI64, {2}, {-3}, 3 * sizeof(int64_t)};
  const std::string on_cpu = Outcome(Global("rotary_embedding"), bad, kQ, kK, 8, kTable, true);
  CHECK(on_cpu.starts_with("ValueError: ropewalk.rotary_embedding: positions[1] is 4"), on_cpu);

  unsetenv("ROPEWALK_CHECK");
  CHECK(RotateOnGpu(bad) == "ok" && notes.copies_to_host == 0);

  setenv("ROPEWALK_CHECK", "1", 1);
  CHECK_EQ(RotateOnGpu(bad), on_cpu);
  CHECK_EQ(notes.cuda_runs, 0);
  CHECK(RotateOnGpu() == "ok" && notes.rope.positions.data == positions);

  notes.capturing = true;
  CHECK(RotateOnGpu(bad) == "ok" && notes.copies_to_host == 0);
  notes.capturing = false;
  unsetenv("ROPEWALK_CHECK");
}

// The operations that are launched singly for a run of RoPE over these numbers of tokens, or -1
// for a graph. No tokens stands for an operation that no graph holds.
int Replay(std::initializer_list<int> tokens, const double* turns = nullptr) {
  const ops::Device gpu{true, 1};
  notes.cuda_runs = notes.graph_launches = 0;
  ops::RunAsGraph([&] {
    for (const int count : tokens) {
      const RopeParams p{.num_tokens = count, .num_qo_heads = 1, .rotation = {2, false, 1, turns}};
      count ? ops::Launch(p, gpu) : ops::Launch(SampleParams{.num_rows = 1}, gpu);
    }
  });
  CHECK(notes.graph_launches == 0 || notes.cuda_runs == 0);
  return notes.graph_launches ? -1 : notes.cuda_runs;
}

int ReplayOften(std::initializer_list<int> tokens, const double* turns = nullptr) {
  for (int i = 0; i < 4; ++i) CHECK_EQ(Replay(tokens, turns), std::ssize(tokens));
  return Replay(tokens, turns);
}

TEST(OnlyAnExactRepeatReplaysFromAGraph) {
  double turns = 0.5;
  CHECK_EQ(ReplayOften({1, 2, 3}, &turns), -1);
  CHECK_EQ(ReplayOften({1, 2, 4}, &turns), -1);
  CHECK_EQ(ReplayOften({1, 2}, &turns), -1);
  CHECK_EQ(ReplayOften({1, 2, 3, 4}, &turns), -1);
  CHECK_EQ(ReplayOften({1, 2, 0, 3}, &turns), 4);
  CHECK_EQ(notes.rope.num_tokens, 3);
  CHECK_EQ(Replay({1, 2, 3}, &turns), -1);
  turns = 0.25;
  CHECK_EQ(Replay({1, 2, 3}, &turns), 3);
}

TEST(AGraphIsLeftOutDuringACaptureAndOnceItsScratchHasMoved) {
  CHECK_EQ(ReplayOften({5, 6}), -1);
  notes.capturing = true;
  CHECK_EQ(Replay({5, 6}), 2);
  notes.capturing = false;
  CHECK_EQ(Replay({5, 6}), -1);
  notes.scratch_moved = true;
  CHECK_EQ(Replay({5, 6}), 2);
  notes.scratch_moved = false;
}

TEST(OnlyTheLatestGraphsAreKept) {
  CHECK_EQ(ReplayOften({7}), -1);
  CHECK_EQ(ReplayOften({8}), -1);
  for (int tokens = 100; tokens < 300; ++tokens) {
    CHECK_EQ(Replay({tokens}), 1);
    CHECK_EQ(Replay({8}), -1);
  }
  CHECK_EQ(Replay({7}), 1);
}

std::string Attend(const TestTensor& q, DLDevice device, int64_t num_keys = 2) {
  int32_t q_bounds[] = {0, static_cast<int32_t>(q.shape[0])};
  int32_t kv_bounds[] = {0, static_cast<int32_t>(num_keys)};
  const TestTensor kv{num_keys ? memory[4] : nullptr, kF32, {num_keys, 2, 8}};
  return Outcome(Global("ragged_attention"), q.On(device), kv.On(device), kv.On(device),
                 TestTensor{q_bounds, kI32, {2}}.On(device),
                 TestTensor{kv_bounds, kI32, {2}}.On(device), true, nullptr, nullptr, nullptr,
                 nullptr, TestTensor{memory[5], kF32, q.shape}.On(device), nullptr);
}

TEST(OnlyCudaAttentionNeedsAlignedRows) {
  const TestTensor odd_stride{memory[0], kF32, {2, 4, 8}, {36, 8, 1}};
  CHECK_EQ(Attend(kQ, kGpu), "ok");
  CHECK_EQ(Attend(odd_stride, {kDLCPU, 0}), "ok");
  CHECK_EQ(
      Attend(odd_stride, kGpu),
      "ValueError: ropewalk.ragged_attention: q has a stride of 36, expected rows aligned to 8 "
      "elements on CUDA");
  CHECK(Attend(kQ.At(sizeof(float)), kGpu).ends_with("aligned to 32 bytes on CUDA"));
}

TEST(NoTokensIsNoLaunchButNoKeysIs) {
  CHECK(Attend({nullptr, kF32, {0, 4, 8}}, kGpu) == "ok" && notes.cuda_runs == 0);
  CHECK(Attend(kQ, kGpu, 0) == "ok" && notes.cuda_runs == 1);
  CHECK(notes.attention.k && notes.attention.v);
}

}  // namespace
}  // namespace ropewalk
