"""Offsets past 32 bits, the sizes that the limits promise, and refusal beyond the limits."""

import mmap

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import assert_same_bits, normal, to_float64, to_numpy, to_torch
from attention_batch import Batch, Case, expected_for
from sample_calls import CALLS

MAP_NORESERVE = 0x4000
ELEMENTS = 2**32 + 2**25


@pytest.fixture
def huge(device):
    """8 GiB of float16. On the CPU only the parts that are touched take memory."""
    if device == "cpu":
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        yield torch.frombuffer(mmap.mmap(-1, 2 * ELEMENTS, flags), dtype=torch.float16)
        return
    if torch.cuda.mem_get_info()[1] < 10 << 30:
        pytest.skip("needs a GPU with 10 GiB")
    memory = torch.empty(ELEMENTS, dtype=torch.float16, device=device)
    yield memory
    memory.untyped_storage().resize_(0)  # pytest keeps the tensor, and other workers need the room
    torch.cuda.empty_cache()


def test_far_pages_give_the_bits_of_page_0(device, huge):
    rng = np.random.default_rng(0)
    q, k, v = (to_torch(normal(rng, (16, heads, 128), "float16"), device) for heads in (16, 4, 4))
    pool = huge.view(-1, 2, 4, 16, 128)
    latent_pool = huge.view(-1, 128, 128)
    assert pool.stride(0) == latent_pool.stride(0) == 16384

    def results(page):
        starts, one_row = to_torch([0, 16], device, "int32"), to_torch([0, 1], device, "int32")
        table = one_row, to_torch([page], device, "int32"), starts[1:]
        pool[page] = np.nan
        ropewalk.append_paged_kv(k, v, starts, pool, *table)
        found = [pool[page].clone()]
        for rows in (starts, one_row):
            queries = q[: rows[1]]
            found.append(ropewalk.paged_attention(queries, rows, pool, *table))
            found.append(ropewalk.paged_attention(queries, rows, pool.unbind(1), *table))
            found.append(ropewalk.mla_attention(queries, rows, latent_pool, *table, v_head_dim=64))
        pool[page] = np.nan
        return found

    near = results(0)
    assert_same_bits(near[0], torch.stack([k, v]).transpose(1, 2))
    reference.assert_attention_close(
        near[1], reference.attention(*map(to_numpy, (q, k, v))), "float16"
    )
    for page in (131072, 262144):
        for result, wanted in zip(results(page), near, strict=True):
            assert_same_bits(result, wanted, f"on page {page}, the result")


@pytest.mark.parametrize("page", [131072, 262144])
def test_the_caches_slots_reach_far_pages(device, huge, page):
    rng, slot = np.random.default_rng(0), ropewalk._library.function
    q, k, v = (to_torch(normal(rng, (16, heads, 128), "float16"), device) for heads in (16, 4, 4))
    pool, kv = huge.view(-1, 2, 4, 16, 128), torch.stack([k, v])
    pool[page : page + 3] = pool[:3] = np.nan  # where an offset that wraps would land
    slots, one = torch.arange(16, dtype=torch.int32, device=device), to_torch([0, 1], device)

    slot("append")(pool, k, v, 16 * page + slots)
    slot("copy_page")(pool, page, page + 1, 16)
    slot("compact")(pool, 16 * one, torch.stack([slots, slots + 16]) + 16 * (page + 1), 1)
    assert_same_bits(pool[page + 2], kv.transpose(1, 2))
    gathered = torch.empty_like(kv)
    slot("debug_get_kv")(pool, 16 * (page + 2) + slots, gathered[:1], gathered[1:], 0)
    assert_same_bits(gathered, kv)

    out, lse = torch.empty_like(q[:1]), q.new_empty(1, 16, dtype=torch.float32)
    table = one, one[1:] * page, one[1:] * 16, one[:1], one[1:] * 15
    slot("decode")(q[:1], pool, *table, out, lse, 0, 1.0, 1e4, 128**-0.5)
    expected = reference.attention(*map(to_numpy, (q[:1], k, v)))
    reference.assert_attention_close(out, expected, "float16")


def test_every_tensor_may_span_more_than_32_bits(device, huge):
    """Spreads the rows of one tensor at a time over the whole 8 GiB."""
    for name, call in CALLS.items():
        expected = call.results(device)
        for argument in set(call.names("fV")) - {"sinks", "q_weight", "k_weight"}:  # one row
            arguments = call.on(device)
            dense = arguments[argument]
            memory = huge.view(dense.dtype)
            stride = (len(memory) - dense[0].numel()) // (len(dense) - 1) // 64 * 64
            spread = memory.as_strided(dense.shape, (stride, *dense.stride()[1:]))
            for row, values in zip(spread, dense, strict=True):
                row.copy_(values)
            results = call.run(arguments | {argument: spread})
            for result, wanted in zip(results, expected, strict=True):
                if result is spread:
                    result = torch.stack([row.view(torch.uint8) for row in spread]).view(
                        dense.dtype
                    )
                assert_same_bits(result, wanted, f"{name} with a spread {argument}")


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_dense_tensors_past_2_to_the_31(device, huge):
    tokens, chunk = 2**19 + 128, 64
    q, out = huge[: 2 * tokens * 4096].view(2, tokens, 32, 128)
    rng = np.random.default_rng(0)
    first = to_torch(normal(rng, (chunk, 32, 128), "float16"), device)
    q.view(-1, chunk, 32, 128).copy_(first)
    k = q[:, :1].clone()
    starts = torch.arange(0, tokens + 1, chunk, device=device)
    ropewalk.apply_rope_inplace(q, k, starts, starts[1:] * 0)
    _, lse = ropewalk.ragged_attention(q, k, k, starts, starts, out=out, return_lse=True)
    ropewalk.merge_states(out, lse, out, lse, out=out)
    expected = reference.rope(to_numpy(first), np.arange(chunk))
    reference.assert_rope_close(q[-chunk:], expected, "float16")
    expected = reference.attention(*(to_numpy(x[-chunk:]) for x in (q, k, k)))
    reference.assert_attention_close(out[-chunk:], expected, "float16")
    assert_same_bits(out[-chunk:], out[:chunk])


@pytest.mark.parametrize("layout", ["ragged", "paged"])
def test_a_million_keys(device, layout):
    case = Case(((1, 2**20 + 5),), layout, heads=(2, 1), dim=8)
    batch = Batch(case, device)
    batch.check(*batch.run())

    windowed = case.but(lengths=((40, 2**20 + 5),), window=300)
    batch = Batch(windowed, device)
    [(q, k, v)] = batch.sequences
    expected = expected_for(windowed, [(q, k[-400:], v[-400:])])
    reference.assert_attention_close(batch.run()[0], expected, "float16")


@pytest.mark.parametrize("heads", [2, 20], ids=["few-rows", "many-rows"])
def test_65536_sequences(device, heads):
    count = 65536
    values = np.random.default_rng(0).integers(-8, 8, (count, 2, 1, 8))
    q = torch.zeros(2 * count, heads, 8, dtype=torch.float16, device=device)
    pages = to_torch(np.stack([values, values], 1).swapaxes(2, 3), device, "float16")
    v = to_torch(values.reshape(-1, 1, 8), device, "float16")
    counting = torch.arange(count + 1, device=device)
    table = counting, counting[:-1], torch.full((count,), 2, device=device)
    means = np.stack([values[:, 0], values.mean(1)], 1).reshape(-1, 1, 8)
    for out in (
        ropewalk.ragged_attention(q, v, v, 2 * counting, 2 * counting),
        ropewalk.paged_attention(q, 2 * counting, pages, *table),
    ):
        assert (out == out[:, :1]).all()
        np.testing.assert_array_equal(to_float64(out[:, :1]), means)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"sequences": 2**20 + 1}, "sequences is 1048577, expected at most the limit of 1048576"),
        ({"heads": 4097}, "heads Hq is 4097, expected at most the limit of 4096"),
        ({"page_size": 2**24 + 1}, "page size is 16777217, expected at most the limit of 16777216"),
        ({"pages": 2**30 + 1}, "pages has shape .* limit of 1073741824"),
        ({"dim": 584}, "head size D is 584, expected a multiple of 8 up to 576"),
        ({"dim": 520}, "head size Dv is 520, expected a multiple of 8 up to 512"),
        ({"dim": 12}, "head size D is 12, expected a multiple of 8 up to 576"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(device, sizes, message):
    def attend(sequences=1, heads=1, page_size=1, pages=1, dim=8):
        q = torch.zeros(1, heads, dim, device=device)
        pool = torch.zeros(2, 1, 1, dim, device=device).expand(pages, 2, 1, page_size, dim)
        zeros = torch.zeros(1, dtype=torch.int32, device=device).expand(sequences + 1)
        ropewalk.paged_attention(q, zeros, pool, zeros, zeros, zeros[1:])

    with pytest.raises(ValueError, match=f"ropewalk.paged_attention: .*{message}"):
        attend(**sizes)


def test_too_many_tokens_are_refused_though_their_output_cannot_be_allocated(device):
    one = torch.zeros(1, 4096, 256, device=device)
    many, indptr = one.expand(2**29, -1, -1), torch.tensor([0, 1], device=device)
    with pytest.raises(ValueError, match="limit of 1073741824"):
        ropewalk.ragged_attention(many, one, one, indptr, indptr)
    with pytest.raises(ValueError, match="limit of 1073741824"):
        ropewalk.apply_rope(many, many, indptr, indptr[:1])


def test_a_sequence_beyond_the_limit_is_refused(device, monkeypatch):
    monkeypatch.setenv("ROPEWALK_CHECK", "1")
    q = torch.zeros(1, 1, 8, device=device)
    keys = q.expand(2**26 + 1, 1, 8)
    starts = to_torch([[0, 1], [0, len(keys)]], device)
    with pytest.raises(ValueError, match="limit of 67108864 tokens"):
        ropewalk.ragged_attention(q, keys, keys, *starts)
