"""Compile the decoder, and link it into a shared library."""

import os
import platform
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import tvm
import tvm.support.cc
from tvm import relax

import ropewalk.relax
from ropewalk._models.compiler.decoder import Decoder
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
) -> None:
    if tvm.support.cc.get_cc() is None:
        raise UserError("linking a model needs a C++ compiler; install g++ or set CXX")
    report("building the Relax module")
    module = Decoder(config, target).export()
    if target.device == "cuda":
        module = with_forward_short(module)
    report("scheduling and generating code")
    # With a GPU present TVM would compile for that one alone, and leave out the PTX.
    with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"):
        pipeline = ropewalk.relax.pipeline()
        executable = tvm.compile(module, tvm_target(target), relax_pipeline=pipeline)
    report("assembling GPU code and linking" if target.device == "cuda" else "linking")
    try:
        ropewalk.relax.export_library(executable, path, target.arch)
    except RuntimeError as error:
        raise UserError(f"cannot link the model: {error}") from error


def with_forward_short(module: tvm.IRModule) -> tvm.IRModule:
    """Format 1 has this second name for `forward`."""
    builder = relax.BlockBuilder(module)
    forward = module["forward"]
    parameters = relax.utils.copy_with_new_vars(forward).params
    with builder.function("forward_short", parameters, {"num_input": forward.attrs["num_input"]}):
        builder.emit_func_output(builder.emit(module.get_global_var("forward")(*parameters)))
    return builder.get()
