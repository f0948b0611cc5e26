"""Matches attention: ``R.nn.attention``, and the matmul, softmax, matmul of imported models."""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
from tvm import relax

from ._arithmetic import scalar, with_scalar
from ._graph import Kernel, Node, Shape, origin, reshaped, same

Axes = tuple[int, ...]

_HEADS_FIRST, _TOKENS_FIRST, _TRANSPOSED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
# How torch.export asks whether a whole row of scores is masked.
_ALL_MASKED = ("logical_not", "astype", "max", "astype", "logical_not", "equal")
_SWAMPS_ANY_SCORE = -1e30
_MOST_HEADS = 4096
_MOST_STEPS = 8  # scales and masks between the product and the softmax


@dataclass(frozen=True)
class _Operand:
    """A [B, H, S, D] tensor, which is ``scale * permute_dims(reshape(node, shape), axes)``."""

    node: Node
    shape: Shape
    axes: Axes
    scale: float = 1.0

    def permuted(self, axes: Axes) -> "_Operand":
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def sizes(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def moves(self) -> bool:
        moved = [axis for axis in self.axes if not same(self.shape[axis], 1)]
        return moved != sorted(moved)

    def expr(self) -> Any:
        if self.moves():
            return relax.op.permute_dims(reshaped(self.node, self.shape), self.axes)
        return reshaped(self.node, self.sizes())


@dataclass(frozen=True)
class _Attention:
    q: _Operand
    k: _Operand
    v: _Operand
    scale: float
    bias: Any = None
    causal: bool = False


@dataclass(frozen=True)
class _Scores:
    """``scale * product + bias``. Its masks were applied to a view of this `shape`."""

    product: Node
    scale: float = 1.0
    bias: Any = None
    shape: Shape = ()


def attention_kernel(root: Node, dtype: str) -> Kernel | None:
    if root.dtype != dtype:
        return None
    if root.op == "permute_dims" and len(root.shape) == 4:
        out = _operand(root, root.shape, dtype)
        node, shape = origin(out.node, dtype, keep=0), out.shape
    else:
        out, node, shape = None, origin(root, dtype, keep=0), ()
    found = _stock(node, dtype) or _spelled_out(root, node, dtype)
    if not found or not root.encloses(node):
        return None
    inputs = [found.q, found.k, found.v]
    scale = found.scale * found.q.scale * found.k.scale
    sizes = (*found.q.sizes()[:3], found.v.sizes()[3])
    if not 0 < scale < math.inf or found.v.scale != 1:
        return None
    if not isinstance(sizes[1], int) or not 0 < sizes[1] <= _MOST_HEADS:
        return None
    for operand in inputs:
        width = operand.sizes()[3]
        if (
            operand.node.dtype != dtype
            or not isinstance(width, int)
            or width not in range(8, 513, 8)
        ):
            return None
    # The root is the [B, H, S, D] result under these axes.
    axes: Axes = _HEADS_FIRST if node.op == "matmul" else _TOKENS_FIRST
    if out:
        if out.scale != 1 or not same(shape, tuple(sizes[axis] for axis in axes)):
            return None
        axes = tuple(axes[axis] for axis in out.axes)

    def copies(layout: Axes) -> int:
        return sum(operand.permuted(layout).moves() for operand in inputs) + (axes != layout)

    layout = min(_TOKENS_FIRST, _HEADS_FIRST, key=copies)
    arguments = [operand.permuted(layout).expr() for operand in inputs]
    return Kernel(
        "dense_attention",
        [*arguments, found.bias, layout == _HEADS_FIRST, found.causal, scale],
        tuple(sizes[axis] for axis in layout),
        ["mask"] * (found.bias is not None) + ["causal"] * found.causal,
        None if axes == layout else [layout[axis] for axis in axes],
    )


def _operand(node: Node, shape: Shape, dtype: str, scaled: bool = True) -> _Operand:
    """Follows `node`, whose elements are in the order of `shape`, back to where it was computed."""
    result = current = _Operand(node, shape, _HEADS_FIRST)
    while True:
        node = current.node
        if node.dtype == dtype:
            result = current
        if node.op in ("view", "astype") and origin(node, dtype, keep=0) is not node:
            current = replace(current, node=node.args[0])
        elif scaled and (pair := _scaled(node)):
            current = replace(current, node=pair[0], scale=current.scale * pair[1])
        elif node.op == "permute_dims" and (axes := _four_axes(node, current.shape)):
            shape = tuple(current.shape[axes.index(axis)] for axis in range(4))
            moved = tuple(axes[axis] for axis in current.axes)
            current = _Operand(node.args[0], shape, moved, current.scale)
        else:
            return result


def _four_axes(node: Node, shape: Shape) -> Axes | None:
    axes, rank = node.axes(), len(node.shape)
    if same((1,) * (4 - rank) + node.shape, shape):
        return (*range(4 - rank), *(axis + 4 - rank for axis in axes))
    if axes == [*range(rank - 2), rank - 1, rank - 2] and same(node.shape[-2:], shape[-2:]):
        return _TRANSPOSED
    return None


def _scaled(node: Node) -> tuple[Node, float] | None:
    if node.op == "divide" and same(node.args[0].shape, node.shape):
        divisor = scalar(node.args[1])
        return (node.args[0], 1 / divisor) if divisor else None
    return with_scalar(node, "multiply")


def _stock(node: Node, dtype: str) -> _Attention | None:
    if node.op not in ("nn.attention", "nn.attention_bias") or node.dtype not in (dtype, "float32"):
        return None
    attrs = node.value.attrs
    q, k, v = (
        _operand(arg, arg.shape, dtype, scaled=index < 2).permuted(_TOKENS_FIRST)
        for index, arg in enumerate(node.args[:3])
    )
    (_, heads, queries, width), (_, kv_heads, keys, _) = q.sizes(), k.sizes()
    if attrs.window_size is not None or not isinstance(width, int) or not width:
        return None
    if not same(heads % kv_heads, 0) or not same(v.sizes()[:3], k.sizes()[:3]):
        return None
    # Our causal mask ends at the last key.
    if attrs.causal_mask not in (None, "BottomRight") and not same(queries, keys):
        return None
    bias = None
    if len(node.args) > 3:
        if node.args[3].dtype not in (dtype, "float32") or len(node.args[3].shape) != 4:
            return None
        bias = _bias(node.args[3], 4)
    scale = width**-0.5 if attrs.scale is None else float(attrs.scale.value)
    return _Attention(q, k, v, scale, bias, attrs.causal_mask is not None)


def _spelled_out(root: Node, mixed: Node, dtype: str) -> _Attention | None:
    if not _is_batched_product(mixed, dtype):
        return None
    softmax = _without_guard(origin(mixed.args[0], dtype, keep=2), dtype)
    if softmax.op != "nn.softmax" or not softmax.acts_on_last_axis(softmax.value.attrs.axis):
        return None
    if not (scores := _scores(softmax.args[0], dtype)):
        return None
    node, shape = scores.product, scores.shape or softmax.shape
    if not _is_batched_product(node, dtype) or len(shape) > 4 or not root.encloses(node):
        return None
    batch = (*shape[:-2], 1, 1)[:2]  # A lone axis is the batch, which has no limit.
    q, k = (_operand(arg, (*batch, *arg.shape[-2:]), dtype) for arg in node.args)
    v = _operand(mixed.args[1], (*batch, *mixed.args[1].shape[-2:]), dtype, scaled=False)
    return _Attention(q, k.permuted(_TRANSPOSED), v, scores.scale, scores.bias)


def _is_batched_product(node: Node, dtype: str) -> bool:
    if node.op != "matmul" or node.dtype not in (dtype, "float32"):
        return False
    a, b = (arg.shape for arg in node.args)
    return min(len(a), len(b)) >= 2 and same(a[:-2], b[:-2])


def _without_guard(node: Node, dtype: str) -> Node:
    """Exporters set a row that sees no key to zero, which the kernel does too."""
    if node.op != "where" or scalar(node.args[1]) != 0:
        return node
    test, _, softmax = node.args
    if softmax.op != "nn.softmax" or not same(softmax.shape, node.shape):
        return node
    if test.op == "isnan" and test.args[0] is softmax:
        return softmax
    chain = [test]
    while len(chain) < len(_ALL_MASKED) and chain[-1].args:
        chain.append(chain[-1].args[0])
    if tuple(link.op for link in chain) != _ALL_MASKED:
        return node
    largest, (scores, value) = chain[2], chain[-1].args
    by_row = largest.acts_on_last_axis(largest.value.attrs.axis) and largest.value.attrs.keepdims
    return softmax if by_row and scores is softmax.args[0] and scalar(value) == -math.inf else node


def _scores(node: Node, dtype: str, depth: int = 0) -> _Scores | None:
    """Folds scales and masks into one of each. `depth` counts those that come after `node`."""
    node = origin(node, dtype, keep=2)
    if node.op == "matmul":
        return _Scores(node)
    if depth == _MOST_STEPS:
        return None
    if pair := _scaled(node):
        if not (inner := _scores(pair[0], dtype, depth + 1)):
            return None
        bias = inner.bias
        if bias is not None:
            bias = relax.op.multiply(bias, relax.const(pair[1], "float32"))
        return replace(inner, scale=inner.scale * pair[1], bias=bias)

    def under(scores: Node) -> _Scores | None:
        inner = _scores(scores, dtype, depth + 1) if same(scores.shape, node.shape) else None
        fits = inner and same(inner.shape or node.shape, node.shape)
        return replace(inner, shape=node.shape) if inner and fits else None

    rank = len(node.shape)
    for scores, mask in node.both_orders("add"):
        if inner := under(scores):
            if scalar(mask) == 0:
                return inner
            if inner.bias is None and not depth:
                return replace(inner, bias=_bias(mask, rank))
            bias = _compact(mask, rank)
            bias = bias if mask.dtype == "float32" else relax.op.astype(bias, "float32")
            return replace(inner, bias=bias if inner.bias is None else inner.bias + bias)
    if node.op == "where":
        test, *values = node.args
        # Later steps compute with the fill, so it must swamp the scores as it is.
        lowest = _SWAMPS_ANY_SCORE if depth else max(-9e8, float(ml_dtypes.finfo(node.dtype).min))
        for scores, fill in (values, values[::-1]):
            value = scalar(fill)
            if value is not None and value <= lowest and (inner := under(scores)):
                hidden = value if depth or math.isinf(value) else _SWAMPS_ANY_SCORE
                seen = relax.const(0.0, "float32") if inner.bias is None else inner.bias
                choices = [seen, relax.const(hidden, "float32")][
                    :: 1 if scores is values[0] else -1
                ]
                return replace(inner, bias=relax.op.where(_compact(test, rank), *choices))
    return None


def _bias(mask: Node, rank: int) -> Any:
    if scalar(mask) == 0:
        return None
    if mask.op == "where" and [scalar(arg) for arg in mask.args[1:]] == [0, -math.inf]:
        mask = mask.args[0]
    return _compact(mask, rank)


def _compact(mask: Node, rank: int) -> Any:
    """The kernel broadcasts. Scores of `rank` 3 have no axis for the heads."""
    while mask.op == "broadcast_to":
        mask = mask.args[0]
    if rank == len(mask.shape) == 3:
        return reshaped(mask, (mask.shape[0], 1, *mask.shape[1:]))
    return reshaped(mask, (1,) * (2 - len(mask.shape)) + mask.shape)
