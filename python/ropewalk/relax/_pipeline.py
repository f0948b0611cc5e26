"""A whole Relax pipeline around `rewrite`."""

import tvm
from tvm import relax

from ._graph import PACKED_CALLS, read_block
from ._memory import plan_memory, share_constants
from ._rewrite import rewrite
from ._schedule import schedule
from ._thread_pool import share_thread_pool


def pipeline() -> tvm.transform.Pass:
    """For ``tvm.compile(mod, target, relax_pipeline=pipeline())``, on a CPU or CUDA.

    `rewrite` sends the layers to ropewalk, and TVM fuses and schedules the rest. The functions keep
    their arguments and results. ropewalk must be loaded wherever the model runs.
    """
    return tvm.transform.module_pass(_compile, opt_level=0, name="ropewalk.pipeline")


def _compile(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    target, transform = tvm.target.Target.current(allow_none=True), relax.transform
    if target is None:
        raise ValueError("ropewalk.relax.pipeline: there is no target; pass one to tvm.compile")
    passes = [
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        rewrite(),
        _keep_packed_calls,
        # The VM reshapes without a kernel.
        transform.LegalizeOps(
            {"relax.take": _legalize_take, "relax.matmul": _legalize_matmul},
            skip_ops=["relax.reshape"],
        ),
        transform.AnnotateTIROpPattern(),
        transform.FoldConstant(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.RewriteDataflowReshape(),
        transform.DeadCodeElimination(),
        schedule(target),
        *([share_thread_pool()] if target.kind.name == "llvm" else []),
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        plan_memory(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        share_constants,
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    return tvm.transform.Sequential(passes)(module)


def _legalize_take(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """The "fast" mode prints a warning, and reads out of bounds for an imported ``x[:, -1]``."""
    if call.attrs.mode == "fast":
        call = relax.op.take(*call.args, call.attrs.axis, mode="wrap")
    return call.op.get_attr("FLegalize")(builder, call)


def _legalize_matmul(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM sums in the result's type, and a long sum of 16 bits loses its small terms."""
    if call.ty.dtype in ("float16", "bfloat16"):
        return relax.op.astype(relax.op.matmul(*call.args, out_dtype="float32"), call.ty.dtype)
    return call.op.get_attr("FLegalize")(builder, call)


@relax.transform.function_pass(opt_level=0, name="ropewalk.keep_packed_calls")
def _keep_packed_calls(
    function: relax.Function, module: tvm.IRModule, context: tvm.transform.PassContext
) -> relax.Function:
    """Calls that change a cache are declared pure, so fusion would drop one that has no user."""
    blocks, unused = [], []
    for block in function.body.blocks:
        if isinstance(block, relax.DataflowBlock):
            calls = [n.expr for n in read_block(block) if n.op in PACKED_CALLS and not n.users]
            outputs = [
                relax.VarBinding(relax.Var(call.name, call.ty), call)
                for call in calls
                if isinstance(call, relax.DataflowVar)
            ]
            unused += [binding.var for binding in outputs]
            block = relax.DataflowBlock([*block.bindings, *outputs])
        blocks.append(block)
    if not unused:
        return function
    use = relax.Call(relax.ExternFunc("vm.builtin.make_tuple"), unused, ty_args=[relax.AnyType()])
    blocks.append(relax.BindingBlock([relax.VarBinding(relax.Var("kept", relax.AnyType()), use)]))
    body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, function.body.body))
    kept = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return kept.with_attr("relax.force_pure", True) if function.is_pure else kept
