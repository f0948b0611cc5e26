// ropewalk.info: the build and the devices, as JSON.
#include <tvm/ffi/extra/json.h>

#include "ropewalk/ops/build_info.h"
#include "tvm_wrapper/adapter/match.h"
#include "tvm_wrapper/adapter/refusals.h"
#include "tvm_wrapper/adapter/registry.h"
#include "tvm_wrapper/json_text.h"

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
  return JsonText(json::Object{{"version", info.version}, {"cpu", cpu}, {"cuda", cuda}});
}

TVM_FFI_STATIC_INIT_BLOCK() {
  const auto info = [](ffi::PackedArgs args, ffi::Any* result) {
    if (args.size() != 0) {
      adapter::Raise("TypeError", "info",
                     "got " + std::to_string(args.size()) + " arguments, expected 0");
    }
    try {
      *result = Info();
    } catch (...) {
      adapter::RethrowFrom("info");
    }
  };
  adapter::RegisterGlobal("ropewalk.info", "() -> str", ffi::Function::FromPacked(info));
}

}  // namespace
}  // namespace ropewalk
