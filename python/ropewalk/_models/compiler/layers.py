"""The decoder's other arithmetic, as tensor expressions in float32 over `[tokens, ...]`."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi


def _wide(value: Any) -> Any:
    return value.astype("float32")


def lookup(table: te.Tensor, ids: te.Tensor) -> te.Tensor:
    """Rows of a matrix, which on the CPU is stored as `[panels, features, panel]`."""

    def element(token: Any, feature: Any) -> Any:
        row = ids[token].astype("int64")
        if table.ndim == 2:
            return _wide(table[row, feature])
        return _wide(table[row // table.shape[2], feature, row % table.shape[2]])

    return te.compute((ids.shape[0], table.shape[1]), element, "lookup")


def add(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda i, j: a[i, j] + b[i, j], "add")


def scale(x: te.Tensor, factor: float, dtype: str) -> te.Tensor:
    return te.compute(x.shape, lambda i, j: (_wide(x[i, j]) * factor).astype(dtype), "scale")


def norm(
    x: te.Tensor, weight: te.Tensor, bias: te.Tensor, epsilon: float, rms: bool, dtype: str
) -> te.Tensor:
    tokens, width = x.shape
    share = 1 / int(width)
    first, second = te.reduce_axis((0, width), "first"), te.reduce_axis((0, width), "second")
    total = te.compute((tokens,), lambda i: te.sum(x[i, first], axis=first), "total")

    def centred(i: Any, j: Any) -> Any:
        return x[i, j] if rms else x[i, j] - total[i] * share

    squares = te.compute(
        (tokens,), lambda i: te.sum(centred(i, second) * centred(i, second), axis=second), "squares"
    )

    def element(i: Any, j: Any) -> Any:
        normalised = centred(i, j) * tirx.rsqrt(squares[i] * share + epsilon)
        return (normalised * weight[j] + bias[j]).astype(dtype)

    return te.compute(x.shape, element, "norm")


def qk_norm(qkv: te.Tensor, weight: te.Tensor, epsilon: float, dtype: str) -> te.Tensor:
    """A layer norm on each query and key head of `[tokens, heads, head_dim]`. Values pass."""
    width = qkv.shape[2]
    share = 1 / int(width)
    first, second = te.reduce_axis((0, width), "first"), te.reduce_axis((0, width), "second")
    total = te.compute(qkv.shape[:2], lambda i, h: te.sum(qkv[i, h, first], axis=first), "total")

    def centred(i: Any, h: Any, j: Any) -> Any:
        return qkv[i, h, j] - total[i, h] * share

    squares = te.compute(
        qkv.shape[:2],
        lambda i, h: te.sum(centred(i, h, second) * centred(i, h, second), axis=second),
        "squares",
    )

    def element(i: Any, h: Any, j: Any) -> Any:
        normalised = centred(i, h, j) * tirx.rsqrt(squares[i, h] * share + epsilon) * weight[h, j]
        return tirx.if_then_else(h < weight.shape[0], normalised, qkv[i, h, j]).astype(dtype)

    return te.compute(qkv.shape, element, "qk_norm")


def activate(up: te.Tensor, name: str, gated: bool, dtype: str) -> te.Tensor:
    """With a gate, the first half of `up` is activated and multiplies the second."""
    width = up.shape[1] // 2 if gated else up.shape[1]

    def of_input(function: Callable[[Any], Any]) -> te.Tensor:
        return te.compute((up.shape[0], width), lambda i, j: function(up[i, j]), "argument")

    # TOPI's polynomials are good to float32 and, unlike calls to libm, vectorise.
    if name == "gelu":
        step = topi.fast_erf(of_input(lambda x: x * math.sqrt(0.5)))
    elif name == "gelu_tanh":
        step = topi.fast_tanh(
            of_input(lambda x: math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        )
    elif name == "silu":
        step = topi.fast_tanh(of_input(lambda x: x * 0.5))
    else:
        step = of_input(lambda x: tirx.Select(x > 0.0, 1.0, -1.0))

    def element(i: Any, j: Any) -> Any:
        value = up[i, j] * (0.5 + 0.5 * step[i, j])
        return (value * up[i, width + j] if gated else value).astype(dtype)

    return te.compute(step.shape, element, "activate")
