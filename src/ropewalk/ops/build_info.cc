#include "ropewalk/ops/build_info.h"

namespace ropewalk::ops {

const char* Version() { return ROPEWALK_VERSION; }

}  // namespace ropewalk::ops
