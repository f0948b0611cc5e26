"""Arguments as models and engines keep them: 16-bit sinks, scales in tensors, batched positions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import E5M2, FP8, assert_same_bits, normal, rounded, to_numpy, to_torch
from sample_calls import CALLS, function_of

TABLE = ropewalk.cos_sin_cache(8, 100)
POSITIONS = np.array([[5, 0, 99], [7, 7, 1]])
FUSED = CALLS["apply_rope_with_cos_sin_cache_inplace-fused"]
FP8_BUFFERS = {name: rounded(FUSED.arguments[name], FP8) for name in ("k_buffer", "v_buffer")}


def changed(call, **changes):
    return call._replace(arguments=call.arguments | changes)


SCALED = {name: CALLS[name] for name in ("paged_attention-pair", "append_paged_kv-pair")} | {
    "mla_attention": changed(CALLS["mla_attention"], kv_scale=0.5),
    "apply_rope_with_cos_sin_cache_inplace": changed(
        FUSED, **FP8_BUFFERS, k_scale=0.5, v_scale=0.25
    ),
}


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("name", ["ragged_attention", "paged_attention"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sinks_may_have_the_models_type(device, name, dtype):
    sinks = rounded(np.array([-1.3, 0.2, 4.1, 7.7]), dtype)
    expected = changed(CALLS[name], sinks=sinks.astype(np.float32)).results(device)
    call = changed(CALLS[name], sinks=sinks)
    arguments = call.on(device)
    arguments["sinks"] = torch.nn.Parameter(arguments["sinks"])
    assert_all_same(call.run(arguments), expected)
    if device == "cpu":
        assert_all_same(call.run(call.converted(np.copy)), expected)
        compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
        assert_all_same(call._replace(function=compiled).run(arguments), expected)


@pytest.mark.cuda
def test_a_graph_follows_16_bit_sinks_and_scales_on_the_device():
    call = CALLS["paged_attention"]
    arguments = call.on("cuda") | {"sinks": torch.zeros(4, dtype=torch.bfloat16, device="cuda")}
    arguments |= {"k_scale": torch.ones((), device="cuda"), "v_scale": torch.ones(2, device="cuda")}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run(arguments)
    for name, value in {"sinks": 6, "k_scale": 0.3, "v_scale": 1.7}.items():
        arguments[name].fill_(value)
    graph.replay()
    assert_all_same(results, map(to_numpy, call.run(arguments)))


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_may_be_a_tensor_of_one_element(device, name):
    call = SCALED[name]
    scales = {n: x for n, x in call.arguments.items() if n.endswith("_scale")}
    for wrap in (np.array, lambda x: torch.nn.Parameter(torch.tensor([x], device=device))):
        wrapped = {n: wrap(x) for n, x in scales.items()}
        assert_all_same(call.run(call.on(device) | wrapped), call.results(device))
    for scale in scales:
        with pytest.raises(ValueError, match=rf"{function_of(name)}: {scale}s? has shape \[3\]"):
            call.run(call.on(device) | {scale: torch.ones(3, device=device)})


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("kind", ["torch", "numpy", "compiled"])
def test_positions_may_have_a_batch_axis(device, kind, by_head):
    if device == "cuda" and kind != "torch":
        pytest.skip("the same Python code as on the CPU")
    before = normal(np.random.default_rng(0), (2, 3, 4, 16), "float32")
    convert = np.copy if kind == "numpy" else lambda array: to_torch(array, device)
    qkv, rotate = convert(before), ropewalk.rotary_embedding
    if kind == "compiled":
        rotate = torch.compile(rotate, fullgraph=True, backend="aot_eager")
    query, key = qkv[:, :, :2], qkv[:, :, 2:3]
    if not by_head:
        query, key = query.reshape(2, 3, 32), key.reshape(2, 3, 16)
    rotate(convert(POSITIONS), query, key, 16, convert(TABLE))
    expected = reference.rope(before.reshape(6, 4, 16)[:, :3], POSITIONS.ravel(), rotary_dim=8)
    reference.assert_rope_close(qkv.reshape(6, 4, 16)[:, :3], expected, "float32")
    assert_same_bits(qkv[:, :, 3], before[:, :, 3])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("shape", "message"), [((2, 4, 16), "one stride from token"), ((3, 2, 16), r"\[2, 3, ...\]")]
)
def test_a_batch_that_cannot_be_rotated_in_place_is_refused(convert, shape, message):
    query, key = convert(np.ones((2, 3, 16), "f")), convert(np.ones(shape, "f"))[:, :3]
    with pytest.raises(ValueError, match=f"rotary_embedding: key has shape .* expected {message}"):
        ropewalk.rotary_embedding(convert(POSITIONS), query, key, 16, convert(TABLE))
    assert (query == 1).all()


@pytest.mark.parametrize("stored", [FP8, E5M2])
def test_both_writes_take_a_scale_for_each_kv_head(device, stored):
    k, v = normal(np.random.default_rng(0), (2, 4, 2, 24), "float16")
    k[0, 0, :4] = v[0, 0, :4] = np.nan, np.inf, -60000, 1e-3
    scales, slots = np.array([[0.25, 3], [0.5, 0.01]], "float32"), np.arange(4)
    key, value, (k_scale, v_scale) = (to_torch(x, device) for x in (k, v, scales))
    buffers, pages = (to_torch(np.zeros((2, 4, 2, 24)), device, stored) for _ in range(2))
    write = ropewalk.FusedSetKVBufferArg(value, *buffers, k_scale, v_scale, to_torch(slots, device))
    table = to_torch(np.array([[1, 0]], "float32"), device)  # turns one pair by nothing
    rotated = key.clone()
    rotated[..., :2] = 0
    ropewalk.apply_rope_with_cos_sin_cache_inplace(
        to_torch(0 * slots, device), key.clone(), rotated, 24, table, True, write
    )
    one = [to_torch(x, device) for x in ([0, 4], [0, 1], [0], [4])]
    pair = tuple(half[None].transpose(1, 2) for half in pages)
    ropewalk.append_paged_kv(key, value, one[0], pair, *one[1:], k_scale=k_scale, v_scale=v_scale)
    for result, keys in [(buffers, to_numpy(rotated)), (pages, k)]:
        expected = rounded(np.stack([keys, v]) / scales[:, None, :, None], stored)
        np.testing.assert_array_equal(to_numpy(result).astype("f"), expected.astype("f"))


@pytest.mark.parametrize("name", ["apply_rope_with_cos_sin_cache_inplace-fused", "append_paged_kv"])
def test_a_cache_that_is_not_fp8_takes_no_scale_but_1(device, name):
    call, one = CALLS[name], torch.ones(1, device=device)
    assert_all_same(call.run(call.on(device) | {"k_scale": one}), call.results(device))
    for scale in (one / 2, one.repeat(2)):
        with pytest.raises(ValueError, match="expected no scales for a cache that is not float8"):
            call.run(call.on(device) | {"v_scale": scale})


def test_sglangs_newer_class_without_scales_serves_as_it_is():
    arguments = FUSED.on("cpu")
    fields = {name: arguments.pop(name) for name in ("value", "k_buffer", "v_buffer", "cache_loc")}
    before = {name: tensor.clone() for name, tensor in arguments.items() if name in FUSED.written}
    for write in (SimpleNamespace(**fields), ropewalk.FusedSetKVBufferArg(**fields)):
        fresh = {name: tensor.clone() for name, tensor in before.items()}
        ropewalk.apply_rope_with_cos_sin_cache_inplace(
            **arguments | fresh, fused_set_kv_buffer_arg=write
        )
        assert_all_same([*fresh.values(), write.k_buffer, write.v_buffer], FUSED.results("cpu"))
