"""Moves a module's parallel loops from TVM's thread pool to ropewalk's.

Two pools would spin on each other's cores, and TVM's takes only half of them and pins its caller.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ._names import TirString

# Generated code starts its loops through this pointer, of which each module has its own.
_SET_LAUNCH = """
@__TVMBackendParallelLaunch = linkonce global ptr null

define i32 @ropewalk_set_parallel_launch(i64 %address) {
  %launch = inttoptr i64 %address to ptr
  store ptr %launch, ptr @__TVMBackendParallelLaunch
  ret i32 0
}
"""


def share_thread_pool() -> tvm.transform.Pass:
    """For an LLVM target, after scheduling. A module with barriers stays on TVM's pool."""
    return tvm.transform.module_pass(_share, opt_level=0, name="ropewalk.share_thread_pool")


def _share(module: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    changed = {}
    for name, function in module.functions_items():
        if not isinstance(function, tirx.PrimFunc):
            continue
        loops: list[Any] = []
        tvm_ffi.structural_walk(function.body, (tirx.For, loops.append))
        if any("pragma_parallel_barrier_when_finish" in loop.annotations for loop in loops):
            return module
        if any(loop.kind == tirx.ForKind.PARALLEL for loop in loops):
            changed[name] = _on_our_pool(function)
    module = module.clone()
    for name, function in changed.items():
        module[name] = function
    return module


def _on_our_pool(function: tirx.PrimFunc) -> tirx.PrimFunc:
    address = tirx.call_intrin(
        "int64", "tirx.tvm_call_packed", TirString("ropewalk.parallel_launch")
    )
    call = tirx.Evaluate(tirx.call_extern("int32", "ropewalk_set_parallel_launch", address))
    prologue = tirx.AttrStmt(0, "pragma_import_llvm", TirString(_SET_LAUNCH), call)
    return function.with_body(tirx.SeqStmt([prologue, function.body]))
