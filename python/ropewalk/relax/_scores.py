"""The scales, soft cap and masks between attention's first product and its softmax."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
from tvm import relax

from ._arithmetic import scalar, with_scalar
from ._graph import REALS, Node, Shape, origin, product, reshaped, same

_SWAMPS_ANY_SCORE = -1e30
_MOST_STEPS = 8


@dataclass(frozen=True)
class Mask:
    """It is added to the scores, or with a `fill` it says which of them that replaces."""

    node: Node
    view: Shape  # the leading axes that the scores have here
    fill: float | None = None
    hides_if: bool = True


class _Tanh:
    pass


_Step = float | Mask | _Tanh  # A number scales the scores.


def scaled_by(node: Node) -> tuple[Node, float] | None:
    if node.op == "divide" and same(node.args[0].shape, node.shape):
        divisor = scalar(node.args[1])
        return (node.args[0], 1 / divisor) if divisor else None
    return with_scalar(node, "multiply")


def steps_to(node: Node, dtype: str, depth: int = 0) -> tuple[Node, list[_Step]] | None:
    """The product behind `node`, and the steps from there. `depth` counts those that follow."""
    node = origin(node, dtype, keep=2)
    if node.op == "matmul":
        return node, []
    for earlier, step in _last_steps(node, is_final=not depth) if depth < _MOST_STEPS else ():
        if not (same(earlier.shape, node.shape) and (found := steps_to(earlier, dtype, depth + 1))):
            continue
        # The kernel caps once, and before any mask.
        if not (isinstance(step, _Tanh) and any(isinstance(x, Mask | _Tanh) for x in found[1])):
            return found[0], [*found[1], step]
    return None


def _last_steps(node: Node, is_final: bool) -> Iterator[tuple[Node, _Step]]:
    """The ways to read `node` as a step on earlier scores."""
    view = node.shape[:-2]
    if pair := scaled_by(node):
        yield pair
    if node.op == "tanh":
        yield node.args[0], _Tanh()
    for scores, mask in node.both_orders("add"):
        yield scores, 1.0 if scalar(mask) == 0 else Mask(mask, view)
    if node.op == "where" and node.dtype in REALS:
        test, *values = node.args
        # Later steps compute with the fill, so it must swamp the scores as it is.
        least = float(ml_dtypes.finfo(node.dtype).min)
        lowest = max(-9e8, least) if is_final else _SWAMPS_ANY_SCORE
        for scores, fill in (values, values[::-1]):
            if (value := scalar(fill)) is not None and value <= lowest:
                yield scores, Mask(test, view, min(value, _SWAMPS_ANY_SCORE), fill is values[0])


def folded(steps: list[_Step], leading: Shape) -> tuple[float, float | None, Any]:
    """One scale, soft cap and bias that do what the steps do."""
    scale, cap, bias = 1.0, None, None
    for step in steps:
        if isinstance(step, _Tanh):
            cap = 1.0
        elif not isinstance(step, Mask):
            scale, cap = scale * step, cap and cap * step
            if bias is not None and step != 1:
                bias = relax.op.multiply(bias, relax.const(step, "float32"))
        elif step.fill is not None:
            seen = relax.const(0.0, "float32") if bias is None else bias
            choices = [relax.const(step.fill, "float32"), seen][:: 1 if step.hides_if else -1]
            bias = relax.op.where(_compact(step.node, step.view, leading), *choices)
        elif bias is None and step is steps[-1]:
            bias = as_bias(step.node, step.view, leading)
        else:
            term = _compact(step.node, step.view, leading)
            term = term if step.node.dtype == "float32" else relax.op.astype(term, "float32")
            bias = term if bias is None else bias + term
    return scale, cap, bias


def as_bias(mask: Node, view: Shape, leading: Shape) -> Any:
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
    if same(view, leading):  # A symbolic axis may yet be 1.
        return reshaped(mask, shape)
    own, matrix = shape[:-2], shape[-2:]
    # Where no axis begins the heads, both slices are the whole.
    cut = next((i for i in range(len(view) + 1) if same(product(view[:i]), leading[0])), None)
    varies = [not same(product(part), 1) for part in (own[:cut], own[cut:])]
    spread = tuple(size if varies[axis >= (cut or 0)] else 1 for axis, size in enumerate(view))
    merged = (*(size if varies[axis] else 1 for axis, size in enumerate(leading)), *matrix)
    if same(spread, own):
        return reshaped(mask, merged)
    return relax.op.reshape(relax.op.broadcast_to(mask.expr, [*spread, *matrix]), list(merged))
