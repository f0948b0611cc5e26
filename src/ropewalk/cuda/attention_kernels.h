// The attention kernels' launchers. CMakeLists.txt lists their instances. Head sizes between two
// instances take the larger, padded with zeros.
#pragma once

#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/common/attention_job.h"

namespace ropewalk::cuda {

void LaunchFloat32(const AttentionJob& job, Stream stream);

// Entries with few rows, on any card.
namespace split {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

// The other entries, on any card.
namespace sm80 {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

// Both, on Hopper.
namespace sm90 {
template <DType kType, int kDim>
void Launch(const AttentionJob& job, Stream stream);
}

}  // namespace ropewalk::cuda
