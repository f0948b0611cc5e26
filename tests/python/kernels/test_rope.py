"""The RoPE functions against float64."""

import numpy as np
import pytest

import reference
import ropewalk
from arrays import (
    FLOAT_TYPES,
    FP8,
    assert_same_bits,
    indptr,
    normal,
    rounded,
    to_float64,
    to_numpy,
    to_torch,
)
from sample_calls import CALLS, DYNAMIC

every_dtype = pytest.mark.parametrize("dtype", FLOAT_TYPES)
every_pairing = pytest.mark.parametrize("interleave", [False, True], ids=["neox", "interleaved"])
# (tokens, Hq, Hkv, D, rotary_dim): whole and partial, with and without room for wide loads.
SHAPES = [
    (1, 32, 8, 128, 128),
    (70, 5, 1, 64, 64),
    (700, 3, 2, 80, 32),
    (9, 4, 4, 96, 24),
    (5, 2, 1, 256, 256),
    (6, 3, 1, 7, 6),
    (4, 1, 1, 2, 2),
    (3, 2, 3, 72, 18),
    (2, 1, 1, 1024, 1024),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def tokens_of(shape, dtype):
    tokens, q_heads, kv_heads, dim, _ = shape
    rng = np.random.default_rng(0)
    return [normal(rng, (tokens, heads, dim), dtype) for heads in (q_heads, kv_heads, kv_heads)]


def positions_below(limit, count):
    """Out of order, with repeats, and with both ends."""
    positions = np.random.default_rng(1).integers(0, limit, count)
    positions[::3], positions[1::7] = limit - 1, 0
    return positions


def copies(device, *arrays):
    return [to_torch(array, device) for array in arrays]


def assert_rotated(result, source, expected, rotary_dim):
    result = to_numpy(result).reshape(source.shape)
    reference.assert_rope_close(result, expected, source.dtype.name)
    assert_same_bits(result[..., rotary_dim:], source[..., rotary_dim:], "the unrotated part")


def by_table(x, table, positions, interleave):
    cos, sin = np.split(table[positions].astype(np.float64), 2, axis=1)
    return reference.rotate(x, cos, sin, interleave)


@every_dtype
@every_pairing
@every_shape
def test_position_ids(device, dtype, interleave, shape):
    q, k, _ = tokens_of(shape, dtype)
    positions, rotary_dim = positions_below(1_000_001, len(q)), shape[-1]
    settings = rotary_dim, interleave, 4.0, 5e5
    tensors = copies(device, q, k, positions)
    results = ropewalk.apply_rope_pos_ids(*tensors, *settings)
    assert ropewalk.apply_rope_pos_ids_inplace(*tensors, *settings) is None
    for source, result, in_place in zip((q, k), results, tensors[:2], strict=True):
        expected = reference.rope(
            source,
            positions,
            rotary_dim=rotary_dim,
            interleave=interleave,
            theta=5e5,
            position_scale=1 / 4,
        )
        assert_rotated(result, source, expected, rotary_dim)
        assert_same_bits(in_place, result)


@every_dtype
@pytest.mark.parametrize("scaling", [None, DYNAMIC], ids=["plain", "dynamic"])
@pytest.mark.parametrize("types", [("int32", "int64"), ("int64", "int32")], ids="-".join)
def test_requests_equal_their_position_ids(device, dtype, scaling, types):
    # An empty request's offset is no position, so it must not count as the highest.
    lengths, offsets = [0, 3, 1, 0, 0, 300, 17, 0], [9, 5, 0, 99999, 1, 70000, 5, 2]
    positions = np.concatenate([np.arange(n) + at for n, at in zip(lengths, offsets, strict=True)])
    q, k, _ = tokens_of((len(positions), 3, 2, 64, 64), dtype)
    expected = ropewalk.apply_rope_pos_ids(*copies(device, q, k, positions), rope_scaling=scaling)
    tensors = copies(device, q, k, indptr(lengths, types[0]), np.array(offsets, types[1]))
    results = ropewalk.apply_rope(*tensors, rope_scaling=scaling)
    assert ropewalk.apply_rope_inplace(*tensors, rope_scaling=scaling) is None
    for wanted, result, in_place in zip(expected, results, tensors[:2], strict=True):
        assert_same_bits(result, wanted)
        assert_same_bits(in_place, wanted)


def test_tokens_outside_every_request_are_copied(device):
    q, k, _ = tokens_of((6, 2, 1, 16, 16), "float16")
    rotated, _ = ropewalk.apply_rope(*copies(device, q, k, np.array([2, 4]), np.array([7])))
    reference.assert_rope_close(rotated, reference.rope(q, [0, 0, 7, 8, 0, 0]), "float16")


def test_a_negative_position_turns_back(device):
    q, k, _ = tokens_of((2, 2, 1, 64, 64), "float32")
    rotated, _ = ropewalk.apply_rope_pos_ids(*copies(device, q, k, np.array([-1, -70000])))
    reference.assert_rope_close(rotated, reference.rope(q, [-1, -70000]), "float32")


@every_dtype
@every_pairing
@every_shape
def test_tables(device, dtype, interleave, shape):
    q, k, _ = tokens_of(shape, dtype)
    tokens, _, _, head_size, rotary_dim = shape
    positions = positions_below(50, tokens)
    # One of each form, and a table that no formula gives.
    for table_type, form in [("float32", (tokens, -1)), (dtype, (tokens, -1, head_size))]:
        table = rounded(np.random.default_rng(2).uniform(-1, 1, (50, rotary_dim)), table_type)
        tensors = copies(device, positions, q.reshape(form), k.reshape(form))
        settings = head_size, to_torch(table, device), not interleave
        results = ropewalk.apply_rope_with_cos_sin_cache(*tensors, *settings)
        for source, result, given in zip((q, k), results, tensors[1:], strict=True):
            assert result.shape == given.shape
            expected = by_table(source, table, positions, interleave)
            assert_rotated(result, source, expected, rotary_dim)
        for in_place in (ropewalk.rotary_embedding, ropewalk.apply_rope_with_cos_sin_cache_inplace):
            changed = [tensor.clone() for tensor in tensors]
            assert in_place(*changed, *settings) is None
            assert_same_bits(changed[1], results[0])
            assert_same_bits(changed[2], results[1])
        ropewalk.rotary_embedding(*tensors[:2], None, *settings)
        assert_same_bits(tensors[1], results[0])


@every_dtype
def test_unrotated_columns_keep_every_bit(device, dtype):
    q, k, _ = tokens_of((40, 3, 2, 64, 16), dtype)
    # Random bits: NaN payloads, infinities, subnormals and negative zeros.
    q[..., 16:].view(np.uint8)[:] = np.random.default_rng(3).integers(0, 256, 48 * q.itemsize)
    q[0, 0, 16:20] = [np.nan, -0.0, np.inf, 1e-40]
    rotated, _ = ropewalk.apply_rope_pos_ids(*copies(device, q, k, np.arange(40)), 16)
    assert_same_bits(rotated[..., 16:], q[..., 16:])


@every_dtype
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:9, :3, :64],
        lambda x: x[::2, 1::3, 8:72],
        lambda x: x[:3, :9, :64].transpose(0, 1),
        lambda x: x[:9, :3, 1:65],
        lambda x: x.view(-1)[: 9 * 3 * 67].view(9, 3, 67)[..., :64],
    ],
    ids=["gaps", "steps", "heads-first", "odd-address", "odd-strides"],
)
def test_any_strides(device, dtype, view):
    buffers = [normal(np.random.default_rng(seed), (18, 9, 80), dtype) for seed in (0, 1)]
    positions = to_torch(positions_below(50, 18), device)[::2]
    table = to_torch(np.pad(ropewalk.cos_sin_cache(64, 50), ((0, 0), (1, 2))), device)[:, 1:65]
    for rotate in (
        lambda q, k: ropewalk.apply_rope_pos_ids_inplace(q, k, positions),
        lambda q, k: ropewalk.rotary_embedding(positions, q, k, 64, table),
    ):
        strided, expected = copies(device, *buffers), copies(device, *buffers)
        dense = [view(x).contiguous() for x in expected]
        rotate(*dense)
        rotate(*map(view, strided))
        for result, wanted, values in zip(strided, expected, dense, strict=True):
            view(wanted).copy_(values)
            assert_same_bits(result, wanted)


def check_fused_write(device, dtype, stored, shape, interleave=False, pdl=None, flat=False):
    q, k, v = tokens_of(shape, dtype)
    tokens, _, kv_heads, head_size, rotary_dim = shape
    k[0, 0, 0], v[0, 0, :2] = 3000, [-3000, np.inf]  # beyond FP8
    positions, table = positions_below(50, tokens), ropewalk.cos_sin_cache(rotary_dim, 50)
    slots = np.random.default_rng(4).permutation(tokens + 5)[:tokens]
    slots[1::4] = -1
    scales = (0.25, 0.03) if stored == FP8 else (None, None)
    # The first and last rows lie outside the buffers.
    marked = rounded(np.full((tokens + 7, kv_heads, head_size), 7.0), stored)
    pools = copies(device, marked, marked)
    buffers = [pool[1:-1].flatten(1) if flat else pool[1:-1] for pool in pools]
    types = ("int64", "int32") if flat else ("int32", "int64")
    write = ropewalk.FusedSetKVBufferArg(
        to_torch(v, device), *buffers, *scales, to_torch(slots, device, types[0])
    )
    tensors = copies(device, positions.astype(types[1]), q, k)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(
        *tensors, head_size, to_torch(table, device), not interleave, write, pdl
    )
    for source, result in zip((q, k), tensors[1:], strict=True):
        assert_rotated(result, source, by_table(source, table, positions, interleave), rotary_dim)
    for pool, source, scale in zip(pools, (to_numpy(tensors[2]), v), scales, strict=True):
        expected = marked.copy()
        values = source.astype(np.float32) / np.float32(scale or 1)
        expected[1 + slots[slots >= 0]] = rounded(values, stored)[slots >= 0]
        assert_same_bits(pool, expected, "the buffer")


@every_dtype
@every_shape
@pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])
def test_fused_cache_write(device, dtype, shape, fp8):
    check_fused_write(device, dtype, FP8 if fp8 else dtype, shape)
    check_fused_write(device, dtype, FP8 if fp8 else dtype, shape, True, False, flat=True)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
def test_fp8_rounds_every_value_to_the_nearest(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(rounded(0, dtype).dtype).reshape(-1, 1, 64)
    zeros, buffer = np.zeros_like(values), rounded(np.zeros(values.shape), FP8)
    q, k, v, k_buffer, v_buffer, slots = copies(
        device, zeros, zeros, values, buffer, buffer, np.arange(len(values))
    )
    write = ropewalk.FusedSetKVBufferArg(v, k_buffer, v_buffer, None, None, slots)
    table = to_torch(ropewalk.cos_sin_cache(64, 1), device)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(slots * 0, q, k, 64, table, True, write, True)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(to_float64(v_buffer), to_float64(rounded(values, FP8)))


@pytest.mark.parametrize("name", [name for name in CALLS if "rope" in name or "rotary" in name])
def test_zero_tokens_is_a_no_op(device, name):
    call = CALLS[name]
    per_token = {"q", "k", "query", "key", "value", "pos_ids", "positions", "cache_loc"}
    empty = {n: call.arguments[n][:0] for n in per_token & set(call.names("fV"))}
    empty |= {n: call.arguments[n][..., :0] for n in per_token & set(call.names("i"))}
    if "indptr" in call.arguments:
        empty["indptr"] = call.arguments["indptr"] * 0
    results = call._replace(arguments=call.arguments | empty).results(device)
    assert all(len(result) == 0 for result in results[:2])
    for result, buffer in zip(results[2:], call.written[2:], strict=True):
        assert_same_bits(result, call.arguments[buffer])


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(5, 3, 2, 64, 32), (6, 3, 1, 7, 6)], ids=str)
def test_tiny(device, shape):
    check_fused_write(device, "float16", FP8, shape)
    check_fused_write(device, "bfloat16", "bfloat16", shape, interleave=True)
    q, k, _ = tokens_of(shape, "float32")
    requests = copies(device, indptr([2, len(q) - 2]), np.array([90, 3]))
    rotated, _ = ropewalk.apply_rope(*copies(device, q, k), *requests, 6, rope_scaling=DYNAMIC)
    positions = [90, 91, *range(3, len(q) + 1)]
    assert_rotated(rotated, q, reference.rope(q, positions, rotary_dim=6, scaling=DYNAMIC), 6)
