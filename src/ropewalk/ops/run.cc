#include "ropewalk/ops/run.h"

#include <cstdlib>
#include <string_view>

#include "ropewalk/core/check_indices.h"
#include "ropewalk/cpu/backend.h"
#include "ropewalk/ops/cuda_access.h"
#include "ropewalk/ops/host_indices.h"
#include "ropewalk/ops/replay.h"
#include "ropewalk/ops/rules.h"

namespace ropewalk::ops {
namespace {

bool ChecksDeviceIndices() {
  const char* setting = std::getenv("ROPEWALK_CHECK");
  return setting && std::string_view(setting) == "1";
}

bool HasWork(const AttentionParams& p) {
  return p.num_tokens > 0 && p.num_sequences > 0 && p.num_qo_heads > 0;
}
bool HasWork(const RopeParams& p) {
  return p.num_tokens > 0 && p.num_qo_heads + p.num_kv_heads > 0;
}
bool HasWork(const MergeParams& p) { return p.num_tokens > 0 && p.num_heads > 0; }
bool HasWork(const CopyPageParams& p) { return p.count > 0 && p.source_page != p.target_page; }
bool HasWork(const MoveSlotsParams& p) { return p.indptr.size > 1 && p.sources.size > 0; }
bool HasWork(const GatherSlotsParams& p) { return p.slots.size > 0; }
bool HasWork(const NormParams& p) { return p.num_rows > 0; }
bool HasWork(const GateParams& p) { return p.num_rows > 0; }
bool HasWork(const LinearParams& p) { return p.num_rows > 0; }
bool HasWork(const SampleParams& p) { return p.num_rows > 0; }

template <class Params>
void CheckContents(const Params& params, const Device& device) {
  // A page copy's indices are scalars, which the host can always see.
  if (!device.is_cuda || std::is_same_v<Params, CopyPageParams>) return CheckIndices(params);
  if (!ChecksDeviceIndices() || IsCapturing(device)) return;
  Params on_host = params;
  HostIndices copies(device);
  ForEachIndices(on_host, [&copies](Indices& indices) { indices = copies.Fetch(indices); });
  CheckIndices(on_host);
}

template <class Params>
Operation OperationOf(const Params& params) {
  if constexpr (std::is_convertible_v<Params, Operation>) return params;
  return {};
}

}  // namespace

template <class Params>
void Check(const Params& params, const Device& device) {
  CheckRules(params, device);
  RequireBackEnd(device);
  if constexpr (requires { CheckIndices(params); }) CheckContents(params, device);
}

template <class Params>
void Launch(const Params& params, const Device& device) {
  RequireBackEnd(device);
  if (!HasWork(params)) return;
  if constexpr (kBuiltWithCuda) {
    if (device.is_cuda && IsInRun() && HoldBack(OperationOf(params), device)) return;
    if (device.is_cuda) return cuda::Run(params, StreamOf(device));
  }
  cpu::Run(params);
}

#define ROPEWALK_OPERATION(Params)                   \
  template void Check(const Params&, const Device&); \
  template void Launch(const Params&, const Device&)

ROPEWALK_OPERATION(AttentionParams);
ROPEWALK_OPERATION(RopeParams);
ROPEWALK_OPERATION(MergeParams);
ROPEWALK_OPERATION(CopyPageParams);
ROPEWALK_OPERATION(MoveSlotsParams);
ROPEWALK_OPERATION(GatherSlotsParams);
ROPEWALK_OPERATION(NormParams);
ROPEWALK_OPERATION(GateParams);
ROPEWALK_OPERATION(LinearParams);
ROPEWALK_OPERATION(SampleParams);

}  // namespace ropewalk::ops
