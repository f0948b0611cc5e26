"""Compiled Relax functions call the direct global functions."""

import json

import numpy as np
import pytest

import reference
import ropewalk  # noqa: F401 (loads the library)
from arrays import indptr, normal, to_tvm

pytestmark = pytest.mark.compiler


def call_from_relax(name, arguments, output_shapes):
    """Arrays become parameters of the compiled function, and the other arguments constants."""
    import tvm
    from tvm import relax

    def operand(value):
        if isinstance(value, np.ndarray):
            return relax.Var("x", relax.TensorType(value.shape, value.dtype.name))
        if value is None:
            return relax.op.null_value()
        return tvm.ir.StringImm(value) if isinstance(value, str) else relax.prim_value(value)

    operands = [operand(value) for value in arguments]
    outputs = [relax.TensorType(shape, "float32") for shape in output_shapes]
    builder = relax.BlockBuilder()
    with builder.function("main", [x for x in operands if isinstance(x, relax.Var)]):
        call = relax.call_dps_packed(f"ropewalk.{name}", operands, outputs)
        builder.emit_func_output(builder.emit(call))
    machine = relax.VirtualMachine(tvm.compile(builder.get(), target="llvm"), tvm.cpu())
    arrays = [to_tvm(value, "cpu") for value in arguments if isinstance(value, np.ndarray)]
    return list(machine["main"](*arrays))


def test_rope_with_a_scaling_dict():
    rng = np.random.default_rng(0)
    q, k = normal(rng, (3, 4, 16), "float32"), normal(rng, (3, 2, 16), "float32")
    positions = np.array([7, 0, 900], np.int32)
    scaling = {"rope_type": "linear", "factor": 4.0}
    arguments = [q, k, positions, 8, True, 1.0, 1e4, json.dumps(scaling)]
    results = call_from_relax("apply_rope_pos_ids", arguments, [q.shape, k.shape])
    for x, result in zip((q, k), results, strict=True):
        expected = reference.rope(x, positions, rotary_dim=8, interleave=True, scaling=scaling)
        reference.assert_rope_close(result, expected, "float32")


def test_attention_with_absent_options():
    rng = np.random.default_rng(0)
    q = normal(rng, (3, 4, 16), "float32")
    k, v = normal(rng, (2, 5, 2, 16), "float32")
    arguments = [q, k, v, indptr([3]), indptr([5]), True, None, 2, None, None]
    out, lse = call_from_relax("ragged_attention", arguments, [q.shape, q.shape[:2]])
    expected = reference.attention(q, k, v, causal=True, window=2)
    reference.assert_attention_close(out, expected, "float32", lse=lse)
