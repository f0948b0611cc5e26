// Greedy decoding with no Python, from a folder that `ropewalk compile` wrote for the CPU.
//
//   generate DIR COUNT TOKEN...    prints the COUNT token ids that follow
//
// The program never names ropewalk: linking it registers the functions that the model calls.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

namespace ffi = tvm::ffi;

constexpr int kFormatVersion = 1;
constexpr int kPageSize = 16;
constexpr int kPooledAllocator = 2;
constexpr DLDevice kCpu{kDLCPU, 0};

ffi::Function Global(const std::string& name) { return ffi::Function::GetGlobalRequired(name); }

ffi::Function Method(const ffi::Module& module, const char* name) {
  return module->GetFunction(name).value();
}

bool CpuRuns([[maybe_unused]] const ffi::String& arch) {
#ifdef __x86_64__
  if (arch == "x86-64-v4") return __builtin_cpu_supports("avx512vl");
  if (arch == "x86-64-v3") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (arch == "x86-64-v2") return __builtin_cpu_supports("sse4.2");
#endif
  return true;
}

ffi::json::Object ReadManifest(const std::string& folder) {
  std::ifstream file(folder + "/ropewalk-model.json");
  if (!file) throw std::runtime_error(folder + " holds no compiled model");
  const std::string text(std::istreambuf_iterator<char>(file), {});
  const auto manifest = ffi::json::Parse(text).cast<ffi::json::Object>();
  if (manifest["format_version"].cast<int>() > kFormatVersion)
    throw std::runtime_error(folder + " has a newer format than this program reads");
  const auto arch = manifest["arch"].cast<ffi::String>();
  if (manifest["device"].cast<ffi::String>() != "cpu" || !CpuRuns(arch))
    throw std::runtime_error(folder + " is for " + std::string(arch) + ", not for this CPU");
  return manifest;
}

ffi::Tensor Indices(const std::vector<int32_t>& values) {
  const ffi::Shape shape{static_cast<int64_t>(values.size())};
  const auto allocate = Global("runtime.TVMTensorAllocWithScope");
  auto tensor = allocate(shape, DLDataType{kDLInt, 32, 1}, kCpu, nullptr).cast<ffi::Tensor>();
  std::ranges::copy(values, static_cast<int32_t*>(tensor.data_ptr()));
  return tensor;
}

int32_t Number(std::string_view text, int32_t limit) {
  int32_t value = -1;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < 0 || value > limit)
    throw std::runtime_error(std::string(text) + " is not from 0 to " + std::to_string(limit));
  return value;
}

void Generate(const std::string& folder, const ffi::json::Object& manifest,
              std::vector<int32_t> tokens, int count) {
  const ffi::Module library = ffi::Module::LoadFromFile(folder + "/model.so");
  const auto machine = Method(library, "vm_load_executable")().cast<ffi::Module>();
  Method(machine, "vm_initialization")(static_cast<int>(kDLCPU), 0, kPooledAllocator);

  Global("vm.builtin.tensor_cache.load")(folder, static_cast<int>(kDLCPU), 0);
  const ffi::Any weights =
      Global("vm.builtin.param_array_from_cache_by_name")(manifest["parameters"]);

  const auto prompt_length = static_cast<int64_t>(tokens.size());
  const ffi::Any cache = Method(machine, "create_kv_cache")(
      ffi::Shape{1}, ffi::Shape{prompt_length + count}, ffi::Shape{prompt_length},
      ffi::Shape{kPageSize}, ffi::Shape{0});
  Global("vm.builtin.kv_state_add_sequence")(cache, 0);

  const ffi::Function forward = Method(machine, "forward");
  for (int step = 0; step < count; ++step) {
    const auto length = static_cast<int32_t>(tokens.size());
    Global("vm.builtin.kv_state_begin_forward")(cache, ffi::Shape{0}, ffi::Shape{length});
    const auto logits =
        forward(Indices(tokens), Indices({length - 1}), cache, weights).cast<ffi::Tensor>();
    Global("vm.builtin.kv_state_end_forward")(cache);
    const auto* row = static_cast<const float*>(logits.data_ptr());
    tokens = {static_cast<int32_t>(std::max_element(row, row + logits.numel()) - row)};
    std::cout << tokens[0] << ' ' << std::flush;
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: generate DIR COUNT TOKEN...");
  const ffi::json::Object manifest = ReadManifest(argv[1]);
  std::vector<int32_t> prompt;
  for (int i = 3; i < argc; ++i)
    prompt.push_back(Number(argv[i], manifest["vocab_size"].cast<int>() - 1));
  const int room = manifest["context_length"].cast<int>() - static_cast<int>(prompt.size());
  if (room < 0) throw std::runtime_error("the prompt is longer than the model's context");
  Generate(argv[1], manifest, prompt, Number(argv[2], room + 1));
} catch (const std::exception& error) {
  std::cerr << "generate: " << error.what() << '\n';
  return 1;
}
