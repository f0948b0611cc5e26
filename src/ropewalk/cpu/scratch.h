// Working memory that each thread keeps from call to call.
#pragma once

#include <cstddef>

namespace ropewalk::cpu {

enum class Use { kQueries, kTiles, kStates, kSharedStates, kRows, kCount };

// At least `count` floats with arbitrary contents, aligned to a cache line. They last until this
// thread asks for the same use again.
float* Scratch(Use use, size_t count);

}  // namespace ropewalk::cpu
