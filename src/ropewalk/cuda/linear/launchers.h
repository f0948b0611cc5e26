// The ways to run a linear layer. The device must be current. On Hopper, estimates of time choose
// the tiles; they are fitted to an H100 and an H200.
#pragma once

#include <cmath>

#include "ropewalk/cuda/backend.h"

namespace ropewalk::cuda::linear {

// Hopper, for 16-bit types. It takes a norm only where FusesNorm says so.
bool FusesNorm(const LinearParams& p);
struct FewRowsPlan {
  int rows = 0, splits = 0;  // a tile's rows of x, and the blocks that share it by split-K
  int waves = 0;
  double clocks = INFINITY;
};
FewRowsPlan PlanFewRows(const LinearParams& p, int multiprocessors);
void LaunchFewRows(const LinearParams& p, const FewRowsPlan& plan, Stream stream);

// Hopper, for 16-bit types, without a norm.
struct ManyRowsPlan {
  int rows = 0, width = 0;  // a tile's rows of x and of the weights
  bool shares_x = false;    // the two blocks of a cluster do, and otherwise their weights
  int waves = 0;
  double clocks = INFINITY;  // stays so if the kernel cannot serve
};
ManyRowsPlan PlanManyRows(const LinearParams& p, int multiprocessors);
void LaunchManyRows(const LinearParams& p, const ManyRowsPlan& plan, Stream stream);

// Any GPU and type, without a norm.
void LaunchPortable(const LinearParams& p, Stream stream);

// cuBLASLt, without a norm. It needs VendorBytes of workspace, and 0 means that it cannot serve.
size_t VendorBytes(const LinearParams& p);
void LaunchVendor(const LinearParams& p, void* workspace, Stream stream);

// activation(gate) * up + residual, where `up` and `residual` are optional and `out` may be `gate`.
void LaunchGate(const GateParams& p, Matrix<const void> residual, Stream stream);

}  // namespace ropewalk::cuda::linear
