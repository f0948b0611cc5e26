// The attention kernels' launchers. CMakeLists.txt lists their instances. Head sizes between two
// instances take the larger, padded with zeros.
#pragma once

#include "ropewalk/cuda/attention/job.h"
#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda {

void LaunchFloat32(const AttentionJob& job, Stream stream);

// Sequences with few rows, on any GPU.
namespace decode {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

// All sequences, on any GPU.
namespace sm80 {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

// The same, on Hopper.
namespace sm90 {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

}  // namespace ropewalk::cuda
