"""The heads' RMS norm in the launch of RoPE and the cache write."""

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import E5M2, FLOAT_TYPES, FP8, assert_same_bits, normal, rounded, to_numpy, to_torch

# (tokens, Hq, Hkv, D, rotary_dim). On CUDA: whole groups of lanes, idle lanes, half a block,
# several blocks a lane, and enough tokens that a thread goes from q through k.
SHAPES = [
    (64, 32, 8, 128, 128),
    (5, 3, 1, 80, 32),
    (3, 2, 2, 72, 64),
    (3, 2, 1, 512, 128),
    (6, 3, 1, 7, 6),
    (3, 2, 3, 202, 90),
    (2, 1, 1, 1024, 1024),
    (3000, 5, 2, 128, 64),
]


def draw(shape, dtype):
    """q, k and v, with heads of very different sizes, and then two weights."""
    tokens, q_heads, kv_heads, dim, _ = shape
    rng = np.random.default_rng(0)
    sizes = 2.0 ** rng.integers(-8, 9, (tokens, q_heads + 2 * kv_heads, 1))
    qkv = rounded(rng.standard_normal((*sizes.shape[:2], dim), "float32") * sizes, dtype)
    return *np.split(qkv, [q_heads, q_heads + kv_heads], 1), *normal(rng, (2, dim), dtype)


def copies(device, *arrays):
    return [None if array is None else to_torch(array, device) for array in arrays]


@pytest.mark.parametrize(
    ("dtype", "interleave"), [(dtype, dtype == "float16") for dtype in FLOAT_TYPES]
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_from_positions(device, dtype, interleave, shape):
    q, k, _, *weights = draw(shape, dtype)
    positions, settings = (
        np.arange(len(q)) * 301,
        {"rotary_dim": shape[-1], "interleave": interleave},
    )
    norm = ropewalk.QKNorm(*copies(device, *weights), 1e-4, 1.0)
    tensors = copies(device, q, k, positions)
    results = ropewalk.apply_rope_pos_ids(*tensors, **settings, qk_norm=norm)
    ropewalk.apply_rope_pos_ids_inplace(*tensors, **settings, qk_norm=norm)
    for x, weight, result, in_place in zip((q, k), weights, results, tensors, strict=False):
        expected = reference.rope(reference.rms_norm(x, weight, 1e-4, 1.0), positions, **settings)
        reference.assert_rope_close(result, expected, dtype)
        assert_same_bits(in_place, result)


@pytest.mark.sanitize
@pytest.mark.parametrize("stored", ["bfloat16", FP8, E5M2])
@pytest.mark.parametrize("normalize_v", [False, True])
@pytest.mark.parametrize("shape", [SHAPES[1], SHAPES[5]], ids=str)
def test_with_the_cache_write(device, stored, normalize_v, shape):
    q, k, v, q_weight, _ = draw(shape, "bfloat16")
    tokens, _, kv_heads, dim, rotary_dim = shape
    positions, slots = np.arange(tokens) * 3, np.arange(tokens)[::-1] - 1
    buffers = to_torch(np.ones((2, tokens, kv_heads, dim)), device, stored)
    scale = None if stored == "bfloat16" else 0.25
    write = ropewalk.FusedSetKVBufferArg(
        to_torch(v, device), *buffers, scale, scale, to_torch(slots, device)
    )
    *tensors, table = copies(device, positions, q, k, ropewalk.cos_sin_cache(rotary_dim, 20))
    norm = ropewalk.QKNorm(to_torch(q_weight, device), None, normalize_v=normalize_v)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(*tensors, dim, table, True, write, qk_norm=norm)

    for x, weight, result in [(q, q_weight, tensors[1]), (k, None, tensors[2])]:
        expected = reference.rope(reference.rms_norm(x, weight), positions, rotary_dim=rotary_dim)
        reference.assert_rope_close(result, expected, "bfloat16")
    assert_same_bits(write.value, v)
    if normalize_v:  # without a weight or a position, k gets the same norm
        zeros, norm = to_torch(0 * positions, device), ropewalk.QKNorm(None, None)
        normed = ropewalk.apply_rope_pos_ids(
            write.value, write.value, zeros, rotary_dim, qk_norm=norm
        )[1]
        reference.assert_rope_close(normed, reference.rms_norm(v), "bfloat16")
        v = to_numpy(normed)
    for buffer, rows in zip(buffers, (to_numpy(tensors[2]), v), strict=True):
        expected = np.ones(rows.shape, "float32")
        expected[slots[:-1]] = rows[:-1].astype("float32") / (scale or 1)
        assert_same_bits(buffer, rounded(expected, stored))


def test_every_form_gives_the_same_norm(device):
    q, k, _, *weights = draw(SHAPES[2], "float16")
    norm, table = ropewalk.QKNorm(*copies(device, *weights)), ropewalk.cos_sin_cache(64, 9)
    tensors = copies(device, q, k, np.array([0, 2]), np.array([4]))
    by_request = ropewalk.apply_rope(*tensors, 64, qk_norm=norm)
    ropewalk.apply_rope_inplace(*tensors, 64, qk_norm=norm)
    by_table = ropewalk.apply_rope_with_cos_sin_cache(
        *copies(device, np.array([4, 5, 0]), q, k), 72, to_torch(table, device), qk_norm=norm
    )
    for results in (by_request, tensors, by_table):
        for x, weight, result in zip((q, k), weights, results, strict=False):
            # The last token is outside the request, so it is normed and not rotated.
            expected = reference.rope(reference.rms_norm(x, weight), [4, 5, 0], rotary_dim=64)
            reference.assert_rope_close(result, expected, "float16")


def test_follows_gemma_3s_modules_and_takes_their_parameters():
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

    q, k, _, *weights = copies("cpu", *draw(SHAPES[1], "float32"))
    modules = [Gemma3RMSNorm(80) for _ in weights]
    for module, weight in zip(modules, weights, strict=True):
        module.weight.data.copy_(weight)
    norm = ropewalk.QKNorm(modules[0].weight, modules[1].weight, modules[0].eps, 1.0)
    positions = torch.arange(5)
    expected = ropewalk.apply_rope_pos_ids(
        modules[0](q).detach(), modules[1](k).detach(), positions
    )
    compiled = torch.compile(ropewalk.apply_rope_pos_ids, backend="aot_eager", fullgraph=True)
    for function in (ropewalk.apply_rope_pos_ids, compiled):
        torch.testing.assert_close(function(q, k, positions, qk_norm=norm), expected)


WEIGHT = np.ones(16, "float32")


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        ((WEIGHT, WEIGHT), "qk_norm is a tuple, expected a QKNorm"),
        (ropewalk.QKNorm(WEIGHT[:8], WEIGHT), "q_weight has shape"),
        (ropewalk.QKNorm(WEIGHT, WEIGHT.astype("float16")), "k_weight has dtype float16"),
        (ropewalk.QKNorm(None, None, None), "eps is None"),
        (ropewalk.QKNorm(WEIGHT, WEIGHT, -1.0), "eps is -1"),
        (ropewalk.QKNorm(WEIGHT, WEIGHT, 1e-6, 1e300), "weight_offset is inf"),
        (ropewalk.QKNorm(WEIGHT, WEIGHT, normalize_v=True), "value"),
    ],
)
def test_a_bad_norm_is_refused_with_nothing_written(norm, message):
    q, k = np.full((2, 1, 2, 16), 3, "float32")
    positions, table = np.array([1]), ropewalk.cos_sin_cache(16, 2)
    with pytest.raises((ValueError, TypeError), match=f"pos_ids_inplace: .*{message}"):
        ropewalk.apply_rope_pos_ids_inplace(q, k, positions, qk_norm=norm)
    with pytest.raises((ValueError, TypeError), match=f"cache_inplace: .*{message}"):
        ropewalk.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 16, table, qk_norm=norm)
    assert (q == 3).all() and (k == 3).all()
