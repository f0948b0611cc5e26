"""`append_paged_kv` and `merge_states`."""

import numpy as np
import pytest

import reference
import ropewalk
from arrays import FLOAT_TYPES, FP8, assert_same_bits, indptr, normal, rounded, to_numpy, to_torch
from attention_batch import MARKER, Batch, Case, page_table, slots_of

every_dtype = pytest.mark.parametrize("dtype", FLOAT_TYPES)


def check_append(device, layout, dtype, page_size=16, dims=(64, 64), fp8=False):
    new, lengths = np.array([1, 0, 40, 5, 0, 16]), np.array([33, 9, 40, 50, 0, 32])
    *table, num_pages = page_table(lengths, page_size, 0)
    is_new = np.concatenate([np.arange(n) >= n - t for t, n in zip(new, lengths, strict=True)])
    slots = slots_of(lengths, page_size, *table[:2])[is_new]
    heads, stored = 1 if layout == "mla" else 3, FP8 if fp8 else dtype
    rng = np.random.default_rng(0)
    k, v = (normal(rng, (new.sum(), heads, dim), dtype) for dim in dims)
    scales = {"k_scale": 0.004, "v_scale": 0.5} if fp8 else {}  # some keys saturate

    def pools(*tokens):
        """The layout's tensors, marked, with `tokens` in their slots."""
        halves = [rounded(np.full((num_pages * page_size, heads, d), MARKER), stored) for d in dims]
        for half, values, name in zip(halves, tokens, ("k_scale", "v_scale"), strict=False):
            scaled = values.astype(np.float32) / np.float32(scales.get(name, 1))
            half[slots] = rounded(scaled, stored)
        halves = [half.reshape(num_pages, page_size, heads, -1) for half in halves]
        if layout == "pair":
            return [to_torch(half, device).transpose(1, 2) for half in halves]
        whole = halves[0][:, :, 0] if layout == "mla" else np.stack(halves, 1).swapaxes(2, 3)
        return [to_torch(whole, device)]

    pages, expected = pools(), pools(k, v)
    tokens = to_torch(k, device), to_torch(v, device)
    if layout == "mla":
        tokens = tokens[0][:, 0], None
        scales.pop("v_scale", None)
    starts, *table = (to_torch(x, device) for x in (indptr(new), *table))
    given = pages if layout == "pair" else pages[0]
    assert ropewalk.append_paged_kv(*tokens, starts, given, *table, **scales) is None
    for result, wanted in zip(pages, expected, strict=True):
        assert_same_bits(result, wanted, "the pages")


@every_dtype
@pytest.mark.parametrize("layout", ["paged", "pair", "mla"])
@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
def test_append_writes_its_slots_and_no_others(device, dtype, layout, page_size):
    check_append(device, layout, dtype, page_size, (576, 576) if layout == "mla" else (72, 72))


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:])
@pytest.mark.parametrize("layout", ["paged", "pair"])
def test_append_to_fp8(device, dtype, layout):
    check_append(device, layout, dtype, fp8=True)


@pytest.mark.parametrize("fp8", [False, True])
def test_append_narrower_values(device, fp8):
    check_append(device, "pair", "bfloat16", dims=(192, 128), fp8=fp8)


@pytest.mark.parametrize("stored", ["float16", FP8])
def test_attention_reads_what_the_fused_rope_wrote(device, stored):
    rng, size, tokens = np.random.default_rng(0), 4, 45
    q, k, v = (to_torch(normal(rng, (tokens, h, 64), "float16"), device) for h in (4, 2, 2))
    *table, num_pages = page_table([tokens], size, 0)
    slots = to_torch(slots_of([tokens], size, *table[:2]), device)
    empty = np.full((num_pages * size, 2 * 64), np.nan)
    buffers = [to_torch(empty, device, stored) for _ in range(2)]
    scales = (0.03, 0.02) if stored == FP8 else (1.0, 1.0)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(
        to_torch(np.arange(tokens), device),
        q,
        k,
        64,
        to_torch(ropewalk.cos_sin_cache(64, tokens), device),
        fused_set_kv_buffer_arg=ropewalk.FusedSetKVBufferArg(v, *buffers, *scales, slots),
    )
    pages = [buffer.view(num_pages, size, 2, 64).transpose(1, 2) for buffer in buffers]
    starts, *table = (to_torch(x, device) for x in (indptr([tokens]), *table))
    out = ropewalk.paged_attention(q, starts, pages, *table, k_scale=scales[0], v_scale=scales[1])
    kept = [
        rounded(to_numpy(x).astype(np.float32) / np.float32(scale), stored).astype(float) * scale
        for x, scale in zip((k, v), scales, strict=True)
    ]
    reference.assert_attention_close(out, reference.attention(to_numpy(q), *kept), "float16")


def check_merge(device, dtype, shape, target=None, empty=-np.inf):
    rng = np.random.default_rng(0)
    a, b = normal(rng, shape, dtype), normal(rng, shape, dtype)
    lse_a, lse_b = 4 * normal(rng, (2, *shape[:2]), "float32")
    lse_a[0], lse_b[0] = -1e5, -1e5 + 1
    lse_a[1], lse_b[1] = 3e4, -3e4
    # Empty on one side, on the other, and on both. An empty side's values must not be used.
    lse_a[[2, 4]], a[[2, 4]] = empty, np.nan
    lse_b[[3, 4]], b[[3, 4]] = empty, np.inf
    tensors = [to_torch(x, device) for x in (a, lse_a, b, lse_b)]
    out, lse = ropewalk.merge_states(*tensors, out=None if target is None else tensors[target])
    assert target is None or out is tensors[target]
    lse_a[[2, 4]] = lse_b[[3, 4]] = -np.inf
    reference.assert_attention_close(out, reference.merge(a, lse_a, b, lse_b), dtype, lse=lse)
    assert_same_bits(out[2:4], np.stack([b[2], a[3]]), "a side merged with an empty one")


@every_dtype
@pytest.mark.parametrize("shape", [(5, 1, 8), (300, 7, 72), (6, 32, 128), (5, 16, 512), (5, 2, 3)])
@pytest.mark.parametrize("target", [None, 0, 2], ids=["new", "into-a", "into-b"])
def test_merge(device, dtype, shape, target):
    check_merge(device, dtype, shape, target)


@every_dtype
def test_flash_attentions_mark_of_an_empty_side(device, dtype):
    check_merge(device, dtype, (20, 3, 72), empty=np.inf)


@every_dtype
def test_merged_halves_equal_the_whole(device, dtype):
    case = Case(((1, 300), (50, 90), (2, 1), (1, 0)), "ragged", dtype, causal=False)
    whole = Batch(case, device)
    states = []
    for keys in (np.s_[:70], np.s_[70:]):
        half = [s._replace(k=s.k[keys], v=s.v[keys]) for s in whole.sequences]
        states += Batch(case, device, half).run()
    out, lse = ropewalk.merge_states(*states)
    expected = reference.concatenate(reference.attention(*s, causal=False) for s in whole.sequences)
    reference.assert_attention_close(out, expected, dtype, lse=lse, roundings=2)


@pytest.mark.sanitize
def test_tiny(device):
    check_append(device, "paged", "float16", page_size=3)
    check_append(device, "pair", "bfloat16", fp8=True)
    check_merge(device, "float16", (5, 3, 72), target=0)
    check_merge(device, "float32", (5, 2, 3))
