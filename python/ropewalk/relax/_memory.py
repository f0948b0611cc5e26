"""Plans a function's memory, so that the VM does little between two kernels."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ._cuda_graphs import RUN, join_calls
from ._graph import bindings_of, callee_of, operator_of, with_bindings

_VIEWS = ("relax.memory.alloc_tensor", "relax.reshape")
_MOST_KEPT = 32
_POOL_PAGE = 4096  # The pool has a stack for each multiple of it.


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
            join_calls,
            _unpack_late,
            _free_in_reverse,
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
    for binding in bindings_of(function):
        value = binding.value
        is_item = isinstance(value, relax.TupleGetItem) and isinstance(binding, relax.VarBinding)
        if is_item and isinstance(binding.var.ty, relax.TensorType):
            waiting[binding.var] = binding
            continue
        bindings += [waiting.pop(var) for var in relax.analysis.free_vars(value) if var in waiting]
        bindings.append(binding)
    return with_bindings(function, [*bindings, *waiting.values()])


@relax.transform.function_pass(opt_level=0, name="ropewalk.free_in_reverse")
def _free_in_reverse(
    function: relax.Function, module: tvm.IRModule, context: tvm.transform.PassContext
) -> relax.Function:
    """The VM's pool is a stack, so each call then gets the addresses that a CUDA graph knows."""
    bindings = bindings_of(function)
    frees = [
        relax.VarBinding(relax.Var("_", relax.TupleType([])), relax.op.memory.kill_storage(b.var))
        for b in reversed(bindings)
        if operator_of(b.value) == "relax.memory.alloc_storage"
    ]
    # Many buffers are not taking turns, and may not fit all at once.
    if len(frees) > _MOST_KEPT or not any(callee_of(b.value) == RUN for b in bindings):
        return function
    return with_bindings(function, bindings + frees)


@relax.transform.function_pass(opt_level=0, name="ropewalk.share_constants")
def share_constants(
    function: relax.Function, module: tvm.IRModule, context: tvm.transform.PassContext
) -> relax.Function:
    """Each None and each float is a call in the VM, and a layer has some fifty of them."""
    return _Constants(module).visit_expr(function)


@relax.expr_functor.mutator
class _Constants(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self._known: dict[Any, relax.Var] = {}

    def visit_seq_expr_(self, sequence: relax.SeqExpr) -> Any:
        outer, self._known = self._known, {}
        result = super().visit_seq_expr_(sequence)
        self._known = outer
        return result

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        call = binding.value
        if isinstance(call, relax.Call) and not call.args:
            is_number = getattr(call.op, "name_hint", "").startswith("compute_symbolic_expr")
            if is_number or operator_of(call) == "relax.null_value":
                if call.op in self._known:
                    self.set_var_remap(binding.var, self._known[call.op])
                    return
                self._known[call.op] = binding.var
        super().visit_var_binding_(binding)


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
        if operator_of(binding.value) not in _VIEWS:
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
        if operator_of(call) != "relax.memory.alloc_storage":
            return call
        size, *others = call.args
        size = _rounded(size)
        # Results come as bytes. They need a stack of their own, since the caller frees them.
        if isinstance(size, relax.ShapeExpr) and "uint8" in str(others[-1]):
            size = relax.ShapeExpr([size[0] + _POOL_PAGE])
        return relax.Call(call.op, [size, *others], call.attrs, call.ty_args)


def _rounded(size: Any) -> Any:
    """The VM's allocator keeps a buffer for every size that it has seen, so use powers of two."""
    if not isinstance(size, relax.ShapeExpr) or isinstance(size[0], tirx.IntImm):
        return size
    bits = 64 - tirx.clz(tirx.max(size[0] - 1, 1))
    return relax.ShapeExpr([tirx.const(1, "int64") << bits.astype("int64")])
