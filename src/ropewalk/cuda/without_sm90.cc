// Stands in for the Hopper kernels in a build for one machine that has no such GPU.
#include <array>
#include <stdexcept>

#include "ropewalk/cuda/attention/launchers.h"
#include "ropewalk/cuda/linear/launchers.h"

namespace ropewalk::cuda {
namespace {

[[noreturn]] void Refuse() {
  throw std::runtime_error("this build has no kernels for Hopper; build without ROPEWALK_NATIVE");
}

}  // namespace

bool linear::FusesNorm(const LinearParams&) { Refuse(); }
linear::FewRowsPlan linear::PlanFewRows(const LinearParams&, int) { Refuse(); }
void linear::LaunchFewRows(const LinearParams&, const FewRowsPlan&, Stream) { Refuse(); }
linear::ManyRowsPlan linear::PlanManyRows(const LinearParams&, int) { Refuse(); }
void linear::LaunchManyRows(const LinearParams&, const ManyRowsPlan&, Stream) { Refuse(); }

template <DType kType, int kDim>
void sm90::Launch(const AttentionJob&, Stream) {
  Refuse();
}

template <int... kDims>
constexpr std::array kInstances{sm90::Launch<DType::kFloat16, kDims>...,
                                sm90::Launch<DType::kBFloat16, kDims>...};
[[gnu::used]] const auto kKept = kInstances<ROPEWALK_SM90_DIMS>;

}  // namespace ropewalk::cuda
