// Picks the kernels for a linear layer.
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/runtime/device.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda {

void Run(const LinearParams& params, Stream stream) {
  const DeviceScope scope(stream.device);
  const bool hopper = params.dtype != DType::kFloat32 && PropertiesOf(stream.device).has_wgmma;
  bool tries_vendor = params.num_rows > kMaxInvariantRows;
  linear::ManyRowsPlan plan;
  if (hopper && tries_vendor) {
    const int multiprocessors = PropertiesOf(stream.device).multiprocessors;
    const double split_k = linear::FewRowsClocks(params, multiprocessors);
    plan = linear::PlanManyRows(params, multiprocessors);
    if (split_k < plan.clocks) plan = {.clocks = split_k};
    // Where they save no pass, our tiles beat cuBLASLt's only as one wave of large ones, by PDL.
    const bool saves_pass = params.num_projections > 1 || params.activation != Activation::kNone;
    const bool loses = !saves_pass && plan.width && (plan.rows < 128 || plan.waves > 1);
    tries_vendor = loses || linear::VendorClocks(params, multiprocessors) < plan.clocks;
  }
  const auto own = [&](const LinearParams& p) {
    if (plan.width) return linear::LaunchManyRows(p, plan, stream);
    hopper ? linear::LaunchFewRows(p, stream) : linear::LaunchPortable(p, stream);
  };
  const bool norms_apart =
      params.norm.kind != NormKind::kNone && !(hopper && linear::FusesNorm(params));
  const size_t vendor_bytes = tries_vendor ? linear::VendorBytes(params) : 0;
  if (!norms_apart && vendor_bytes == 0) return own(params);

  LinearParams p = params;
  const size_t norm_bytes =
      norms_apart ? size_t{1} * p.num_rows * p.in_features * ByteSize(p.dtype) : 0;
  const Scratch scratch(stream, {.workspace = vendor_bytes + norm_bytes});
  if (norms_apart) {
    void* normed = static_cast<char*>(scratch.workspace()) + vendor_bytes;
    Run(NormParams{p.dtype, p.num_rows, p.in_features, p.x, p.norm, {normed, p.in_features}},
        stream);
    p.x = {normed, p.in_features};
    p.norm = {};
  }
  vendor_bytes ? linear::LaunchVendor(p, scratch.workspace(), stream) : own(p);
}

}  // namespace ropewalk::cuda
