// Picks the kernels for a linear layer.
#include "ropewalk/cuda/linear/launchers.h"
#include "ropewalk/cuda/runtime/device.h"
#include "ropewalk/cuda/runtime/scratch.h"

namespace ropewalk::cuda {
namespace {

// cuBLASLt fits no graph, and without one the host keeps up only with long layers.
constexpr double kLeastVendorClocks = 40000;

// The portable kernel has neither plan.
struct Choice {
  linear::FewRowsPlan few;
  linear::ManyRowsPlan many;
  size_t vendor_bytes = 0;
};

Choice Choose(const LinearParams& p, int device) {
  const DeviceProperties& gpu = PropertiesOf(device);
  const bool many_rows = p.num_rows > kMaxInvariantRows;
  if (p.dtype == DType::kFloat32 || !gpu.has_wgmma)
    return {.vendor_bytes = many_rows ? linear::VendorBytes(p) : 0};
  const linear::FewRowsPlan few = linear::PlanFewRows(p, gpu.multiprocessors);
  if (!many_rows) return {few};
  linear::ManyRowsPlan many = linear::PlanManyRows(p, gpu.multiprocessors);
  if (few.clocks < many.clocks) many = {.waves = few.waves, .clocks = few.clocks};
  // Beside cuBLASLt our kernels lose their PDL, which only several waves of its tiles make up for.
  const bool saves_pass = p.num_projections > 1 || p.gated || p.activation != Activation::kNone;
  const bool loses = !saves_pass && many.waves > 2 && many.clocks > kLeastVendorClocks;
  return {few, many, loses ? linear::VendorBytes(p) : 0};
}

}  // namespace

bool FitsGraph(const LinearParams& params, Stream stream) {
  return Choose(params, stream.device).vendor_bytes == 0;
}

void Run(const LinearParams& params, Stream stream) {
  const DeviceScope scope(stream.device);
  const auto [few, many, vendor_bytes] = Choose(params, stream.device);
  const auto own = [&](const LinearParams& p) {
    if (many.width) return linear::LaunchManyRows(p, many, stream);
    few.rows ? linear::LaunchFewRows(p, few, stream) : linear::LaunchPortable(p, stream);
  };
  const bool norms_apart =
      params.norm.kind != NormKind::kNone && !(few.rows && linear::FusesNorm(params));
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
