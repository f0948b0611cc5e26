#include "ropewalk/cpu/instruction_sets.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef ROPEWALK_X86_KERNELS
#include <cpuid.h>
#endif

namespace ropewalk::cpu {

namespace baseline {
extern const Kernels kKernels;
}

#ifdef ROPEWALK_X86_KERNELS
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

// The builtin also asks whether the operating system saves the wide registers.
bool HasAvx2() {
  unsigned eax, ebx, ecx, edx;
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool HasAvx512() {
  return HasAvx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace
#endif

std::span<const Isa> BuiltIsas() {
  static const Isa isas[] = {
#ifdef ROPEWALK_X86_KERNELS
      {"avx512", &avx512::kKernels, HasAvx512()},
      {"avx2", &avx2::kKernels, HasAvx2()},
#endif
      {"baseline", &baseline::kKernels, true},
  };
  return isas;
}

const Isa& ChooseIsa(std::string_view name) {
  std::string choices;
  for (const Isa& isa : BuiltIsas()) {
    if (!isa.supported) continue;
    if (name.empty() || name == isa.name) return isa;
    choices += (choices.empty() ? "" : ", ") + std::string(isa.name);
  }
  throw std::invalid_argument("ROPEWALK_CPU_ISA is '" + std::string(name) +
                              "', expected one that this machine runs: " + choices);
}

const Isa& ActiveIsa() {
  static const Isa& isa = []() -> const Isa& {
    const char* name = std::getenv("ROPEWALK_CPU_ISA");
    return ChooseIsa(name ? name : "");
  }();
  return isa;
}

}  // namespace ropewalk::cpu
