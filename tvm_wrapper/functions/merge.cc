// ropewalk.merge_states.
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk {
namespace {

using adapter::Aliasing;
using adapter::Pointer;

constexpr adapter::Signature kMergeStates(
    "merge_states",
    "out_a: real[T,H,D], lse_a: float32[T,H], out_b: real[T,H,D], lse_b: float32[T,H], "
    "out: mut real[T,H,D] = out_a|out_b, lse: mut float32[T,H]? = lse_a|lse_b");

template <Aliasing A>
void MergeStates(const adapter::Call<kMergeStates>& call, Pointer<const void, A> a,
                 Pointer<const float, A> a_lse, Pointer<const void, A> b,
                 Pointer<const float, A> b_lse, Pointer<void, A> out, Pointer<float, A> out_lse) {
  const MergeParams p{.dtype = call["out_a"].dtype,
                      .num_tokens = call.Size("T"),
                      .num_heads = call.Size("H"),
                      .head_dim = call.Size("D"),
                      .a = call["out_a"].AsRows(a),
                      .b = call["out_b"].AsRows(b),
                      .a_lse = call["lse_a"].AsRows(a_lse),
                      .b_lse = call["lse_b"].AsRows(b_lse),
                      .out = call["out"].AsRows(out),
                      .out_lse = call["lse"].AsRows(out_lse)};
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kMergeStates>(MergeStates<Aliasing::kDisjoint>,
                                  MergeStates<Aliasing::kInPlace>);
}

}  // namespace
}  // namespace ropewalk
