"""Faults that other libraries have shipped, each with its right value, at each entry point.

Other files hold the rest: offsets past 32 bits (test_large), streams, devices and graphs
(test_graphs_and_streams), torch.compile (test_torch_ops), batch dependence (test_same_bits), YaRN
(test_rope_scaling) and `byte_offset` (test_tensor_kinds). Through the cache, see also
test_cache_slots, test_cache_histories and test_cache_traps.
"""

import numpy as np
import pytest
import torch

import ropewalk
from arrays import FLOAT_TYPES, FP8, assert_same_bits, normal, to_float64, to_torch
from attention_batch import LAYOUTS, Batch, Case, sequence_of
from reference import ROUNDOFF
from sample_calls import CALLS, function_of

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_dtype = pytest.mark.parametrize("dtype", FLOAT_TYPES)
# One query row, and enough copies of it to need a prefill kernel.
few_and_many_rows = pytest.mark.parametrize("rows", [1, 70])


def mean_of(case, device, values, rows=1):
    """Q = K = 0, so that each output is the plain mean of the values that its row sees."""
    v = np.ones((len(values), case.heads[1], case.dim)) * np.reshape(values, (-1, 1, 1))
    q = np.zeros((rows, case.heads[0], case.dim))
    # MLA's values are its keys, which Q = 0 makes harmless.
    return Batch(case, device, [sequence_of(case, q, v if case.layout == "mla" else 0 * v, v)])


def assert_about(tensor, value, dtype):
    np.testing.assert_allclose(to_float64(tensor), value, rtol=2 * ROUNDOFF[dtype] + 1e-6)


@every_layout
@every_dtype
@few_and_many_rows
def test_stale_cache_bytes_stay_out(device, layout, dtype, rows):
    batch = Batch(Case(((rows, 1),), layout, dtype, heads=(4, 1), causal=False), device)
    assert_same_bits(batch.run()[0], np.tile(batch.sequences[0].v, (rows, 4, 1)))


@pytest.mark.parametrize("heads", [(5, 1), (6, 1), (28, 4), (16, 1), (64, 1)], ids=str)
@every_layout
def test_every_head_of_a_group(device, layout, heads):
    batch = Batch(Case(((1, 3),), layout, heads=heads), device)
    batch.check(*batch.run_guarded())


@pytest.mark.parametrize("dim", [72, 80, 96, 136])
@every_layout
def test_unusual_head_sizes(device, layout, dim):
    batch = Batch(Case(((128, 256),), layout, heads=(2, 1), dim=dim), device)
    batch.check(*batch.run_guarded())


@every_layout
@every_dtype
@few_and_many_rows
def test_nothing_to_attend_to(device, layout, dtype, rows):
    batch = Batch(Case(((rows, 0), (1, 5)), layout, dtype), device)
    out, lse = batch.run_guarded()
    assert (out[:rows] == 0).all() and (lse[:rows] == -np.inf).all()
    batch.check(out, lse)


@pytest.mark.parametrize("layout", ["ragged", "paged", "pair"])
@every_dtype
@few_and_many_rows
def test_window_counts_the_token_itself(device, layout, dtype, rows):
    batch = mean_of(
        Case((), layout, dtype, window=2), device, [0] * (rows - 1) + [1, 2, 4, 8], rows
    )
    assert (batch.run()[0][-1] == 6).all()


@every_layout
@every_dtype
@few_and_many_rows
@pytest.mark.parametrize("sm_scale", [None, 1.0])
def test_extreme_scores(device, layout, dtype, rows, sm_scale):
    dims = {"dim": 136, "v_dim": 8} if layout == "mla" else {"dim": 128}
    case = Case((), layout, dtype, (2, 1), causal=False, sm_scale=sm_scale, **dims)
    q, k = np.full((rows, 2, case.dim), 64.0), np.full((2, 1, case.dim), -64.0)
    if layout == "mla":
        q[..., :8], k[..., :8] = 0, 1
    batch = Batch(case, device, [sequence_of(case, q, k, np.ones_like(k))])
    out, lse = batch.run()
    assert (out == 1).all()
    assert_about(lse, -524288 * (sm_scale or case.dim**-0.5) / np.log(2) + 1, "float32")


@pytest.mark.parametrize("size", [1, 528])
def test_scratch_suffices_for_any_batch(device, size):
    case = Case(((1, 3000),) + ((1, 9),) * (size - 1), heads=(64, 4), dim=256, page_size=4)
    batch = Batch(case, device)
    batch.check(*batch.run_guarded())


@pytest.mark.parametrize("layout", ["paged", "pair"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
@few_and_many_rows
def test_fp8_scales_count(device, layout, dtype, rows):
    case = Case((), layout, dtype, (2, 1), fp8=True, causal=False, sm_scale=1.0)
    q, k, v = np.zeros((rows, 2, 64)), np.zeros((2, 1, 64)), np.zeros((2, 1, 64))
    q[..., 0], k[1, :, 0], v[1] = 1, 4, 2
    out, _ = Batch(case, device, [sequence_of(case, q, k, v)]).run(k_scale=0.25, v_scale=0.5)
    assert_about(out, 0.731059, dtype)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
@few_and_many_rows
def test_the_fp8_scale_counts_in_mla(device, dtype, rows):
    case = Case((), "mla", dtype, (2, 1), v_dim=8, fp8=True, causal=False, sm_scale=1.0)
    q, latent = np.zeros((rows, 2, 64)), np.zeros((2, 1, 64))
    q[..., 0], latent[1] = 1, 4
    out, _ = Batch(case, device, [sequence_of(case, q, latent, latent)]).run(kv_scale=0.25)
    assert_about(out, 0.731059, dtype)


@every_layout
@every_dtype
@few_and_many_rows
def test_lse_and_merge_agree_on_base_2(device, layout, dtype, rows):
    case = Case((), layout, dtype, causal=False)
    four, one = mean_of(case, device, [1] * 4, rows).run(), mean_of(case, device, [0], rows).run()
    assert_about(four[1], 2, "float32")
    out, lse = ropewalk.merge_states(*four, *one)
    assert_about(out, 0.8, dtype)
    assert_about(lse, np.log2(5), "float32")


def test_rope_is_precise_at_a_far_position(device):
    position, starts = to_torch([131071], device), to_torch([0, 1], device)
    table = to_torch(ropewalk.cos_sin_cache(2, 131072), device)
    for rotate in (
        lambda q, k: ropewalk.apply_rope_pos_ids(q, k, position),
        lambda q, k: ropewalk.apply_rope_pos_ids_inplace(q, k, position),
        lambda q, k: ropewalk.apply_rope(q, k, starts, position),
        lambda q, k: ropewalk.apply_rope_inplace(q, k, starts, position),
        lambda q, k: ropewalk.rotary_embedding(position, q, k, 2, table),
        lambda q, k: ropewalk.apply_rope_with_cos_sin_cache(position, q, k, 2, table),
        lambda q, k: ropewalk.apply_rope_with_cos_sin_cache_inplace(position, q, k, 2, table),
    ):
        pairs = [to_torch([[[1, 0]]], device, "float32") for _ in range(2)]
        for result in rotate(*pairs) or pairs:
            np.testing.assert_allclose(to_float64(result)[0, 0], [-0.81798, -0.57524], atol=2e-5)


def test_the_caches_slots_are_precise_at_a_far_position(device):
    position, starts = to_torch([131071], device), to_torch([0, 1], device)
    qkv = to_torch(np.eye(8)[[0, 0, 0]][None], device, "float32")
    q, k, v = qkv.new_empty(3, 1, 1, 8)
    ropewalk._library.function("split_rotary")(qkv, position, q, k, v, 1)
    for result in (q, k):
        np.testing.assert_allclose(to_float64(result)[0, 0, ::4], [-0.81798, -0.57524], atol=2e-5)
    # Inline, the score against the same vector at position 0 is the cosine.
    keys, lse = (qkv[:, 1:2], qkv[:, 2:], starts), qkv.new_empty(1, 1)
    options = 1, 1, 1.0, 1e4, 1.0
    ragged = ropewalk._library.function("ragged")
    ragged(qkv[:, :1], starts, *keys, position, starts[:1], v, lse, *options)
    np.testing.assert_allclose(to_float64(lse) * np.log(2), -0.81798, atol=1e-4)


@pytest.mark.parametrize("stored", ["float16", FP8])
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_padding_writes_nothing(device, stored, index):
    memory = to_torch(np.full((2, 6, 1, 64), 7.0), device, stored)
    q, k, v = to_torch(np.ones((3, 2, 1, 64)), device, "float16")
    slots = to_torch([0, -1], device, index)
    write = ropewalk.FusedSetKVBufferArg(v, memory[0, 2:], memory[1, 2:], None, None, slots)
    table = to_torch(ropewalk.cos_sin_cache(64, 1), device)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(slots * 0, q, k, 64, table, True, write)
    assert (to_float64(memory) == np.reshape([7, 7, 1, 7, 7, 7], (6, 1, 1))).all()


@pytest.mark.parametrize("name", CALLS)
def test_index_widths_mix(device, name):
    call = CALLS[name]
    expected = call.results(device)
    for wide in [[argument] for argument in call.names("i")] + [call.names("i")]:
        widened = {argument: call.arguments[argument].astype(np.int64) for argument in wide}
        results = call._replace(arguments=call.arguments | widened).results(device)
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted, f"with int64 {wide}, the result")


@pytest.mark.parametrize("name", [name for name in CALLS if name != "append_paged_kv-mla"])
def test_views_of_one_fused_buffer_give_the_bits_of_dense_copies(device, name):
    call = CALLS[name]
    arguments = call.on(device)
    slices = ("q", "query", "k", "key", "v", "value", "out_a", "out_b")
    names = [n for n in slices if n in call.names("fV")]
    rows = max(len(arguments[n]) for n in names)
    widths = [arguments[n][0].numel() for n in names]
    fused = torch.zeros(rows, sum(widths), dtype=torch.float16, device=device)
    for argument, part in zip(names, fused.split(widths, dim=1), strict=True):
        dense = arguments[argument]
        arguments[argument] = part[: len(dense)].view(dense.shape).copy_(dense)
    for result, wanted in zip(call.run(arguments), call.results(device), strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("name", sorted({function_of(name) for name in CALLS} | {"cos_sin_cache"}))
def test_a_wrong_argument_count_is_refused(name):
    q = normal(np.random.default_rng(0), (1, 1, 8), "float32")
    with pytest.raises(TypeError, match=rf"ropewalk\.{name}: got 2 arguments, expected \d+"):
        ropewalk._library.function(name)(q, q)
