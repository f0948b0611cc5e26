"""Matches attention: ``R.nn.attention``, and the matmul, softmax, matmul of imported models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
from tvm import relax

from ._arithmetic import scalar, with_scalar
from ._graph import REALS, Kernel, Node, Shape, origin, product, reshaped, same

Axes = tuple[int, ...]

_HEADS_FIRST, _TOKENS_FIRST, _TRANSPOSED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
# How torch.export asks whether a whole row of scores is masked.
_ALL_MASKED = ("logical_not", "astype", "max", "astype", "logical_not", "equal")
_SWAMPS_ANY_SCORE = -1e30
_MOST_HEADS, _WIDEST_HEAD = 4096, 512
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
    bias: Any = None
    causal: bool = False


@dataclass(frozen=True)
class _Mask:
    """It is added to the scores, or with a `fill` it says which of them that replaces."""

    node: Node
    view: Shape  # the leading axes that the scores have here
    fill: float | None = None
    hides_if: bool = True


_Step = float | _Mask  # A number scales the scores.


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
    return Kernel(
        "dense_attention",
        [*arguments, found.bias, layout == _HEADS_FIRST, found.causal, scale],
        tuple(sizes[axis] for axis in layout),
        ["mask"] * (found.bias is not None) + ["causal"] * found.causal,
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
        bias = _bias(node.args[3], q.sizes()[:2], q.sizes()[:2])
    scale = width**-0.5 if attrs.scale is None else float(attrs.scale.value)
    return _Attention(q, k, v, scale, bias, attrs.causal_mask is not None)


def _spelled_out(root: Node, mixed: Node, dtype: str) -> _Attention | None:
    if not (group := _group(mixed, dtype)):
        return None
    # torch.export's 16-bit models have float32 products, and round the weights between them.
    weights = min((origin(mixed.args[0], real, keep=2) for real in REALS), key=lambda n: n.index)
    softmax = _without_guard(weights, dtype)
    if softmax.op != "nn.softmax" or not softmax.acts_on_last_axis(softmax.value.attrs.axis):
        return None
    if not (found := _scores(softmax.args[0], dtype)):
        return None
    node, steps = found
    if _group(node, dtype) != group or not root.encloses(node):
        return None
    # Any split into batch and heads is right. The model's own needs the fewest copies.
    views = [*(step.view for step in steps[::-1] if isinstance(step, _Mask)), softmax.shape[:-2]]
    view = next((view for view in views if len(view) == 2), views[-1])
    batch, heads = product(view[:1]), product(view[1:])
    if not isinstance(heads, int) or heads > _MOST_HEADS or heads % group:
        batch, heads = product(node.args[1].shape[:-2]), group
    q = _operand(node.args[0], (batch, heads, *node.args[0].shape[-2:]), dtype)
    k, v = (
        _operand(arg, (batch, heads // group, *arg.shape[-2:]), dtype, scaled)
        for arg, scaled in ((node.args[1], True), (mixed.args[1], False))
    )
    return _Attention(q, k.permuted(_TRANSPOSED), v, *_folded(steps, (batch, heads)))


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


def _scores(node: Node, dtype: str, depth: int = 0) -> tuple[Node, list[_Step]] | None:
    """The product behind `node`, and the steps from there. `depth` counts those that follow."""
    node = origin(node, dtype, keep=2)
    if node.op == "matmul":
        return node, []
    for earlier, step in _last_steps(node, is_final=not depth) if depth < _MOST_STEPS else ():
        if same(earlier.shape, node.shape) and (found := _scores(earlier, dtype, depth + 1)):
            return found[0], [*found[1], step]
    return None


def _last_steps(node: Node, is_final: bool) -> Iterator[tuple[Node, _Step]]:
    """The ways to read `node` as a step on earlier scores."""
    view = node.shape[:-2]
    if pair := _scaled(node):
        yield pair
    for scores, mask in node.both_orders("add"):
        yield scores, 1.0 if scalar(mask) == 0 else _Mask(mask, view)
    if node.op == "where" and node.dtype in REALS:
        test, *values = node.args
        # Later steps compute with the fill, so it must swamp the scores as it is.
        least = float(ml_dtypes.finfo(node.dtype).min)
        lowest = max(-9e8, least) if is_final else _SWAMPS_ANY_SCORE
        for scores, fill in (values, values[::-1]):
            if (value := scalar(fill)) is not None and value <= lowest:
                yield scores, _Mask(test, view, min(value, _SWAMPS_ANY_SCORE), fill is values[0])


def _folded(steps: list[_Step], leading: Shape) -> tuple[float, Any]:
    """One scale and one bias that do what the steps do."""
    scale, bias = 1.0, None
    for step in steps:
        if not isinstance(step, _Mask):
            scale *= step
            if bias is not None and step != 1:
                bias = relax.op.multiply(bias, relax.const(step, "float32"))
        elif step.fill is not None:
            seen = relax.const(0.0, "float32") if bias is None else bias
            choices = [relax.const(step.fill, "float32"), seen][:: 1 if step.hides_if else -1]
            bias = relax.op.where(_compact(step.node, step.view, leading), *choices)
        elif bias is None and step is steps[-1]:
            bias = _bias(step.node, step.view, leading)
        else:
            term = _compact(step.node, step.view, leading)
            term = term if step.node.dtype == "float32" else relax.op.astype(term, "float32")
            bias = term if bias is None else bias + term
    return scale, bias


def _bias(mask: Node, view: Shape, leading: Shape) -> Any:
    if scalar(mask) == 0:
        return None
    if mask.op == "where" and [scalar(arg) for arg in mask.args[1:]] == [0, -math.inf]:
        mask = mask.args[0]
    return _compact(mask, view, leading)


def _compact(mask: Node, view: Shape, leading: Shape) -> Any:
    """A mask for scores whose axes `view` become the batch and heads, `leading`.

    The kernel broadcasts, so the mask is repeated only along axes that merge with its own.
    """
    while mask.op == "broadcast_to":
        mask = mask.args[0]
    shape = (1,) * (len(view) + 2 - len(mask.shape)) + mask.shape
    own, matrix = shape[:-2], shape[-2:]
    # Where no axis begins the heads, both slices are the whole.
    cut = next((i for i in range(len(view) + 1) if same(product(view[:i]), leading[0])), None)
    varies = [not same(product(part), 1) for part in (own[:cut], own[cut:])]
    spread = tuple(size if varies[axis >= (cut or 0)] else 1 for axis, size in enumerate(view))
    merged = (*(size if varies[axis] else 1 for axis, size in enumerate(leading)), *matrix)
    if same(spread, own):
        return reshaped(mask, merged)
    return relax.op.reshape(relax.op.broadcast_to(mask.expr, [*spread, *matrix]), list(merged))
