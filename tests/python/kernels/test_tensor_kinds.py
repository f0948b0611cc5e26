"""Every direct function takes any DLPack tensor without a copy and returns the caller's kind."""

import numpy as np
import pytest
import torch
import tvm

from arrays import FLOAT_TYPES, assert_same_bits, to_numpy, to_torch, to_tvm
from sample_calls import CALLS, function_of, sample_calls

every_call = pytest.mark.parametrize("name", CALLS)


class Foreign:
    """A tensor of a library that ropewalk has never heard of."""

    def __init__(self, owner):
        self.owner = owner

    def __dlpack__(self, **options):
        return self.owner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.owner.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(tensor):
        return Foreign(torch.from_dlpack(tensor))


class Copying(Foreign):
    """Exports a new copy each time, and does not say so."""

    def __dlpack__(self, **options):
        return self.owner.copy().__dlpack__(**options)


class OldCopying(Foreign):
    def __dlpack__(self, stream=None):
        return self.owner.copy().__dlpack__()


class AdmitsCopying(Foreign):
    def __dlpack__(self, **options):
        return self.owner.__dlpack__(**options | {"copy": True})


class CopiesIfAllowed(Foreign):
    def __dlpack__(self, copy=None, **options):
        return self.owner.__dlpack__(copy=copy is not False, **options)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def at_byte_offset(array, device):
    """A TVM view whose address is `data + byte_offset`, with other bytes at `data`."""
    padded = np.concatenate([np.full(16, 0x7F, np.uint8), array.view(np.uint8).ravel()])
    return to_tvm(padded, device)._create_view(array.shape, array.dtype.name, 16)


def assert_results(results, expected, kind):
    for result, wanted in zip(results, expected, strict=True):
        assert type(result) is kind
        assert_same_bits(result.owner if kind is Foreign else result, wanted)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_numpy(dtype):
    for call in sample_calls(dtype).values():
        assert_results(call.run(call.converted(np.copy)), call.results("cpu"), np.ndarray)


@every_call
@pytest.mark.parametrize("convert", [to_tvm, at_byte_offset])
def test_tvm(device, name, convert):
    call = CALLS[name]
    results = call.run(call.converted(lambda array: convert(array, device)))
    assert all(result.device == tvm.device(device) for result in results)
    assert_results(results, call.results(device), tvm.runtime.Tensor)


@every_call
def test_unknown_library(device, name):
    call = CALLS[name]
    results = call.run(call.converted(lambda array: Foreign(to_torch(array, device))))
    assert_results(results, call.results(device), Foreign)


@every_call
def test_kinds_may_be_mixed(name):
    call = CALLS[name]
    arguments = call.on("cpu") | {n: call.arguments[n] for n in call.names("i")}
    assert_results(call.run(arguments), call.results("cpu"), torch.Tensor)


@every_call
def test_inputs_keep_their_bits(device, name):
    call = CALLS[name]
    arguments = call.on(device)
    call.run(arguments)
    for argument in set(call.names("ifV")) - set(call.written):
        assert_same_bits(arguments[argument], call.arguments[argument], argument)


@every_call
def test_inputs_may_be_read_only(name):
    call = CALLS[name]
    arguments = call.converted(read_only) | {n: call.arguments[n].copy() for n in call.written}
    assert_results(call.run(arguments), call.results("cpu"), np.ndarray)


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["numpy", "foreign"])
@pytest.mark.parametrize(("name", "output"), [(n, w) for n in CALLS for w in CALLS[n].written])
def test_a_read_only_output_is_refused(name, output, wrap):
    call = sample_calls("float32")[name]
    arguments = call.converted(np.copy) | {output: wrap(read_only(call.arguments[output]))}
    with pytest.raises(ValueError, match=f"{function_of(name)}: {output} is read-only"):
        call.run(arguments)
    for other in set(call.written) - {output}:
        assert_same_bits(arguments[other], call.arguments[other], other)


@pytest.mark.parametrize("wrap", [Copying, OldCopying, AdmitsCopying])
def test_a_copy_serves_as_an_input_and_is_refused_as_an_output(wrap):
    for name, call in sample_calls("float32").items():
        for output in call.written:
            arguments = call.converted(np.copy)
            with pytest.raises(TypeError, match=f"{function_of(name)}: {output} .* gives a copy"):
                call.run(arguments | {output: wrap(arguments[output])})
            for written in call.written:
                assert_same_bits(arguments[written], call.arguments[written], written)
        arguments = call.converted(np.copy) | {n: wrap(call.arguments[n]) for n in call.names("i")}
        assert_results(call.run(arguments), call.results("cpu"), np.ndarray)


def test_an_output_is_asked_for_without_a_copy():
    call = sample_calls("float32")["apply_rope_inplace"]
    arguments = call.converted(np.copy)
    call.run(arguments | {"q": CopiesIfAllowed(arguments["q"])})
    assert_same_bits(arguments["q"], call.results("cpu")[0])


@every_call
@pytest.mark.parametrize(
    "wrong", [[1, 2], np.array(["a"]), np.zeros(3, ">f4")], ids=["list", "strings", "big-endian"]
)
def test_what_is_no_tensor_is_refused_by_name(name, wrong):
    call = CALLS[name]
    for argument in set(call.names("ifV")) - ({"pages"} if isinstance(wrong, list) else set()):
        with pytest.raises(TypeError, match=f"ropewalk.{function_of(name)}: {argument} "):
            call.run(call.converted(np.copy) | {argument: wrong})


def test_numpy_views_may_run_backwards():
    call = CALLS["ragged_attention"]
    arguments = call.converted(lambda array: array[::-1].copy()[::-1])
    arguments["sinks"] = call.arguments["sinks"]
    assert_results(call.run(arguments), call.results("cpu"), np.ndarray)


def test_numpy_scalars_count_as_numbers():
    call = CALLS["apply_rope_inplace"]
    scalars = {"interleave": np.True_, "rotary_dim": np.int64(64), "rope_theta": np.float32(1e4)}
    assert_results(call.run(call.on("cpu") | scalars), call.results("cpu"), torch.Tensor)


def test_a_strided_numpy_view_is_changed_in_place():
    call = sample_calls("bfloat16")["apply_rope_inplace"]
    q, k = call.arguments["q"], call.arguments["k"]
    fused = np.concatenate([q, k, k], axis=1)
    call.run(call.arguments | {"q": fused[:, :4], "k": fused[:, 4:6]})
    assert_same_bits(to_numpy(fused), np.concatenate([*call.results("cpu"), k], axis=1))
