// Back ends that run nothing and note what they were given. "Device" memory is host memory.
#pragma once

#include "ropewalk/cuda/backend.h"

namespace ropewalk::testing {

struct BackEndNotes {
  int cpu_runs = 0;
  int cuda_runs = 0;
  int copies_to_host = 0;
  int graph_launches = 0;
  bool scratch_moved = false;
  bool capturing = false;  // what IsCapturing answers
  cuda::Stream stream;
  RopeParams rope;
  AttentionParams attention;
};

inline BackEndNotes notes;

}  // namespace ropewalk::testing
