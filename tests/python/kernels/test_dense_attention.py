"""dense_attention against float64."""

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import FLOAT_TYPES, assert_same_bits, normal, rounded, to_numpy, to_torch
from layer_calls import Guarded, function, place

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)
both_layouts = pytest.mark.parametrize("heads_first", [False, True])

# Batch, queries, keys, query heads, KV heads, D, Dv.
SHAPES = {
    "vit": (2, 197, 197, 3, 3, 64, 64),
    "one-query": (3, 1, 700, 8, 2, 128, 128),
    "few-queries": (2, 3, 45, 4, 2, 32, 32),
    "cross": (2, 20, 1100, 2, 1, 80, 80),
    "more-queries": (1, 70, 33, 6, 2, 24, 8),
    "one-key": (2, 5, 1, 1, 1, 8, 8),
}


def make(shape, dtype):
    """q, k and v as [B, S, H, D]."""
    batch, queries, keys, heads, kv_heads, dim, v_dim = shape
    rng = np.random.default_rng(shape)
    sizes = [(queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim)]
    return [normal(rng, (batch, *size), dtype) for size in sizes]


def attend(device, q, k, v, bias=None, heads_first=False, causal=False, sm_scale=None):
    def arrange(x):
        return x.swapaxes(1, 2) if heads_first else x

    out = Guarded.output((*arrange(q).shape[:3], v.shape[3]), q.dtype.name, device)
    inputs = [place(arrange(x), device) for x in (q, k, v)]
    bias = None if bias is None else to_torch(bias, device)
    function("dense_attention")(
        *inputs, bias, heads_first, causal, sm_scale, *[None] * 3, out.tensor
    )
    return arrange(out.read())


def assert_right(out, q, k, v, bias=None, **options):
    if bias is not None:
        bias = np.broadcast_to(
            reference.additive(bias), (len(q), q.shape[2], q.shape[1], k.shape[1])
        )
    expected = reference.concatenate(
        reference.attention(
            q[i], k[i], v[i], bias=None if bias is None else bias[i], **{"causal": False} | options
        )
        for i in range(len(q))
    )
    reference.assert_attention_close(out.reshape(-1, *out.shape[2:]), expected, q.dtype.name)


def check(device, q, k, v, bias=None, heads_first=False, **options):
    out = attend(device, q, k, v, bias, heads_first, **options)
    assert_right(out, q, k, v, bias, **options)
    return out


@every_type
@both_layouts
@pytest.mark.parametrize("name", SHAPES)
def test_without_a_bias(device, dtype, heads_first, name):
    q, k, v = make(SHAPES[name], dtype)
    check(device, q, k, v, None, heads_first)
    check(device, q, k, v, None, heads_first, causal=True, sm_scale=0.3)


@every_type
@both_layouts
@pytest.mark.parametrize("name", SHAPES)
def test_a_bias_broadcasts(device, dtype, heads_first, name):
    batch, queries, keys, heads = SHAPES[name][:4]
    q, k, v = make(SHAPES[name], dtype)
    rng = np.random.default_rng(0)
    for bias, options in [
        (normal(rng, (batch, heads, queries, keys), dtype), {}),
        (normal(rng, (heads, 1, keys), "float32"), {"causal": True, "sm_scale": -0.11}),
        (normal(rng, (queries, keys), dtype), {"sm_scale": 0.0}),
        (rng.random((batch, 1, 1, keys)) < 0.7, {}),
        (rng.random((batch, 1, queries, keys)) < 0.3, {"causal": True}),
        (rng.random((queries, 1)) < 0.5, {}),
    ]:
        check(device, q, k, v, bias, heads_first, **options)


@every_type
@pytest.mark.parametrize("queries", [2, 50])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e30])
def test_padding_masks(device, dtype, queries, hidden):
    """A row with nothing to see is 0 under -inf, and otherwise the mean of V, as in PyTorch."""
    q, k, v = make((4, queries, 1200, 2, 2, 64, 64), dtype)
    keys = np.arange(1200)
    seen = np.array([keys < 3, keys >= 1100, keys >= 0, keys < 0])[:, None, None]
    out = check(device, q, k, v, rounded(np.where(seen, 0, hidden), "float32"))
    assert out[3].any() == np.isfinite(hidden)


@pytest.mark.sanitize
@both_layouts
def test_tiny(device, heads_first):
    rng = np.random.default_rng(1)
    for queries, dtype in [(2, "float16"), (35, "bfloat16"), (3, "float32")]:
        q, k, v = make((2, queries, 21, 2, 1, 64, 64), dtype)
        for bias in (None, normal(rng, (queries, 21), dtype), rng.random((2, 1, 1, 21)) < 0.5):
            check(device, q, k, v, bias, heads_first)


@both_layouts
def test_views_of_a_longer_fused_tensor(device, heads_first):
    fused = normal(np.random.default_rng(2), (3, 40, 6, 16), "float16")
    bias = normal(np.random.default_rng(3), (3, 2, 30, 33), "float16")
    for tokens in (40, 30):
        qkv = to_torch(fused, device)[:, :tokens].chunk(3, 2)
        out = qkv[0].new_empty(qkv[0].shape)
        mask = None if tokens == 40 else to_torch(bias, device)[..., 1:31]
        q, k, v, target = (x.transpose(1, 2) if heads_first else x for x in (*qkv, out))
        function("dense_attention")(q, k, v, mask, heads_first, False, None, *[None] * 3, target)
        mask = None if mask is None else to_numpy(mask)
        assert_right(to_numpy(out), *np.split(fused[:, :tokens], 3, 2), mask)


def test_more_sequences_than_one_launch_takes(device):
    batch = 2**20 + 2
    q, k, v = (
        to_torch(x, device).expand(batch, -1, -1, -1)
        for x in make((1, 1, 3, 1, 1, 8, 8), "float16")
    )
    numbers = torch.arange(batch, device=device)
    options = {"kv_lens": numbers % 3 + 1, "alibi_slopes": (numbers % 3.0)[:, None]}
    options["bias"] = (numbers[:, None, None, None] + torch.arange(3, device=device)) % 3.0
    options["spans"] = numbers.new_zeros(batch, 1, 2)
    out = ropewalk.dense_attention(q, k, v, heads_first=False, **options)
    assert_same_bits(out[-3:], out[:3])
    assert_same_bits(out[0], v[0, :1])


@pytest.mark.parametrize(
    ("dtype", "dim", "heads"),
    [
        ("float16", 64, (4, 2)),
        ("bfloat16", 128, (3, 1)),
        ("float16", 512, (2, 2)),
        ("float32", 8, (2, 1)),
    ],
)
@pytest.mark.parametrize("layout", ["BHSD", "BSHD", "SBHD"])
@pytest.mark.parametrize("biased", [False, True])
def test_padding_on_either_side(device, dtype, dim, heads, layout, biased):
    """The padding holds NaN. Spans and the bias count slots, and the other masks count keys."""
    q_lens, kv_starts, kv_lens = np.array(
        [[150, 1, 70, 0, 5, 150], [0, 17, 131, 3, 9, 200], [333, 300, 207, 9, 9, 333]]
    )
    q, k, v = make((6, 150, 333, *heads, dim, dim), dtype)
    slots, spans = np.arange(333), np.array([[[140, 260]]] * 6)
    padding = (slots < kv_starts[:, None]) | (slots >= kv_lens[:, None])
    k[padding] = v[padding] = q[np.arange(150) >= q_lens[:, None]] = np.nan
    bias, slopes = (
        normal(np.random.default_rng(0), (6, 1, 150, 333), dtype),
        np.float32([0.1, 0, 0.02, 1])[: heads[0]],
    )
    tensors = {"q_lens": q_lens, "kv_starts": kv_starts, "kv_lens": kv_lens, "spans": spans}
    tensors |= {"bias": bias, "alibi_slopes": slopes} if biased else {}

    def laid_out(x):
        stored = to_torch(np.einsum(f"BSHD->{layout}", x), device)
        return torch.einsum(f"{layout}->BHSD", stored)

    out = laid_out(np.full_like(q, 7))
    _, lse = ropewalk.dense_attention(
        *map(laid_out, (q, k, v)),
        **{name: to_torch(x, device) for name, x in tensors.items()},
        chunk=256,
        out=out,
        return_lse=True,
    )
    out, lse = out.transpose(1, 2), lse.transpose(1, 2)
    for i, (rows, start, end) in enumerate(zip(q_lens, kv_starts, kv_lens, strict=True)):
        both = reference.alibi(slopes, rows, end - start) + reference.additive(
            bias[i, :, :rows, start:end]
        )
        expected = reference.attention(
            q[i, :rows],
            k[i, start:end],
            v[i, start:end],
            mask=reference.visible_keys(rows, end - start, chunk=256, spans=spans[i] - start),
            bias=both if biased else None,
        )
        reference.assert_attention_close(out[i, :rows], expected, dtype, lse=lse[i, :rows])
        assert (out[i, rows:] == 7).all()


def test_a_long_batch_with_heads_first(device):
    """Long enough for a cluster on Hopper, and with the options that only Python's form names."""
    q, k, v = make((2, 600, 600, 2, 1, 128, 128), "bfloat16")
    options = {"window": 300, "soft_cap": 5.0, "sinks": np.float32([1, 3])}
    inputs = [to_torch(x.swapaxes(1, 2), device) for x in (q, k, v)]
    out = ropewalk.dense_attention(
        *inputs, **options | {"sinks": to_torch(options["sinks"], device)}
    )
    assert_right(to_numpy(out.transpose(1, 2)), q, k, v, causal=True, **options)


def test_a_batch_with_more_heads_than_one_sequence_may_have(device):
    q, k, v = make((70, 2, 3, 64, 32, 8, 8), "float16")
    check(device, q, k, v, normal(np.random.default_rng(4), (70, 64, 1, 3), "float16"), True)


@both_layouts
@pytest.mark.parametrize("name", ["vit", "one-query"])
def test_a_sequence_has_the_same_bits_alone(device, heads_first, name):
    q, k, v = make(SHAPES[name], "bfloat16")
    for bias in (None, np.random.default_rng(5).random((len(q), 1, 1, k.shape[1])) < 0.5):
        together = attend(device, q, k, v, bias, heads_first)
        bias = None if bias is None else bias[1:2]
        assert_same_bits(attend(device, q[1:2], k[1:2], v[1:2], bias, heads_first), together[1:2])


def test_empty_tensors(device):
    for shape in [(0, 2, 2), (2, 0, 2), (2, 2, 0)]:
        assert not attend(device, *make((*shape, 2, 2, 8, 8), "float16")).any()


@pytest.mark.cuda
def test_in_a_graph():
    q, k, v = make((5, 900, 900, 1, 1, 64, 64), "float16")
    bias = np.arange(900)[None] < 500
    inputs = [to_torch(x, "cuda") for x in (q, k, v, bias)]
    out, graph = torch.zeros_like(inputs[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function("dense_attention")(*inputs, False, False, None, *[None] * 3, out)
    graph.replay()
    assert_right(to_numpy(out), q, k, v, bias)


def test_refusals():
    q, k, v = make((2, 3, 5, 4, 2, 8, 8), "float16")
    with pytest.raises(
        ValueError, match=r"bias has size 2 in dimension 0, expected 1 or 4 .*heads"
    ):
        attend("cpu", q, k, v, np.zeros((2, 3, 5), bool))
    with pytest.raises(TypeError, match=r"bias has dtype int8, expected float16 .*float32 or bool"):
        attend("cpu", q, k, v, np.zeros((3, 5), np.int8))
    with pytest.raises(ValueError, match="q has 3 heads, expected a multiple of the 2"):
        attend("cpu", q[:, :, :3], k, v)


@pytest.mark.cuda
@pytest.mark.parametrize("keys", [8192, 32768])
def test_long_keys_have_the_same_bits_in_any_batch(keys):
    torch.manual_seed(0)
    q = torch.randn(4, 8, 1, 256, dtype=torch.float16, device="cuda")
    k, v = torch.randn(2, 4, 2, keys, 256, dtype=torch.float16, device="cuda")
    together, alone = torch.empty_like(q), torch.empty_like(q[:1])
    function("dense_attention")(q, k, v, None, True, False, None, *[None] * 3, together)
    function("dense_attention")(q[:1], k[:1], v[:1], None, True, False, None, *[None] * 3, alone)
    assert torch.equal(together[:1], alone)
