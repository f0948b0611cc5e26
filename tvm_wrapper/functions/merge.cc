// ropewalk.merge_states.
#include "ropewalk/ops/run.h"
#include "tvm_wrapper/adapter/bind.h"

namespace ropewalk {
namespace {

using adapter::Aliasing;
using adapter::Pointer;

constexpr adapter::Signature kMergeStates(
    "merge_states",
    "a: real[T,H,D], a_lse: float32[T,H], b: real[T,H,D], b_lse: float32[T,H], "
    "out: mut real[T,H,D] = a|b, out_lse: mut float32[T,H]? = a_lse|b_lse");

template <Aliasing A>
void MergeStates(const adapter::Call<kMergeStates>& call, Pointer<const void, A> a,
                 Pointer<const float, A> a_lse, Pointer<const void, A> b,
                 Pointer<const float, A> b_lse, Pointer<void, A> out, Pointer<float, A> out_lse) {
  const MergeParams p{.dtype = call["a"].dtype,
                      .num_tokens = call.Size("T"),
                      .num_heads = call.Size("H"),
                      .head_dim = call.Size("D"),
                      .a = call["a"].AsRows(a),
                      .b = call["b"].AsRows(b),
                      .a_lse = call["a_lse"].AsRows(a_lse),
                      .b_lse = call["b_lse"].AsRows(b_lse),
                      .out = call["out"].AsRows(out),
                      .out_lse = call["out_lse"].AsRows(out_lse)};
  ops::Run(p, call.device());
}

TVM_FFI_STATIC_INIT_BLOCK() {
  adapter::Register<kMergeStates>(MergeStates<Aliasing::kDisjoint>,
                                  MergeStates<Aliasing::kInPlace>);
}

}  // namespace
}  // namespace ropewalk
