// The builds of the kernels, and the choice among them.
#pragma once

#include <span>
#include <string_view>

#include "ropewalk/cpu/kernel_table.h"

namespace ropewalk::cpu {

struct Isa {
  const char* name;
  const Kernels* kernels;
  bool supported;  // by this processor and operating system
};

// Fastest first. The last is "baseline", which runs anywhere.
std::span<const Isa> BuiltIsas();

// The fastest supported set if `name` is empty. Throws for one that cannot run here.
const Isa& ChooseIsa(std::string_view name);

// The choice for this process, which ROPEWALK_CPU_ISA can force.
const Isa& ActiveIsa();

}  // namespace ropewalk::cpu
