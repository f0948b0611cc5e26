// What this build holds, and the devices that it finds.
#pragma once

#include <cstddef>
#include <string>

#include "ropewalk/cuda/backend.h"

namespace ropewalk::ops {

const char* Version();

}  // namespace ropewalk::ops
