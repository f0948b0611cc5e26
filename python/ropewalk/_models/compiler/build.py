"""Schedule and lower the decoder, and link it into a shared library."""

import importlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tvm
import tvm.support.cc
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

import ropewalk.relax
from ropewalk._models.compiler import machine_code
from ropewalk._models.compiler.decoder import PER_TOKEN, Decoder
from ropewalk._models.config import DecoderConfig
from ropewalk._models.errors import UserError
from ropewalk._models.target import Target


def tvm_target(target: Target) -> tvm.target.Target:
    # Naming no CPU for a GPU model's host code keeps it to the baseline instructions.
    host = {"kind": "llvm", "mtriple": tvm.target.codegen.llvm_get_system_triple()}
    if target.device == "cuda":
        return tvm.target.Target({"kind": "cuda", "arch": target.arch}, host=host)
    return tvm.target.Target(
        {**host, "mcpu": target.arch} if platform.machine() == "x86_64" else host
    )


def build_library(
    config: DecoderConfig,
    target: Target,
    path: Path,
    report: Callable[[str], None] = lambda stage: None,
    cache_class: Any = None,
) -> None:
    if tvm.support.cc.get_cc() is None:
        raise UserError("linking a model needs a C++ compiler; install g++ or set CXX")
    cuda = target.device == "cuda"
    assemble = machine_code.find_assembler(target.arch) if cuda else None
    machine = tvm_target(target)
    report("building the Relax module")
    module = Decoder(config, target, machine, cache_class or ropewalk.relax.PagedKVCache).export()
    report("scheduling and generating code")
    if cuda and target.dtype == "float16":
        _import_tensor_core_intrinsics()
    with machine_code.keeping_source():
        executable = tvm.compile(module, machine, relax_pipeline=_pipeline(cuda))
    report("assembling GPU code and linking" if cuda else "linking")
    try:
        if assemble:
            machine_code.export_library(executable.mod, path, assemble)
        else:
            executable.export_library(str(path))
    except RuntimeError as error:
        raise UserError(f"cannot link the model: {error}") from error


def _import_tensor_core_intrinsics() -> None:
    """dlight would do this itself, and spend half a minute in `inspect.getmodule`.

    Each of the module's 250 TVMScript functions walks the stack, and for every frame that has no
    file `inspect` searches all loaded modules, to no use.
    """
    with mock.patch("inspect.getmodule", lambda *args: None):
        importlib.import_module("tvm.s_tir.tensor_intrin.cuda")


def _pipeline(cuda: bool) -> tvm.transform.Pass:
    """The decoder's kernels are fused as written, which leaves scheduling and lowering."""
    rules = [_RowsInParallel()]
    if cuda:
        rules = [dlight.gpu.Matmul(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()]
    transform = relax.transform
    return tvm.transform.Sequential(
        [
            transform.LegalizeOps(),
            transform.RewriteDataflowReshape(),
            transform.DeadCodeElimination(),
            dlight.ApplyDefaultSchedule(*rules),
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
            transform.LowerAllocTensor(),
            transform.KillAfterLastUse(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ]
    )


class _RowsInParallel(dlight.ScheduleRule):
    """Inline what can be, and share the tokens among the threads. LLVM vectorises the rest."""

    def apply(self, func: tirx.PrimFunc, target: tvm.target.Target, tunable: bool) -> Any:
        if PER_TOKEN not in func.attrs:
            return None
        schedule = s_tir.Schedule(func)
        blocks = dlight.normalize_prim_func(schedule)
        *reductions, last = dlight.try_inline(schedule, blocks)
        tokens = schedule.get_loops(last.block_rv)[0]
        for block in reversed(reductions):
            schedule.compute_at(block.block_rv, tokens)
        schedule.parallel(tokens)
        return schedule
