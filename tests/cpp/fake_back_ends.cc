#include "fake_back_ends.h"

#include <cstring>

#include "ropewalk/cpu/backend.h"

namespace ropewalk {
namespace {

using testing::notes;

void Note(const RopeParams& params) { notes.rope = params; }
void Note(const AttentionParams& params) { notes.attention = params; }
void Note(const auto&) {}

}  // namespace

#define ROPEWALK_FAKE(Params)                           \
  void cpu::Run(const Params& params) {                 \
    ++notes.cpu_runs;                                   \
    Note(params);                                       \
  }                                                     \
  void cuda::Run(const Params& params, Stream stream) { \
    ++notes.cuda_runs;                                  \
    notes.stream = stream;                              \
    Note(params);                                       \
  }

ROPEWALK_FAKE(AttentionParams)
ROPEWALK_FAKE(RopeParams)
ROPEWALK_FAKE(MergeParams)
ROPEWALK_FAKE(CopyPageParams)
ROPEWALK_FAKE(MoveSlotsParams)
ROPEWALK_FAKE(GatherSlotsParams)
ROPEWALK_FAKE(NormParams)
ROPEWALK_FAKE(GateParams)
ROPEWALK_FAKE(LinearParams)
ROPEWALK_FAKE(SampleParams)

const char* cpu::InstructionSet() { return "none"; }
int cpu::ThreadCount() { return 1; }

std::shared_ptr<void> cuda::CreateEvent(int) { return nullptr; }
void cuda::RecordEvent(void*, Stream) {}
void cuda::WaitForEvent(void*, Stream) {}
void cuda::Synchronize(Stream) {}
const int32_t* cuda::Iota(int32_t, Stream) { return nullptr; }
bool cuda::IsCapturing(Stream) { return notes.capturing; }
cuda::Inventory cuda::TakeInventory() { return {}; }
size_t cuda::ScratchBytes() { return 0; }

bool cuda::UsesGraphs() { return true; }
bool cuda::FitsGraph(const LinearParams&, Stream) { return true; }

cuda::Graph cuda::RunAndRecord(Stream, const std::function<void()>& run) {
  run();
  return [] {
    notes.graph_launches += !notes.scratch_moved;
    return !notes.scratch_moved;
  };
}

void cuda::Copy(void* target, const void* source, size_t bytes, Stream) {
  ++notes.copies_to_host;
  std::memcpy(target, source, bytes);
}

}  // namespace ropewalk
