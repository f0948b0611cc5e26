"""The functions as PyTorch operators: torch.compile, opcheck and autograd's bookkeeping."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ropewalk
from arrays import assert_same_bits
from sample_calls import CALLS, YARN, function_of, sample_calls

every_call = pytest.mark.parametrize("name", CALLS)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "ropewalk":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@every_call
def test_is_one_operator_that_declares_what_it_writes(device, name):
    call = CALLS[name]
    arguments = call.on(device)
    with Recorder() as recorder:
        results = call.run(arguments)
    assert_all_same(results, call.results(device))
    [(operator, args)] = recorder.calls
    schema = operator._schema
    assert schema.name.removesuffix("_out") == f"ropewalk::{function_of(name)}"
    declared = {p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write}
    assert declared >= set(call.written)
    assert bool(schema.returns) != bool(call.written)
    # opcheck compares tensors in ways that PyTorch lacks for FP8.
    if not name.endswith("-pair"):
        torch.library.opcheck(operator, args)


@pytest.mark.parametrize("name", [name for name in CALLS if name.endswith("-pair")])
def test_opcheck_with_a_pair_of_pages(device, name):
    call = sample_calls("float32")[name]
    with Recorder() as recorder:
        call.run(call.on(device))
    assert set(torch.library.opcheck(*recorder.calls[0]).values()) == {"SUCCESS"}


@every_call
def test_compiles_to_one_graph(device, name):
    call = CALLS[name]
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    assert_all_same(call._replace(function=compiled).run(call.on(device)), call.results(device))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_later_work_sees_a_compiled_rotation_in_place(device, backend):
    def layer(q, k, positions, qkv):
        ropewalk.apply_rope_pos_ids_inplace(q, k, positions)
        ropewalk.apply_rope_pos_ids_inplace(qkv[:, :4], qkv[:, 4:5], positions)
        return q + 1, qkv + 1

    def run(function):
        generator = torch.Generator().manual_seed(0)
        q, k, qkv = (torch.randn(4, h, 128, generator=generator).to(device) for h in (4, 1, 6))
        return *function(q, k, torch.arange(1, 5, device=device), qkv), q, k, qkv

    # These only save Inductor's start-up time.
    quick = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    options = quick if backend == "inductor" else None
    compiled = torch.compile(layer, fullgraph=True, backend=backend, options=options)
    assert_all_same(run(compiled), run(layer))


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_follows_changed_settings_and_sizes(dynamic):
    compiled = torch.compile(
        ropewalk.apply_rope_pos_ids, fullgraph=True, backend="aot_eager", dynamic=dynamic
    )
    for tokens, factor in [(5, 2.0), (7, 3.0), (9, 4.5)]:
        arguments = torch.randn(tokens, 2, 16), torch.randn(tokens, 1, 16), torch.arange(tokens)
        scaling = YARN | {"factor": factor, "truncate": False, "mscale": None}
        settings = {"rope_theta": 100 * factor, "rope_scaling": scaling}
        expected = ropewalk.apply_rope_pos_ids(*arguments, **settings)
        assert_all_same(compiled(*arguments, **settings), expected)


def test_a_table_can_be_built_in_compiled_code():
    def table():
        return torch.from_numpy(ropewalk.cos_sin_cache(16, 9, rope_scaling=YARN))

    assert_same_bits(torch.compile(table, fullgraph=True, backend="aot_eager")(), table())
    torch.library.opcheck(torch.ops.ropewalk.cos_sin_cache.default, (16, 9))


@every_call
def test_meta_tensors_give_the_shapes(name):
    call = CALLS[name]
    shapes = [tuple(result.shape) for result in call.run(call.on("meta"))]
    assert shapes == [result.shape for result in call.results("cpu")]


@every_call
def test_an_eager_write_is_counted_for_autograd(name):
    call = CALLS[name]
    arguments = call.on("cpu")
    before = {n: arguments[n]._version for n in call.names("ifV")}
    call.run(arguments)
    assert {n for n in before if arguments[n]._version > before[n]} == set(call.written)
    with torch.inference_mode():
        assert_all_same(call.run(call.on("cpu")), call.results("cpu"))


def test_a_gradient_is_refused_and_not_dropped():
    q = torch.ones(1, 1, 8, requires_grad=True)
    rotated, _ = ropewalk.apply_rope_pos_ids(q, q.detach(), torch.tensor([1]))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (rotated + q).sum().backward()


def small_batch():
    q, k = torch.randn(3, 2, 8), torch.randn(3, 1, 8)
    return q, k, torch.tensor([0, 3])


def test_operators_take_the_functions_positional_arguments():
    q, k, indptr = small_batch()
    table = torch.tensor([0, 1]), torch.tensor([0]), torch.tensor([3])
    pages, angles = torch.zeros(1, 2, 1, 4, 8), torch.from_numpy(ropewalk.cos_sin_cache(8, 3))
    for name, arguments in {
        "append_paged_kv": (k, k, indptr, pages, *table),
        "ragged_attention": (q, k, k, indptr, indptr),
        "paged_attention": (q, indptr, pages, *table),
        "apply_rope_with_cos_sin_cache_inplace": (torch.arange(3), q.clone(), k.clone(), 8, angles),
    }.items():
        operator = getattr(torch.ops.ropewalk, name)
        torch.library.opcheck(operator, arguments)
        if result := operator(*arguments):
            torch.testing.assert_close(
                result[0], ropewalk.ragged_attention(q, k, k, indptr, indptr)
            )


def test_numpy_arguments_beside_a_tensor_that_needs_the_dispatcher():
    q, k, indptr = small_batch()
    expected = ropewalk.ragged_attention(q, k, k, indptr, indptr, sm_scale=0.25)
    rows, scale = indptr.numpy(), 1 / np.sqrt(16)

    def attend(q):
        return ropewalk.ragged_attention(q, k, k, rows, rows, sm_scale=scale)

    assert_same_bits(attend(torch.nn.Parameter(q)).detach(), expected)
    assert_same_bits(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), expected)
    with pytest.raises(TypeError, match=r"ropewalk\.ragged_attention.*'kv_indptr'.*'list'"):
        ropewalk.ragged_attention(torch.nn.Parameter(q), k, k, indptr, [0, 3])


def test_a_read_only_output_is_refused_through_the_dispatcher_too():
    q, k, indptr = small_batch()
    out = np.zeros(q.shape, np.float32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        ropewalk.ragged_attention(torch.nn.Parameter(q), k, k, indptr, indptr, out=out)
    assert not out.any()


@pytest.mark.parametrize("imports", ["torch, ropewalk", "ropewalk, torch"])
def test_either_import_may_come_first(imports):
    code = f"import {imports}; print(torch.ops.ropewalk.rotary_embedding.default.name())"
    assert run_python(code) == "ropewalk::rotary_embedding"


def test_works_without_pytorch():
    code = """
import sys; sys.modules["torch"] = None
import numpy as np, ropewalk
q = np.float32([[[1, 0]]])
print(ropewalk.apply_rope_pos_ids(q, q, np.array([1]))[0].astype(float).round(4).tolist())
"""
    assert run_python(code) == "[[[0.5403, 0.8415]]]"


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
