"""ropewalk.flash_attn against FlashAttention's documented formulas in float64."""

import itertools

import numpy as np
import pytest
import torch

from arrays import to_float64
from ropewalk.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (3, 2)},
    {"window_size": (-1, 2)},
    {"window_size": (0, -1)},
    {"window_size": (4, 0), "softmax_scale": 0.3},
    {"causal": True, "window_size": (5, 7), "softcap": 2.0},
    {"alibi_slopes": (4,)},
    {"causal": True, "alibi_slopes": (3, 4)},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


@pytest.fixture
def draw(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, torch.float16)


def ints(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def with_slopes(options, draw):
    shape = options.get("alibi_slopes")
    return options | ({"alibi_slopes": draw(*shape).float().abs()} if shape else {})


def expected(q, k, v, sequence, causal=False, window_size=(-1, -1), **options):
    """One sequence's `[rows, heads, features]` and its LSE, `[heads, rows]`."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) * options.get("softmax_scale", q.shape[2] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    ahead = np.arange(len(k)) - (np.arange(len(q))[:, None] + len(k) - len(q))
    if (slopes := options.get("alibi_slopes")) is not None:
        scores -= to_float64(slopes.expand(3, -1)[sequence])[:, None, None] * abs(ahead)
    left, right = (np.inf if side < 0 else side for side in window_size)
    weights = np.exp(scores) * ((-left <= ahead) & (ahead <= (0 if causal else right)))
    total = weights.sum(axis=2)
    out = np.einsum("hij,jhd->ihd", weights / np.maximum(total, 1e-300)[..., None], v)
    return out, np.log(np.where(total > 0, total, np.inf))


def assert_attends(out, lse, q, k, v, sequence, options):
    q, k, v = map(to_float64, (q, k, v))
    right_out, right_lse = expected(q, k, v, sequence, **options)
    np.testing.assert_allclose(to_float64(out), right_out, rtol=0, atol=4e-3)
    np.testing.assert_allclose(to_float64(lse), right_lse, rtol=0, atol=4e-3)


@every_option
@pytest.mark.parametrize(("rows", "keys", "width"), [(9, 70, 64), (20, 7, 20)])
def test_a_batch(options, rows, keys, width, draw):
    q, (k, v) = draw(3, rows, 4, width), draw(3, keys, 2, 2, width).unbind(2)
    options = with_slopes(options, draw)
    out, lse, _ = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert torch.equal(flash_attn_func(q, k, v, **options), out)
    for b in range(3):
        assert_attends(out[b], lse[b], q[b], k[b], v[b], b, options)


@every_option
@pytest.mark.parametrize("paged", [False, True])
def test_sequences_end_to_end(options, paged, draw):
    rows, keys, table = [0, 5, 6, 46], [0, 30, 30, 70], [[4, 1, -1], [-1, -1, -1], [0, 5, 2]]
    q, caches, options = draw(46, 4, 64), draw(2, 6, 16, 2, 64), with_slopes(options, draw)
    own = [caches[:, table[b]].flatten(1, 2)[:, : keys[b + 1] - keys[b]] for b in range(3)]
    out, lse, _ = flash_attn_varlen_func(
        q,
        *(caches if paged else torch.cat(own, dim=1)),
        *(ints(rows, q), ints(keys, q), 40, 40),
        return_attn_probs=True,
        block_table=ints(table, q) if paged else None,
        **options,
    )
    for b, (start, end) in enumerate(itertools.pairwise(rows)):
        assert_attends(out[start:end], lse[:, start:end], q[start:end], *own[b], b, options)


def rotated(x, cos, sin, interleaved):
    pairs, result = cos.shape[1], to_float64(x)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turns = to_float64(cos) + 1j * to_float64(sin)
    turned = (result[..., first] + 1j * result[..., second]) * turns[:, None]
    result[..., first], result[..., second] = turned.real, turned.imag
    return torch.from_numpy(result).to(x)


@every_option
@pytest.mark.parametrize("layout", ["rows", "batch_idx", "leftpad", "pages"])
@pytest.mark.parametrize(
    ("rows", "new", "interleaved"),
    [(1, 0, None), (1, 1, True), (5, 5, False), (4, 2, None), (2, 3, True)],
)
def test_a_cache(options, layout, rows, new, interleaved, draw):
    q, options, lengths = draw(3, rows, 4, 64), with_slopes(options, draw), [27, 3, 14]
    starts = [2, 3, 0] if layout == "leftpad" else [0] * 3
    table = {"pages": [[4, 1], [3, 6], [0, 5]], "batch_idx": [[4], [0], [2]]}.get(layout)
    caches = draw(2, 3 if layout == "leftpad" else 7, 16 if layout == "pages" else 32, 2, 64)
    arguments = {
        "pages": {"block_table": table},
        "batch_idx": {"cache_batch_idx": [4, 0, 2]},
        "leftpad": {"cache_leftpad": starts},
    }.get(layout, {})
    arguments = {key: ints(value, q) for key, value in arguments.items()}
    arguments["cache_seqlens"] = ints(lengths, q)
    k, v = draw(2, 3, new, 2, 64)
    angles = draw(32, 16)
    cos, sin = angles.cos(), angles.sin()
    if new:
        arguments |= {"k": k, "v": v}
    if interleaved is not None:
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    after, inputs = caches.clone(), [x.clone() for x in (q, k, arguments["cache_seqlens"])]
    out, lse = flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **arguments, **options)
    assert all(map(torch.equal, inputs, (q, k, arguments["cache_seqlens"])))

    for b, length in enumerate(lengths):
        query, key, pages = q[b], k[b], table[b] if table else [b]
        if interleaved is not None:
            at = slice(length, length + new)
            key = rotated(key, cos[at], sin[at], interleaved)
            advances = options.get("causal") or "window_size" in options
            at = slice(length, length + rows) if advances else [length]
            query = rotated(query, cos[at], sin[at], interleaved)
        own = after[:, pages].flatten(1, 2)
        own[:, length : length + new] = torch.stack([key, v[b]])
        after[:, pages] = own.unflatten(1, (len(pages), -1))
        assert_attends(out[b], lse[b], query, *own[:, starts[b] : length + new], b, options)
    torch.testing.assert_close(caches, after, rtol=1e-3, atol=1e-6)


def test_cache_seqlens_may_be_a_number_or_absent(draw):
    q, (k, v) = draw(3, 2, 4, 64), draw(2, 3, 40, 2, 64)
    for length in (9, None):
        out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)
        assert_attends(out[2], lse[2], q[2], k[2, :length], v[2, :length], 2, {})


def test_refusals_leave_the_cache_alone(draw):
    q, caches, (k, v) = draw(3, 1, 4, 64), draw(2, 3, 8, 2, 64), draw(2, 3, 1, 2, 64)
    before, table = caches.clone(), ints([[0], [1], [2]], q)
    wrong_elements = [
        ({"cache_seqlens": 8}, "cache_seqlens"),
        ({"cache_leftpad": ints([0, 4, 0], q)}, "cache_leftpad"),
        ({"cache_leftpad": ints([0, -1, 0], q), "block_table": table}, "cache_leftpad"),
        ({"cache_batch_idx": ints([0, 1, 3], q)}, "cache_batch_idx"),
        ({"block_table": torch.cat([table + 1, table], 1), "cache_seqlens": 9}, "block_table"),
        ({"rotary_cos": draw(2, 16), "rotary_sin": draw(2, 16)}, "rotary_cos"),
    ]
    for changes, named in [
        ({"v": None}, "v is None"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"rotary_cos": draw(8, 16)}, "rotary_sin is None"),
        ({"block_table": table, "cache_batch_idx": table[:, 0]}, "exclude each other"),
        ({"alibi_slopes": draw(5).float()}, "alibi_slopes"),
        ({"q": q[0]}, "q has shape"),
        ({"q": q[:, :, :3]}, "heads"),
        ({"k_cache": caches[0, :2], "v_cache": caches[1, :2]}, "k_cache has shape"),
        ({"v_cache": caches[1, :, :4]}, "v_cache has shape"),
        ({"k_cache": caches[0].to(torch.float8_e5m2)}, "k_cache has dtype"),
        ({"k": k[:2], "v": v[:2]}, "k has shape"),
        ({"v": v.float()}, "v has dtype"),
        ({"cache_seqlens": table[:2, 0]}, "cache_seqlens has shape"),
        ({"cache_leftpad": table[:2, 0]}, "cache_leftpad has shape"),
        ({"cache_leftpad": table[:, 0].float()}, "cache_leftpad has dtype"),
        ({"cache_batch_idx": table[:2, 0]}, "cache_batch_idx has shape"),
        ({"block_table": table[:2]}, "block_table has shape"),
        ({"rotary_cos": draw(8, 16), "rotary_sin": draw(8, 8)}, "rotary_sin has shape"),
        ({"rotary_cos": draw(8, 40), "rotary_sin": draw(8, 40)}, "rotary_cos"),
        ({"softmax_scale": np.nan}, "softmax_scale"),
        *(wrong_elements if q.is_cpu else []),
    ]:
        arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v}
        with pytest.raises((TypeError, ValueError), match=f"flash_attn_with_kvcache: .*{named}"):
            flash_attn_with_kvcache(**arguments | {"cache_seqlens": 2} | changes)
    assert torch.equal(caches, before)
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_func(q, k, v, 0.1)


@pytest.mark.parametrize("paged_with_rope", [False, True])
def test_it_compiles_whole(paged_with_rope, draw):
    q, caches, (k, v) = draw(3, 1, 4, 64), draw(2, 3, 8, 2, 64), draw(2, 3, 1, 2, 64)
    compiled = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)
    more = {"cache_seqlens": ints([2, 0, 7], q)}
    if paged_with_rope:
        more |= {"rotary_cos": draw(8, 16), "rotary_sin": draw(8, 16)}
        more["block_table"] = ints([[2], [0], [1]], q)
    out = compiled(q, *[x.clone() for x in caches], k, v, **more)
    assert torch.equal(out, flash_attn_with_kvcache(q, *caches, k, v, **more))


@pytest.mark.cuda
def test_a_graph_follows_lengths_and_block_tables():
    q, k, v = (torch.randn(2, 1, heads, 64, device="cuda").half() for heads in (4, 2, 2))
    caches = torch.randn(2, 4, 256, 2, 64, device="cuda").half()
    lengths, table = ints([0, 0], q), ints([[0, -1], [1, -1]], q)

    def step():
        return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    lengths.copy_(ints([300, 17], q))
    table.copy_(ints([[3, 0], [2, -1]], q))
    graph.replay()
    assert torch.equal(out, step())
