// The attention kernels' launchers. CMakeLists.txt lists their instances. Head sizes between two
// instances take the larger, padded with zeros.
#pragma once

#include "ropewalk/cuda/backend.h"
#include "ropewalk/cuda/common/attention_job.h"

namespace ropewalk::cuda {

void LaunchFloat32(const AttentionJob& job, Stream stream);

namespace sm80 {

template <DType kType, int kDim>
void LaunchSplit(const AttentionJob& job, Stream stream);

template <DType kType, int kDim>
void LaunchPrefill(const AttentionJob& job, Stream stream);

}  // namespace sm80

namespace sm90 {

template <DType kType, int kDim>
void LaunchPrefill(const AttentionJob& job, Stream stream);

}  // namespace sm90

}  // namespace ropewalk::cuda
