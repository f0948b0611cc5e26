"""Every registered function either serves a call or refuses it cleanly.

ROPEWALK_FUZZ_ROUNDS sets the number of calls for each function, and ROPEWALK_FUZZ_SEED the seed.
"""

import os
import random

import numpy as np
import pytest
import tvm  # noqa: F401 (the cache needs its runtime)
import tvm_ffi

import random_calls
import registry
import ropewalk
from arrays import to_tvm
from random_calls import CACHE_DTYPE, CACHE_SIZES
from raw_tensors import RawTensor
from ropewalk._cache.settings import encode

SEED = os.environ.get("ROPEWALK_FUZZ_SEED", "0")
# On CUDA the first refuses everything, and the second would allocate in each call.
CPU_ONLY = ("ropewalk.cos_sin_cache", "ropewalk.create_paged_kv_cache")

HEADS = {
    "num_layers": 2,
    "num_qo_heads": CACHE_SIZES["Hq"],
    "num_kv_heads": CACHE_SIZES["Hkv"],
    "head_dim": CACHE_SIZES["D"],
}


def builtin(name):
    return tvm_ffi.get_global_func(f"vm.builtin.{name}")


def cache_in_a_step(device):
    """A cache with a past, whose current step has the tokens that `random_calls` makes."""
    cache = ropewalk.create_paged_kv_cache(
        **HEADS,
        dtype=CACHE_DTYPE,
        device=device,
        max_batch_size=2,
        max_total_seq_len=64,
        prefill_chunk_size=8,
    )
    tokens, heads, kv_heads, dim = CACHE_SIZES.values()
    step = tvm_ffi.Shape((0,)), tvm_ffi.Shape((tokens,))
    builtin("kv_state_add_sequence")(cache, 0)
    qkv = to_tvm(np.ones((tokens, heads + 2 * kv_heads, dim)), device, CACHE_DTYPE)
    out = to_tvm(np.ones((tokens, heads, dim)), device, CACHE_DTYPE)
    for _ in range(2):
        builtin("kv_state_begin_forward")(cache, *step)
        for layer in range(HEADS["num_layers"]):
            builtin("attention_kv_cache_attention_with_fused_qkv")(cache, layer, 1.0, qkv, out)
    return cache


def known_values(parameters, device):
    known = {
        "sizes": tvm_ffi.Shape((2, 64, 8, 16, 0)),
        "layer_partition": tvm_ffi.Shape((0, HEADS["num_layers"])),
        "settings": encode(**HEADS, attn_kind="mha", rope_mode="normal"),
    }
    if any(parameter.name == "cache" for parameter in parameters):
        known["cache"] = cache_in_a_step(device)
    return known


def is_served(rng, name, parameters, arguments):
    """Makes the call, and checks what it wrote and what it raised."""
    values = random_calls.realize(rng, arguments)
    lent = [value.lend() if isinstance(value, RawTensor) else value for value in values]
    refusal = None
    try:
        tvm_ffi.get_global_func(name)(*lent)
    except (ValueError, TypeError) as error:
        refusal = str(error)
    assert refusal is None or refusal.startswith(f"{name}: "), refusal

    tensors = [value for value in values if isinstance(value, RawTensor)]
    outputs = [
        value
        for parameter, value in zip(parameters, values, strict=False)
        if refusal is None and parameter.written and value is not None
    ]
    for memory in {tensor.memory for tensor in tensors}:
        stray = memory.changed()
        for output in outputs:
            if output.memory is memory:
                stray = stray[~np.isin(stray, output.element_bytes() + output.byte_offset)]
        assert stray.size == 0, f"bytes {stray} changed outside the outputs; refusal: {refusal}"
    return refusal is None


def cases():
    for name in registry.names():
        if name == "ropewalk._replace_global":  # private, and a valid call changes the registry
            continue
        if name == "ropewalk.run_as_graph":  # It passes its arguments on to the others.
            continue
        yield pytest.param(name, "cpu", id=f"{name}-cpu")
        if name not in CPU_ONLY and any(p.shapes for p in registry.parameters(name)):
            marks = [pytest.mark.cuda, pytest.mark.sanitize]
            yield pytest.param(name, "cuda", id=f"{name}-cuda", marks=marks)


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_a_malformed_call_gets_a_clean_error(name, device, monkeypatch):
    monkeypatch.delenv("ROPEWALK_CHECK", raising=False)  # so that bad indices reach CUDA's kernels
    rounds = int(os.environ.get("ROPEWALK_FUZZ_ROUNDS", 400 if device == "cpu" else 100))
    rng = random.Random(f"{SEED} {name}")
    parameters = registry.parameters(name)
    known = known_values(parameters, device)

    def attempt(arguments):
        try:
            return is_served(rng, name, parameters, arguments)
        except Exception as error:
            raise AssertionError(f"{name} with {arguments!r:.4000}") from error

    def valid_call():
        for _ in range(200):
            arguments = random_calls.plausible(rng, parameters, device, known)
            if attempt(arguments):
                return arguments
        pytest.fail(f"random_calls.py finds no valid call of {name}")

    refused = 0
    for round_number in range(rounds):
        if round_number % 20 == 0:
            valid = valid_call()
        arguments = valid
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            arguments = random_calls.spoil(rng, arguments)
        refused += not attempt(arguments)
    assert refused > rounds // 5
