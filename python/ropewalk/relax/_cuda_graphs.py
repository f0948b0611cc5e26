"""Joins consecutive calls of ours into `run_as_graph`, which replays those that repeat."""

from typing import Any

import tvm
from tvm import relax

from ._graph import bindings_of, callee_of, operator_of, with_bindings

RUN = "ropewalk.run_as_graph"
# These give the GPU nothing but our kernels, and refer to no temporary memory on the host.
_JOINED = {
    "ropewalk.linear",
    "ropewalk.norm",
    "ropewalk.gated_activation",
    "ropewalk.dense_attention",
    "ropewalk.attention_with_fused_qkv",
    "ropewalk.attention_with_qk_norm",
    "ropewalk.attention_with_shared_kv",
    "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
}
# These touch no tensor's elements, so they may move ahead of a call.
_MOVABLE = {
    "relax.memory.alloc_storage",
    "relax.memory.alloc_tensor",
    "relax.null_value",
    "relax.reshape",
}
_FEWEST_CALLS, _MOST_CALLS = 4, 128


@relax.transform.function_pass(opt_level=0, name="ropewalk.join_calls")
def join_calls(
    function: relax.Function, module: tvm.IRModule, context: tvm.transform.PassContext
) -> relax.Function:
    """A graph starts only when the host is through its calls, so the first ones are short."""
    given = bindings_of(function)
    values = [function.body.body, *(binding.value for binding in given)]
    used = {var for value in values for var in relax.analysis.free_vars(value)}
    bindings: list[relax.Binding] = []
    run: list[relax.Binding] = []
    earlier = 0

    def end_run() -> None:
        nonlocal earlier
        earlier += len(run)
        bindings.extend([_as_one([b.value for b in run])] if len(run) >= _FEWEST_CALLS else run)
        run.clear()

    for binding in given:
        if callee_of(binding.value) in _JOINED and binding.var not in used:
            run.append(binding)
            if len(run) >= min(max(2 * earlier, _FEWEST_CALLS), _MOST_CALLS):
                end_run()
            continue
        if not _is_movable(binding):
            end_run()
        bindings.append(binding)
    end_run()
    return with_bindings(function, bindings)


def _is_movable(binding: relax.Binding) -> bool:
    value = binding.value
    return isinstance(binding, relax.VarBinding) and (
        isinstance(value, relax.TupleGetItem | relax.Var) or operator_of(value) in _MOVABLE
    )


def _as_one(calls: list[Any]) -> relax.Binding:
    arguments = [part for call in calls for part in (call.op, *call.args)]
    call = relax.Call(relax.ExternFunc(RUN), arguments, None, [relax.AnyType()])
    return relax.VarBinding(relax.Var("run", relax.AnyType()), call)
