// ropewalk.info: the build and the devices, as JSON.
#include <tvm/ffi/extra/json.h>

#include "ropewalk/ops/build_info.h"
#include "tvm_wrapper/adapter/registry.h"

namespace ropewalk {
namespace {

namespace ffi = tvm::ffi;
namespace json = ffi::json;

ffi::String Info() {
  const ops::BuildInfo info = ops::DescribeBuild();
  json::Array devices;
  for (const std::string& device : info.cuda.devices) devices.push_back(device);
  const json::Object cpu{{"instruction_set", info.instruction_set}, {"threads", info.threads}};
  const json::Object cuda{{"built", info.has_cuda},
                          {"architectures", info.cuda.architectures},
                          {"devices", devices},
                          {"problem", info.cuda.problem},
                          {"scratch_bytes", static_cast<int64_t>(info.scratch_bytes)}};
  return json::Stringify(json::Object{{"version", info.version}, {"cpu", cpu}, {"cuda", cuda}});
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::RegisterGlobal("ropewalk.info", "() -> str",
                          ffi::Function::FromTyped(Info, "ropewalk.info"));
}

}  // namespace
}  // namespace ropewalk
