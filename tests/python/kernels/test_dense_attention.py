"""ropewalk.dense_attention against float64."""

import numpy as np
import pytest
import torch

import reference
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
    function("dense_attention")(*inputs, bias, heads_first, causal, sm_scale, out.tensor)
    return arrange(out.read())


def assert_right(out, q, k, v, bias=None, **options):
    if bias is not None:
        bias = np.where(bias, 0, -np.inf) if bias.dtype == bool else bias.astype(np.float64)
        bias = np.broadcast_to(bias, (len(q), q.shape[2], q.shape[1], k.shape[1]))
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
        function("dense_attention")(q, k, v, mask, heads_first, False, None, target)
        mask = None if mask is None else to_numpy(mask)
        assert_right(to_numpy(out), *np.split(fused[:, :tokens], 3, 2), mask)


def test_more_heads_in_a_batch_than_one_launch_takes(device):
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
        function("dense_attention")(*inputs, False, False, None, out)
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
    function("dense_attention")(q, k, v, None, True, False, None, together)
    function("dense_attention")(q[:1], k[:1], v[:1], None, True, False, None, alone)
    assert torch.equal(together[:1], alone)
