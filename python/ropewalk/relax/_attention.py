"""Matches attention: ``R.nn.attention``, and the matmul, softmax, matmul of imported models."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax

from ._arithmetic import scalar
from ._graph import REALS, Kernel, Node, Shape, origin, product, reshaped, same
from ._scores import Mask, as_bias, folded, scaled_by, steps_to

Axes = tuple[int, ...]

_HEADS_FIRST, _TOKENS_FIRST, _TRANSPOSED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
# How torch.export asks whether a whole row of scores is masked.
_ALL_MASKED = ("logical_not", "astype", "max", "astype", "logical_not", "equal")
_MOST_HEADS, _WIDEST_HEAD = 4096, 512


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

    def expr(self, dtype: str) -> Any:
        """With zeros that make the head size a multiple of 8."""
        if self.moves():
            heads = relax.op.permute_dims(reshaped(self.node, self.shape), self.axes)
        else:
            heads = reshaped(self.node, self.sizes())
        heads = heads if self.node.dtype == dtype else relax.op.astype(heads, dtype)
        extra = -self.sizes()[3] % 8
        return relax.op.nn.pad(heads, [0] * 7 + [extra]) if extra else heads


@dataclass(frozen=True)
class _Attention:
    q: _Operand
    k: _Operand
    v: _Operand
    scale: float
    soft_cap: float | None = None
    bias: Any = None
    causal: bool = False
    window: int | None = None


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
    if not all(0 < x < math.inf for x in (scale, found.soft_cap or 1)) or found.v.scale != 1:
        return None
    if not isinstance(sizes[1], int) or not 0 < sizes[1] <= _MOST_HEADS:
        return None
    for operand in inputs:
        if operand.node.dtype not in (REALS if dtype == "float32" else (dtype,)):
            return None
        if not isinstance(width := operand.sizes()[3], int) or not 0 < width <= _WIDEST_HEAD:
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
    arguments = [operand.permuted(layout).expr(dtype) for operand in inputs]
    options = found.causal, scale, found.window, found.soft_cap, None
    fused = {"mask": found.bias is not None, "causal": found.causal}
    fused |= {"window": bool(found.window), "soft cap": bool(found.soft_cap)}
    return Kernel(
        "dense_attention",
        [*arguments, found.bias, layout == _HEADS_FIRST, *options],
        tuple(sizes[axis] for axis in layout),
        [name for name, is_fused in fused.items() if is_fused],
        None if axes == layout else [layout[axis] for axis in axes],
        padding=-sizes[3] % 8,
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
        elif scaled and (pair := scaled_by(node)):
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


def _stock(node: Node, dtype: str) -> _Attention | None:
    if node.op not in ("nn.attention", "nn.attention_bias") or node.dtype not in (dtype, "float32"):
        return None
    attrs = node.value.attrs
    q, k, v = (
        _operand(arg, arg.shape, dtype, scaled=index < 2).permuted(_TOKENS_FIRST)
        for index, arg in enumerate(node.args[:3])
    )
    (_, heads, queries, width), (_, kv_heads, keys, _) = q.sizes(), k.sizes()
    window = None if attrs.window_size is None else int(attrs.window_size)
    if window is not None and (window < 1 or attrs.causal_mask is None):
        return None
    if not isinstance(width, int) or not width:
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
        bias = as_bias(node.args[3], q.sizes()[:2], q.sizes()[:2])
    scale = width**-0.5 if attrs.scale is None else float(attrs.scale.value)
    return _Attention(q, k, v, scale, None, bias, attrs.causal_mask is not None, window)


def _spelled_out(root: Node, mixed: Node, dtype: str) -> _Attention | None:
    if not (group := _group(mixed, dtype)):
        return None
    # torch.export's 16-bit models have float32 products, and round the weights between them.
    weights = min((origin(mixed.args[0], real, keep=2) for real in REALS), key=lambda n: n.index)
    softmax = _without_guard(weights, dtype)
    if softmax.op != "nn.softmax" or not softmax.acts_on_last_axis(softmax.value.attrs.axis):
        return None
    if not (found := steps_to(softmax.args[0], dtype)):
        return None
    node, steps = found
    if _group(node, dtype) != group or not root.encloses(node):
        return None
    # Any split into batch and heads is right. The model's own needs the fewest copies.
    views = [*(step.view for step in steps[::-1] if isinstance(step, Mask)), softmax.shape[:-2]]
    view = next((view for view in views if len(view) == 2), views[-1])
    batch, heads = product(view[:1]), product(view[1:])
    if not isinstance(heads, int) or heads > _MOST_HEADS or heads % group:
        batch, heads = product(node.args[1].shape[:-2]), group
    q = _operand(node.args[0], (batch, heads, *node.args[0].shape[-2:]), dtype)
    k, v = (
        _operand(arg, (batch, heads // group, *arg.shape[-2:]), dtype, scaled)
        for arg, scaled in ((node.args[1], True), (mixed.args[1], False))
    )
    return _Attention(q, k.permuted(_TRANSPOSED), v, *folded(steps, (batch, heads)))


def _group(node: Node, dtype: str) -> int:
    """How many consecutive matrices of a product share their right operand, or 0."""
    if node.op != "matmul" or node.dtype not in (dtype, "float32"):
        return 0
    a, b = (arg.shape for arg in node.args)
    if min(len(a), len(b)) < 2 or not same(a[:-2], node.shape[:-2]):
        return 0
    a, b, group = a[:-2], (1,) * (len(a) - len(b)) + b[:-2], 1
    while not same(a, b) and isinstance(a[-1], int) and same(b[-1], 1):
        a, b, group = a[:-1], b[:-1], group * a[-1]
    return group * same(a, b)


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
