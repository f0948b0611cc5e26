"""Plans a function's memory, so that the VM does little between two kernels."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

_VIEWS = ("relax.memory.alloc_tensor", "relax.reshape")


def plan_memory() -> tvm.transform.Pass:
    transform = relax.transform
    return tvm.transform.Sequential(
        [
            transform.StaticPlanBlockMemory(),
            transform.LowerAllocTensor(),
            transform.function_pass(
                lambda function, module, context: _Planner(module).visit_expr(function),
                opt_level=0,
                name="ropewalk.plan_memory",
            ),
            _unpack_late,
            transform.KillAfterLastUse(),
        ]
    )


@relax.transform.function_pass(opt_level=0, name="ropewalk.unpack_late")
def _unpack_late(
    function: relax.Function, module: tvm.IRModule, context: tvm.transform.PassContext
) -> relax.Function:
    """Takes each weight from its tuple at its first use. An idle GPU would wait for them all."""
    waiting: dict[relax.Var, relax.Binding] = {}
    bindings: list[relax.Binding] = []
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        value = binding.value
        is_item = isinstance(value, relax.TupleGetItem) and isinstance(binding, relax.VarBinding)
        if is_item and isinstance(binding.var.ty, relax.TensorType):
            waiting[binding.var] = binding
            continue
        bindings += [waiting.pop(var) for var in relax.analysis.free_vars(value) if var in waiting]
        bindings.append(binding)
    block = relax.BindingBlock([*bindings, *waiting.values()])
    body = relax.BlockBuilder().normalize(relax.SeqExpr([block], function.body.body))
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


@relax.expr_functor.mutator
class _Planner(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self._views: dict[tuple[Any, ...], list[tuple[relax.Call, relax.Var]]] = {}

    def visit_seq_expr_(self, sequence: relax.SeqExpr) -> Any:
        outer, self._views = self._views, {}
        result = super().visit_seq_expr_(sequence)
        self._views = outer
        return result

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        """Layers take turns with a few buffers, so most can reuse an earlier layer's tensors."""
        if isinstance(binding.value, relax.Var) and binding.value.ty == binding.var.ty:
            self.set_var_remap(binding.var, self.visit_expr(binding.value))
            return
        if _operator(binding.value) not in _VIEWS:
            super().visit_var_binding_(binding)
            return
        call = self.visit_expr(binding.value)
        known = self._views.setdefault((call.op, call.args[0]), [])
        for earlier, var in known:
            if tvm_ffi.structural_equal(earlier.args, call.args):
                self.set_var_remap(binding.var, var)
                return
        known.append((call, binding.var))
        self.builder_.emit_normalized(relax.VarBinding(binding.var, call))

    def visit_call_(self, call: relax.Call) -> Any:
        call = self.visit_expr_post_order(call)
        if _operator(call) != "relax.memory.alloc_storage":
            return call
        size, *others = call.args
        return relax.Call(call.op, [_rounded(size), *others], call.attrs, call.ty_args)


def _operator(value: Any) -> str | None:
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name if is_operator else None


def _rounded(size: Any) -> Any:
    """The VM's allocator keeps a buffer for every size that it has seen, so use powers of two."""
    if not isinstance(size, relax.ShapeExpr) or isinstance(size[0], tirx.IntImm):
        return size
    bits = 64 - tirx.clz(tirx.max(size[0] - 1, 1))
    return relax.ShapeExpr([tirx.const(1, "int64") << bits.astype("int64")])
