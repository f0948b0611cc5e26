"""Each spelling of a layer reaches the kernels that it should, and keeps its meaning.

An expected "@name" is a call of ropewalk's, and any other name an operator that stays with TVM.
"""

import math
import re

import numpy as np
import pytest

relax = pytest.importorskip("tvm.relax", exc_type=Exception, reason="needs TVM's compiler library")

import tvm  # noqa: E402

import relax_programs as programs  # noqa: E402
import ropewalk.relax  # noqa: E402

op, nn = relax.op, relax.op.nn
X, X3, V, W, W2 = ("n", 16), ("b", "n", 16), (16,), (24, 16), (48, 16)
Y, B = ("n", 24), (24,)
HEADS = ("b", 3, "n", 8)


def typed(x):
    return relax.BlockBuilder.current().normalize(x)


def once(x):
    return relax.BlockBuilder.current().emit(x)


def number(value, like):
    return relax.const(value, typed(like).ty.dtype)


def wide(x):
    return once(op.astype(x, "float32"))


def linear(x, w, **options):
    return once(op.matmul(x, op.permute_dims(w), **options))


def plus(x, value):
    return op.add(x, number(value, x))


def times(x, value):
    return op.multiply(x, number(value, x))


def rms(x, w):
    return once(nn.rms_norm(x, w, -1, 1e-2))


def mean(x, axis=-1, keepdims=True):
    return once(op.mean(x, axis, keepdims))


def llama_norm(x, w):
    h = wide(x)
    h = op.multiply(h, op.rsqrt(plus(mean(op.power(h, number(2, h))), 1e-2)))
    return op.multiply(w, op.astype(h, x.ty.dtype))


def gemma_norm(x, w):
    h = op.divide(wide(x), op.sqrt(plus(times(op.sum(op.square(wide(x)), -1, True), 1 / 16), 0.1)))
    return op.astype(op.multiply(h, plus(wide(w), 1)), x.ty.dtype)


def onnx_layer_norm(x, w, b):
    centred = once(op.subtract(x, mean(x)))
    deviation = op.sqrt(plus(mean(op.multiply(centred, centred)), 1e-2))
    return op.add(op.multiply(op.divide(centred, deviation), w), b)


def variance_norm(x):
    return op.multiply(op.subtract(x, mean(x)), op.rsqrt(plus(op.variance(x, -1, True), 1e-2)))


def erf_gelu(x):
    return times(op.multiply(x, plus(op.erf(op.divide(x, number(2**0.5, x))), 1)), 0.5)


def tanh_gelu(x):
    inner = times(op.add(x, times(op.power(x, number(3, x)), 0.044715)), (2 / math.pi) ** 0.5)
    return op.multiply(times(x, 0.5), plus(op.tanh(inner), 1))


def silu(x, slope=None):
    return op.multiply(x, op.sigmoid(times(x, slope) if slope else x))


def gated_halves(y, gate=0):
    halves = once(op.split(y, 2, -1))
    return op.multiply(nn.silu(halves[gate]), halves[1 - gate])


def gated_slices(y, start=0):
    gate, up = (op.strided_slice(y, [1], [at], [at + 16]) for at in (start, 16))
    return op.multiply(up, nn.gelu_tanh(gate))


def qkv(x, w, q, k, v, bias, axis=2):
    normed = rms(x, w)
    parts = [op.add(linear(normed, q), bias), linear(normed, k), linear(normed, v)]
    return op.concat(
        [op.reshape(once(part), [*x.ty.shape.values[:2], -1, 8]) for part in parts], axis
    )


def normed_heads(x, q, k, v, q_norm, k_norm):
    q, k, v = (once(op.reshape(part, [*x.ty.shape.values[:2], -1, 8])) for part in (q, k, v))
    return op.concat([q_norm(q), k_norm(k), v], 2)


def thirds(x, w):
    parts = once(op.split(linear(x, w), [32, 40], -1))
    return [once(parts[index]) for index in range(3)]


def flip(x):
    rank = typed(x).ty.ndim
    return op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])


def swap(x):
    return op.permute_dims(x, [0, 2, 1, 3])


def attend(q, k, v, mask=lambda scores: scores, axis=-1):
    return op.matmul(nn.softmax(mask(times(op.matmul(q, flip(k)), 0.3)), axis), v)


def fill(hidden, value):
    return lambda scores: op.where(hidden, number(value, scores), scores)


def capped(scores):
    return times(op.tanh(times(scores, 4)), 0.25)


def added_in_view(scores, leading, mask):
    shape = list((scores := once(scores)).ty.shape.values)
    return op.reshape(op.reshape(scores, [*leading, *shape[-2:]]) + mask, shape)


def constant_weight(x):
    values = np.random.default_rng(1).normal(0, 0.5, (16, 24))
    return op.matmul(x, relax.const(values, x.ty.dtype))


def shared(x, w, norm):
    return [linear(normed := rms(x, norm), w), normed]


def mlp(x, v, up, down):
    return once(op.add(x, linear(gated_halves(linear(llama_norm(x, v), up)), down)))


def last_as_in_mlc(x, back=1):
    def last(x):
        batch, tokens, width = x.shape
        return tvm.te.compute((batch, 1, width), lambda b, _, k: x[b, tokens - back, k])

    return relax.BlockBuilder.current().emit_te(last, x)


def last_by_slice(x):
    tokens = x.ty.shape[1]
    return op.strided_slice(x, [1], [tokens - 1], [tokens], assume_inbound=True)


def scale(value):
    return tvm.tirx.FloatImm("float32", value)


# name: (function, the shapes of its arguments, what runs)
TAKEN = {
    "linear": (linear, [X, W], "@linear"),
    "rank 1": (linear, [V, W], "@linear"),
    "rank 4": (linear, [("b", 3, "n", 16), W], "@linear"),
    "symbolic vocabulary": (linear, [X3, ("vocab", 16)], "@linear"),
    "rows regrouped": (
        lambda x, w: op.reshape(linear(x, w), [3, 4, 24]) + op.reshape(x, [3, 4, 24]),
        [(2, 6, 24), (24, 24)],
        "@linear",
    ),
    "one output": (linear, [X, (1, 16)], "@linear"),
    "float32 logits": (lambda x, w: op.astype(linear(x, w), "float32"), [X, W], "@linear"),
    "float32 product": (lambda x, w: linear(x, w, out_dtype="float32"), [X, W], "@linear"),
    "float32 operands": (lambda x, w: linear(wide(x), wide(w)), [X, W], "@linear"),
    "constant [inputs, outputs]": (constant_weight, [X], "@linear"),
    "[inputs, outputs]": (op.matmul, [(40, 16), (16, 24)], "permute_dims @linear"),
    "bias, relu, residual": (
        lambda x, w, b, r: op.add(r, nn.relu(op.add(b, linear(x, w)))),
        [X, W, B, Y],
        "@linear",
    ),
    "two residuals": (
        lambda x, w, v, r: op.add(op.add(r, linear(x, w)), linear(x, v)),
        [X, W, W, Y],
        "@linear @linear",
    ),
    "one row": (
        lambda x, w, v: op.add(x, linear(llama_norm(x, v), w)),
        [(1, 1, 16), (16, 16), V],
        "@linear",
    ),
    "erf": (lambda x, w: erf_gelu(linear(x, w)), [X, W], "@linear"),
    "tanh": (lambda x, w: tanh_gelu(linear(x, w)), [X, W], "@linear"),
    "sigmoid": (lambda x, w: silu(linear(x, w)), [X3, W], "@linear"),
    "gate and up": (
        lambda x, g, u: op.multiply(silu(linear(x, g)), linear(x, u)),
        [X, W, W],
        "@linear",
    ),
    "gate in float32": (
        lambda x, g, u: op.multiply(
            op.astype(nn.gelu(wide(linear(x, g))), x.ty.dtype), linear(x, u)
        ),
        [X, W, W],
        "@linear",
    ),
    "gate first": (lambda x, v, w: gated_halves(linear(rms(x, v), w)), [X3, V, W2], "@linear"),
    "gate second": (
        lambda x, w, b: gated_halves(op.add(linear(x, w), b), gate=1),
        [X, (20, 16), (20,)],
        "@linear",
    ),
    "gate by slices": (lambda x, w: gated_slices(linear(x, w)), [X, (32, 16)], "@linear"),
    "gate alone": (gated_halves, [("n", 20)], "@gated_activation"),
    "gate of two": (lambda g, u: op.multiply(nn.relu(g), u), [X3, X3], "@gated_activation"),
    "q, k, v": (qkv, [X3, V, W, (8, 16), (8, 16), B], "@linear"),
    "q and k normed": (
        lambda x, q, k, v, a, b: normed_heads(
            x,
            linear(x, q),
            linear(x, k),
            linear(x, v),
            lambda q: rms(q, a),
            lambda k: rms(k, plus(b, 1)),
        ),
        [X3, W, (8, 16), (8, 16), (8,), (8,)],
        "@linear call_tir",
    ),
    "split and normed": (
        lambda x, w, a, b: normed_heads(
            x, *thirds(x, w), lambda q: onnx_layer_norm(q, a, b), variance_norm
        ),
        [X3, W2, (8,), (8,)],
        "@linear call_tir",
    ),
    "split and joined": (
        lambda x, w: normed_heads(x, *thirds(x, w), once, once),
        [X3, W2],
        "@linear",
    ),
    "norm with a bias": (lambda x, w, b: op.add(rms(x, w), b), [X, V, V], "@norm"),
    "norm of heads": (rms, [HEADS, (8,)], "@norm"),
    "norm of odd size": (rms, [("n", 13), (13,)], "@norm"),
    "layer norm": (lambda x, w, b: nn.layer_norm(x, w, b, -1), [X, V, V], "@norm"),
    "Llama's norm": (llama_norm, [X3, V], "@norm"),
    "Gemma's norm": (lambda x, v, w: linear(gemma_norm(x, v), w), [X, V, W], "@linear"),
    "1 + weight": (lambda x, w: rms(x, plus(w, 1)), [X, V], "@norm"),
    "ONNX's layer norm": (onnx_layer_norm, [X3, V, V], "@norm"),
    "variance": (variance_norm, [X], "@norm"),
    "norm with two users": (shared, [X, W, V], "@norm @linear"),
    "last rows": (
        lambda *a: op.take(mlp(*a), relax.const([4, 1]), 0),
        [X, V, W2, (16, 24)],
        "take @linear @linear",
    ),
    "last row": (
        lambda *a: op.take(mlp(*a), relax.const(4), 1),
        [X3, V, W2, (16, 24)],
        "take @linear @linear",
    ),
    "rows of a flattened batch": (
        lambda *a: op.take(op.reshape(mlp(*a), [-1, 16]), relax.const([9, 4]), 0),
        [X3, V, W2, (16, 24)],
        "take @linear @linear",
    ),
    "row -1": (
        lambda *a: op.take(mlp(*a), relax.const(-1), 1),
        [X3, V, W2, (16, 24)],
        "take @linear @linear",
    ),
    "last slice": (
        lambda *a: last_by_slice(mlp(*a)),
        [X3, V, W2, (16, 24)],
        "strided_slice @linear @linear",
    ),
    "empty slice": (
        lambda x, w: op.strided_slice(linear(x, w), [1], [8], [8]),
        [("b", 8, 16), W],
        "@linear strided_slice",
    ),
    "empty take": (
        lambda x, w: op.take(linear(x, w), relax.const(np.zeros(0, "int32")), 1),
        [(2, 8, 16), W],
        "@linear take",
    ),
    "argmax": (lambda x: op.astype(op.argmax(x, -1, True), "int32"), [X3], "@argmax"),
    "attention": (attend, [HEADS] * 3, "@dense_attention"),
    "tokens first": (
        lambda *qkv: swap(attend(*map(swap, qkv))),
        [("b", "n", 3, 8), ("b", 7, 3, 8), ("b", 7, 3, 16)],
        "@dense_attention",
    ),
    "mixed layouts": (
        lambda q, k, v: attend(swap(q), swap(k), swap(v)),
        [("b", "n", 3, 8)] * 3,
        "@dense_attention permute_dims",
    ),
    "no heads": (
        lambda q, k, v: op.matmul(nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1]))), v),
        [X3] * 3,
        "@dense_attention",
    ),
    "a large batch without heads": (
        lambda q, k, v, m: op.matmul(
            nn.softmax(op.add(op.matmul(q, op.permute_dims(k, [0, 2, 1])), m)), v
        ),
        [(5000, 3, 8)] * 3 + [(5000, 1, 3)],
        "@dense_attention",
    ),
    "added mask": (
        lambda q, k, v, m: attend(q, k, v, lambda scores: op.add(m, scores)),
        [HEADS] * 3 + [("b", 1, 1, "n")],
        "@dense_attention",
    ),
    "filled mask": (
        lambda q, k, v, m: attend(q, k, v, fill(m, -65504 if q.ty.dtype == "float16" else -1e9)),
        [HEADS] * 3 + [("b", 3, "n", "n", "bool")],
        "where @dense_attention",
    ),
    "grouped heads": (
        lambda q, k, v: nn.attention(q, k, v, scale=scale(0.2), causal_mask="BottomRight"),
        [("b", "n", 4, 8), ("b", 9, 2, 8), ("b", 9, 2, 8)],
        "@dense_attention",
    ),
    "one head of keys": (attend, [HEADS, *[("b", 1, 7, 8)] * 2], "@dense_attention"),
    "an axis for the groups": (
        lambda q, k, v, m: attend(q, k, v, lambda scores: scores + m),
        [("b", 2, 3, "n", 8), *[("b", 2, 1, 7, 8)] * 2, ("b", 1, 1, 1, 7)],
        "@dense_attention",
    ),
    "a symbolic count of heads": (attend, [(3, "b", "n", 8)] * 3, "@dense_attention"),
    "heads of 12 and 5": (
        lambda *qkv: swap(attend(*map(swap, qkv))),
        [("b", "n", 3, 12), ("b", 7, 3, 12), ("b", 7, 3, 5)],
        "nn.pad nn.pad nn.pad @dense_attention strided_slice",
    ),
    "shifted windows": (
        lambda q, k, v, m: attend(q, k, v, lambda s: added_in_view(s, [2, 2, 3], m)),
        [(4, 3, 5, 8)] * 3 + [(2, 1, 5, 5)],
        "broadcast_to @dense_attention",
    ),
    "attention with a bias": (
        nn.attention,
        [("b", "n", 3, 8)] * 3 + [(1, 3, "n", "n")],
        "@dense_attention",
    ),
    "a soft cap": (
        lambda q, k, v, m: attend(q, k, v, lambda scores: times(capped(scores), 3) + m),
        [HEADS] * 3 + [("n", "n")],
        "@dense_attention",
    ),
    "a window": (
        lambda *qkv: nn.attention(*qkv, causal_mask="BottomRight", window_size=3),
        [("b", "n", 4, 8), *[("b", 7, 2, 8)] * 2],
        "@dense_attention",
    ),
    "experts": (
        lambda x, up, down: op.matmul(nn.relu(op.matmul(x, flip(up))), flip(down)),
        [X, (2, 24, 16), (2, 5, 24)],
        "@linear @linear concat nn.relu take take @linear @linear concat",
    ),
    "experts of [inputs, outputs]": (
        op.matmul,
        [(1, 40, 16), (2, 16, 24)],
        "permute_dims @linear @linear concat",
    ),
    "patches": (
        lambda x, w: nn.conv2d(x, w, (3, 2), (1, 0, 2, 1), (1, 2)),
        [("b", 4, 9, 8), (5, 4, 3, 2)],
        "nn.pad take take permute_dims @linear permute_dims",
    ),
    "audio": (
        lambda x, w: nn.conv1d(x, w, 2),
        [("b", 8, 9), (5, 8, 3)],
        "take permute_dims @linear permute_dims",
    ),
}
# These only look like something that a kernel computes.
LOOKALIKES = {
    "quick GELU": (
        lambda x, w: silu(linear(x, w), 1.702),
        [X, W],
        "@linear multiply sigmoid multiply",
    ),
    "bias of each row": (
        lambda x, w, b: op.add(linear(x, w), b),
        [(24, 16), W, (24, 1)],
        "@linear add",
    ),
    "product used twice": (lambda x, w: [y := linear(x, w), nn.relu(y)], [X, W], "@linear nn.relu"),
    "squared ReLU": (
        lambda x, w: op.multiply(y := once(nn.relu(linear(x, w))), y),
        [X, W],
        "@linear multiply",
    ),
    "norm of a dynamic width": (rms, [(3, "n"), ("n",)], "nn.rms_norm"),
    "its own residual": (
        lambda x, w: op.add(y := linear(x, w), nn.relu(y)),
        [X, W],
        "@linear nn.relu add",
    ),
    "gate of another input": (
        lambda x, y, w: op.multiply(nn.silu(linear(x, w)), linear(y, w)),
        [X, X, W],
        "@linear @linear @gated_activation",
    ),
    "overlapping slices": (
        lambda y: gated_slices(y, 8),
        [("n", 32)],
        "strided_slice strided_slice @gated_activation",
    ),
    "joined by tokens": (
        lambda *arguments: qkv(*arguments, axis=1),
        [X3, V, W, W, W, B],
        "@norm @linear @linear @linear concat",
    ),
    "joined in another order": (
        lambda x, w: normed_heads(x, *thirds(x, w)[::-1], once, once),
        [X3, W2],
        "@linear split concat",
    ),
    "norm of columns": (
        lambda x: op.multiply(x, op.rsqrt(plus(mean(op.square(x), keepdims=False), 0.1))),
        [(16, 16)],
        "square mean add rsqrt multiply",
    ),
    "norm by another tensor": (
        lambda x, y: op.multiply(y, op.rsqrt(plus(mean(op.square(x)), 0.1))),
        [X, X],
        "square mean add rsqrt multiply",
    ),
    "L2 norm": (
        lambda x: op.multiply(x, op.rsqrt(plus(op.sum(op.square(x), -1, True), 0.1))),
        [X],
        "square sum add rsqrt multiply",
    ),
    "uncentred layer norm": (
        lambda x: op.multiply(x, op.rsqrt(plus(op.variance(x, -1, True), 0.1))),
        [X],
        "variance add rsqrt multiply",
    ),
    "norm of two axes": (
        lambda x, w: nn.rms_norm(x, w, [1, 2]),
        [("n", 3, 8), (3, 8)],
        "nn.rms_norm",
    ),
    "rounded on purpose": (
        lambda x, w: nn.gelu(wide(op.astype(linear(x, w), "float16"))),
        [X, W],
        "@linear astype astype nn.gelu",
    ),
    "rows of a shared result": (
        lambda x, w: [op.take(y := linear(x, w), relax.const([4]), 0), y],
        [X, W],
        "@linear take",
    ),
    "rows after a sum over tokens": (
        lambda x, w: op.take(op.add(y := linear(x, w), mean(y, 0)), relax.const([4]), 0),
        [X, W],
        "@linear mean add take",
    ),
    "argmax of columns": (lambda x: op.argmax(x, 0), [X], "argmax"),
    "softmax over queries": (
        lambda *qkv: attend(*qkv, axis=2),
        [HEADS] * 3,
        "permute_dims matmul multiply nn.softmax matmul",
    ),
    "mild fill": (
        lambda q, k, v, m: attend(q, k, v, fill(m, -3)),
        [HEADS] * 3 + [("n", "n", "bool")],
        "permute_dims matmul multiply where nn.softmax matmul",
    ),
    "a fill that a scale makes mild": (
        lambda q, k, v, m: attend(q, k, v, lambda scores: times(fill(m, -1e9)(scores), 1e-9)),
        [HEADS] * 3 + [("n", "n", "bool")],
        "permute_dims matmul multiply where multiply nn.softmax matmul",
    ),
    "a cap after the mask": (
        lambda q, k, v, m: attend(q, k, v, lambda scores: capped(scores + m)),
        [HEADS] * 3 + [("n", "n")],
        "permute_dims matmul multiply add multiply tanh multiply nn.softmax matmul",
    ),
    "keys shared along an outer axis": (
        attend,
        [(2, 3, "n", 8), (1, 3, "n", 8), (1, 3, "n", 8)],
        "permute_dims matmul multiply nn.softmax matmul",
    ),
    "only the values shared": (
        attend,
        [HEADS, HEADS, ("b", 1, "n", 8)],
        "permute_dims matmul multiply nn.softmax matmul",
    ),
    "few rows of [inputs, outputs]": (op.matmul, [X, (16, 32)], "matmul"),
    "depthwise": (lambda x, w: nn.conv1d(x, w, groups=4), [("b", 4, 9), (4, 1, 3)], "nn.conv1d"),
}
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def assert_keeps_its_meaning(module, dtype, device):
    inputs = programs.seeded_inputs(module)
    results, expected = programs.run(module, inputs, device), programs.evaluate(module, inputs)
    for result, exact, ty in zip(results, expected, module["main"].ret_ty.fields, strict=True):
        assert (result.shape, result.dtype.name) == (exact.shape, str(ty.dtype))
        limit = TOLERANCES[dtype]
        np.testing.assert_allclose(result.astype(np.float64), exact, rtol=limit, atol=limit)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", TAKEN)
def test_taken(name, dtype, device):
    body, shapes, expected = TAKEN[name]
    module = programs.build(body, shapes, dtype)
    assert programs.operations(module, programs.target_of(device)) == expected
    assert_keeps_its_meaning(module, dtype, device)


@pytest.mark.parametrize(("cases", "dtype"), [(TAKEN, "float16"), (LOOKALIKES, "float32")])
def test_all_compile_for_cuda_without_a_gpu(cases, dtype):
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    for name, (body, shapes, expected) in cases.items():
        module = programs.build(body, shapes, dtype)
        text = tvm.compile(module, target, relax_pipeline=ropewalk.relax.pipeline()).as_text()
        assert all(f"ropewalk.{call}" in text for call in re.findall(r"@(\w+)", expected)), name


@pytest.mark.parametrize("name", ["tanh", "Gemma's norm", "constant [inputs, outputs]"])
def test_bfloat16(name, device):
    body, shapes, expected = TAKEN[name]
    module = programs.build(body, shapes, "bfloat16")
    assert programs.operations(module, programs.target_of(device)) == expected
    assert_keeps_its_meaning(module, "bfloat16", device)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike(name, device):
    body, shapes, expected = LOOKALIKES[name]
    module = programs.build(body, shapes, "float32")
    assert programs.operations(module) == expected
    assert_keeps_its_meaning(module, "float32", device)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "masks",
    [
        lambda s, bias, mask, hidden: s + bias + mask,
        lambda s, bias, mask, hidden: mask + times(bias + s, 0.5),
        lambda s, bias, mask, hidden: times(s + mask, 2),
        lambda s, bias, mask, hidden: times(capped(s) + mask, 3),
        lambda s, bias, mask, hidden: fill(hidden, -65504 if s.ty.dtype == "float16" else -1e9)(
            s + bias
        ),
        lambda s, bias, mask, hidden: times(fill(hidden, -math.inf)(s), 0.5) + mask,
    ],
    ids=[
        "bias, mask",
        "bias, scale, mask",
        "mask, scale",
        "cap, mask, scale",
        "bias, fill",
        "fill, scale, mask",
    ],
)
def test_masks_and_scales_fold_into_one_bias(masks, dtype, device):
    def body(q, k, v, bias, mask, hidden):
        return attend(q, k, v, lambda scores: masks(once(scores), bias, mask, hidden))

    shapes = [HEADS] * 3 + [(3, "n", "n"), ("b", 1, 1, "n"), ("b", 1, 1, "n", "bool")]
    module = programs.build(body, shapes, dtype)
    assert programs.operations(module, programs.target_of(device)).endswith("@dense_attention")
    assert_keeps_its_meaning(module, dtype, device)


@pytest.mark.parametrize(
    ("view", "mask"),
    [([3, 2], (2, 1, 5)), ([6], (6, 1, 5)), ([3, 1, 2], (3, 1, 1, 5, 5))],
    ids=["regrouped", "flat", "five axes"],
)
def test_masks_on_different_views(view, mask, device):
    def body(q, k, v, bias, mask):
        return attend(q, k, v, lambda scores: added_in_view(scores + bias, view, mask))

    module = programs.build(body, [(2, 3, 5, 8)] * 3 + [(3, 5, 5), mask], "float32")
    assert programs.operations(module, programs.target_of(device)).endswith("@dense_attention")
    assert_keeps_its_meaning(module, "float32", device)


def test_two_fills_that_hide_every_key_between_them(device):
    def body(q, k, v, hidden):
        least = float(np.finfo(np.float32).min)
        first, second = fill(hidden, least), fill(op.logical_not(hidden), least)
        return attend(q, k, v, lambda scores: second(first(scores)))

    module = programs.build(body, [HEADS] * 3 + [("n", "n", "bool")], "float32")
    assert programs.operations(module, programs.target_of(device)).endswith("@dense_attention")
    assert_keeps_its_meaning(module, "float32", device)


def test_attention_in_two_types(device):
    def body(q, k, v):
        weights = nn.softmax(op.matmul(q, flip(k), out_dtype="float32"))
        return op.matmul(wide(op.astype(weights, "float16")), v)

    module = programs.build(body, [HEADS, HEADS, (*HEADS, "float32")], "float16")
    assert programs.operations(module, programs.target_of(device)).endswith("@dense_attention")
    assert_keeps_its_meaning(module, "float16", device)


def test_what_a_gpu_cannot_take_stays_with_tvm(device):
    gpu = {"kind": "cuda", "arch": "sm_90"}
    odd = programs.build(linear, [("n", 12), (24, 12)], "float32")
    narrow = programs.build(lambda x, w: linear(x, wide(w)), [X, (*W, "float16")], "float32")
    assert programs.operations(odd, gpu) == "permute_dims matmul"
    assert programs.operations(narrow, gpu) == "astype @linear"
    for module in (odd, narrow):
        assert programs.operations(module) == "@linear"
        assert_keeps_its_meaning(module, "float32", device)
    assert programs.operations(programs.build(linear, [X, W], "float64")) == "permute_dims matmul"


@pytest.mark.parametrize(("back", "expected"), [(1, "take @linear"), (2, "@linear call_tir")])
def test_last_token_as_a_tensor_expression(back, expected, device):
    module = programs.build(lambda x, w: last_as_in_mlc(linear(x, w), back), [X3, W], "float32")
    assert programs.operations(module) == expected
    x, w = programs.seeded_inputs(module)
    exact = x[:, [-back]].astype(np.float64) @ w.T
    np.testing.assert_allclose(programs.run(module, [x, w], device)[0], exact, atol=2e-5)


def test_a_bias_whose_symbolic_batch_is_one(device):
    module = programs.build(nn.attention, [("b", 3, 2, 8)] * 3 + [("n", 1, 3, 3)], "float32")
    *qkv, bias = programs.seeded_inputs(module)
    inputs = [*qkv, bias[:1]]
    results, expected = programs.run(module, inputs, device), programs.evaluate(module, inputs)
    np.testing.assert_allclose(results, expected, rtol=2e-5, atol=2e-5)
