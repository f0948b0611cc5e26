"""Recognises norms and activations by what they compute, however they are spelled.

`dtype` is always that of the kernel which would take the work.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._graph import Kernel, Node, as_rows, origin, reshaped, rows_shape, same, stored
from ._names import Constant, values_of

Factors = list[tuple[Node, float]]  # bases and their exponents

_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
_LARGEST_CONSTANT = 1 << 20  # elements


def bounds(node: Node) -> tuple[float, float]:
    """The least and the greatest value that an element can have."""
    op, args = node.op, node.args
    if isinstance(node.expr, Constant) and node.dtype:
        if 0 < math.prod(node.shape) <= _LARGEST_CONSTANT:
            values = values_of(node.expr).astype(np.float64)
            return float(values.min()), float(values.max())
    elif op in ("view", "broadcast_to") or (op == "astype" and node.dtype == "float32"):
        return bounds(args[0])
    elif op in ("zeros", "zeros_like", "ones", "ones_like"):
        return (1.0, 1.0) if op.startswith("ones") else (0.0, 0.0)
    elif op in ("full", "full_like") and args[1].dtype == node.dtype:
        return bounds(args[1])
    elif op == "arange" and all(getattr(args[i].expr, "value", -1) >= 0 for i in (0, 2)):
        return 0.0, math.inf
    elif op == "add" and node.dtype == "int64" and scalar(args[1]) == 0:
        return bounds(args[0])
    elif op == "greater_equal" and bounds(args[0])[0] >= bounds(args[1])[1]:
        return 1.0, 1.0
    elif op == "where" and (condition := scalar(args[0])) is not None:
        return bounds(args[1 if condition else 2])
    return -math.inf, math.inf


def scalar(node: Node) -> float | None:
    """The value of every element, if they have one that is known."""
    low, high = bounds(node)
    return low if low == high else None


def with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """`a` and `b` of ``op(a, b)`` or ``op(b, a)``, where `b` is a number."""
    for a, b in node.both_orders(op):
        if (value := scalar(b)) is not None and same(a.shape, node.shape):
            return a, value
    return None


def factors(root: Node, dtype: str) -> tuple[float, Factors]:
    """Writes a node as a number times a product of powers. What has other users stays whole."""
    coefficient, result, pending = 1.0, [], [(root, 1.0)]
    while pending:
        node, power = pending.pop()
        op, args = node.op, node.args
        if (value := scalar(node)) is not None and value > 0:
            coefficient *= value**power
        elif (node is not root and len(set(node.users)) > 1) or power != round(power):
            result.append((node, power))
        elif op in ("multiply", "divide"):
            pending += [(args[0], power), (args[1], power if op == "multiply" else -power)]
        elif op in _POWERS:
            pending.append((args[0], power * _POWERS[op]))
        elif op == "power" and (exponent := scalar(args[1])) in (2, 3, 0.5, -0.5, -1):
            pending.append((args[0], power * (exponent or 0)))
        elif origin(node, dtype) is not node and same(args[0].shape, node.shape):
            pending.append((args[0], power))
        else:
            result.append((node, power))
    return coefficient, result


def vector(node: Node, size: Any, dtype: str) -> Node | None:
    """The tensor behind an operand that is the same for every row."""
    if node.shape and same(node.shape, (1,) * (len(node.shape) - 1) + (size,)):
        return stored(node, dtype, keep=0)
    return vector(node.args[0], size, dtype) if node.op == "broadcast_to" else None


@dataclass(frozen=True)
class Norm:
    kind: str
    x: Node
    eps: float
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0

    def arguments(self) -> list[Any]:
        size = self.x.shape[-1:]
        weight, bias = (part and reshaped(part, size) for part in (self.weight, self.bias))
        return [as_rows(self.x), self.kind, weight, bias, self.eps, self.weight_offset]


def norm_kernel(root: Node, dtype: str) -> Kernel | None:
    if root.dtype != dtype or not root.has_features() or not (norm := match_norm(root, dtype)):
        return None
    return Kernel("norm", norm.arguments(), rows_shape(root.shape))


def match_norm(node: Node, dtype: str) -> Norm | None:
    node = origin(node, dtype)
    if not node.shape or node.dtype not in (dtype, "float32"):
        return None
    for scaled, shift in node.both_orders("add"):
        if (bias := vector(shift, node.shape[-1], dtype)) and same(scaled.shape, node.shape):
            norm = _scaled_norm(origin(scaled, dtype), dtype)
            if norm and not norm.bias:
                return replace(norm, bias=bias)
    return _scaled_norm(node, dtype)


def _scaled_norm(node: Node, dtype: str) -> Norm | None:
    coefficient, parts = factors(node, dtype)
    if coefficient != 1 or len(parts) > 3:
        return None
    for index, (part, power) in enumerate(parts):
        others = parts[:index] + parts[index + 1 :]
        norm = None
        if power == 1 and same(part.shape, node.shape):
            norm = _stock_norm(origin(part, dtype), dtype)
        elif power == -0.5 and (norm := _deviation(part, node.shape, dtype)):
            rows = (norm.kind, norm.x)
            tops = [o for o in others if o[1] == 1 and _rows(o[0], node.shape, dtype) == rows]
            if not tops:
                continue
            others.remove(tops[0])
        if norm and norm.eps > 0 and not others:
            return norm
        if norm and norm.eps > 0 and not (norm.weight or norm.bias):
            return _weighted(norm, others[0][0], dtype) if [p for _, p in others] == [1] else None
    return None


def _stock_norm(node: Node, dtype: str) -> Norm | None:
    if node.op not in ("nn.rms_norm", "nn.layer_norm"):
        return None
    attrs, x = node.value.attrs, stored(node.args[0], dtype)
    if not x or not node.acts_on_last_axis(attrs.axes):
        return None
    norm = Norm(node.op[3:-5], x, float(attrs.epsilon))
    if norm.kind == "layer" and not (attrs.center and attrs.scale):
        return None
    if norm.kind == "layer" and scalar(node.args[2]) != 0:
        norm = replace(norm, bias=vector(node.args[2], x.shape[-1], dtype))
        if not norm.bias:
            return None
    return norm if scalar(node.args[1]) == 1 else _weighted(norm, node.args[1], dtype)


def _weighted(norm: Norm, factor: Node, dtype: str) -> Norm | None:
    size = norm.x.shape[-1]
    if not (factor.shape and same(factor.shape, (1,) * (len(factor.shape) - 1) + (size,))):
        return None
    for base, offset in (with_scalar(origin(factor, dtype), "add") or (factor, 0.0), (factor, 0.0)):
        if (weight := vector(base, size, dtype)) and math.isfinite(offset):
            return replace(norm, weight=weight, weight_offset=offset)
    return None


def _deviation(node: Node, shape: tuple[Any, ...], dtype: str) -> Norm | None:
    """The norm that divides by the root of `node`, a mean square or a variance plus epsilon."""
    if not same(node.shape, (*shape[:-1], 1)):
        return None
    if not (terms := with_scalar(origin(node, dtype, keep=0), "add")):
        return None
    spread, eps = origin(terms[0], dtype, keep=0), terms[1]
    if spread.op == "variance" and spread.acts_on_last_axis(spread.value.attrs.axis):
        x = stored(spread.args[0], dtype)
        return Norm("layer", x, eps) if x and same(spread.args[0].shape, shape) else None
    if not (squares := _averaged(spread, shape, dtype)):
        return None
    coefficient, parts = factors(squares, dtype)
    found = {_rows(part, shape, dtype) for part, _ in parts}
    if coefficient != 1 or [power for _, power in parts] not in ([2], [1, 1]) or len(found) != 1:
        return None
    rows = found.pop()
    return Norm(*rows, eps) if rows else None


def _averaged(node: Node, shape: tuple[Any, ...], dtype: str) -> Node | None:
    """The tensor of `shape` whose rows' means `node` holds."""
    coefficient, parts = factors(origin(node, dtype, keep=0), dtype)
    if [power for _, power in parts] != [1] or not isinstance(shape[-1], int):
        return None
    total = origin(parts[0][0], dtype, keep=0)
    if total.op not in ("mean", "sum") or not total.acts_on_last_axis(total.value.attrs.axis):
        return None
    share = 1 / shape[-1] if total.op == "sum" else 1
    is_mean = math.isclose(coefficient, share, rel_tol=1e-6) and same(total.args[0].shape, shape)
    return total.args[0] if is_mean else None


def _rows(node: Node, shape: tuple[Any, ...], dtype: str) -> tuple[str, Node] | None:
    """("layer", x) for x less its mean, and ("rms", x) for x itself."""
    if not same(node.shape, shape):
        return None
    difference = origin(node, dtype)
    if difference.op == "subtract" and same(difference.args[1].shape, (*shape[:-1], 1)):
        x, mean = stored(difference.args[0], dtype), _averaged(difference.args[1], shape, dtype)
        if x and mean and stored(mean, dtype) is x:
            return "layer", x
    x = stored(node, dtype)
    return ("rms", x) if x else None


_erf = np.vectorize(math.erf)
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x * math.sqrt(0.5))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
# Only analytic functions, which cannot agree on the probes and part ways between them.
_SMOOTH: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("add", "subtract", "multiply", "divide", "negative")},
    **{op: getattr(np, op) for op in ("power", "square", "exp", "tanh")},
    **{f"nn.{name}": function for name, function in _ACTIVATIONS.items()},
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_PROBES = np.outer([-1, 1], np.geomspace(0.01, 6e4, 64)).ravel()
_DEPTH = 12


def match_activation(parts: list[Node], coefficient: float, dtype: str) -> tuple[str, Node] | None:
    """The name of the activation that the product of `parts` is, and its input."""
    x = origin(parts[0], dtype)
    if len(parts) == 1 and coefficient == 1:
        if x.op == "nn.relu":
            return "relu", x.args[0]
        if (pair := with_scalar(x, "maximum")) and pair[1] == 0:
            return "relu", pair[0]
    # Constants that were rounded to 16 bits move a GELU by up to 2e-4.
    tolerance = 2e-6 if dtype == "float32" else 3e-4
    for _ in range(_DEPTH):
        curves = [_curve(part, x, dtype, _DEPTH) for part in parts]
        if all(curve is not None for curve in curves):
            with np.errstate(all="ignore"):
                values = coefficient * math.prod(curves)
                error, name = min(
                    (abs((values - function(_PROBES)) / _PROBES).max(), name)
                    for name, function in _ACTIVATIONS.items()
                )
            if error <= tolerance:
                return name, x
        operands = [arg for arg in x.args if x.op in _SMOOTH and scalar(arg) is None]
        if not operands:
            break
        x = origin(operands[0], dtype)
    return None


def _curve(node: Node, x: Node, dtype: str, depth: int) -> Any:
    """The values of `node` where `x` has those of the probes, if it depends on nothing else."""
    node = origin(node, dtype)
    if node is x:
        return _PROBES
    if node.op not in _SMOOTH or not depth or node.dtype not in (dtype, "float32"):
        return None
    operands = []
    for arg in node.args:
        value = scalar(arg)
        if value is None and same(arg.shape, node.shape):
            value = _curve(arg, x, dtype, depth - 1)
        if value is None:
            return None
        operands.append(value)
    with np.errstate(all="ignore"):
        return _SMOOTH[node.op](*operands)


def match_gate(node: Node, dtype: str) -> tuple[str, Node, Node] | None:
    """The activation, `gate` and `up` of ``activation(gate) * up``."""
    if node.op not in ("multiply", "divide"):
        return None
    coefficient, parts = factors(node, dtype)
    if len(parts) < 2 or any(power != 1 or not same(p.shape, node.shape) for p, power in parts):
        return None
    for index, (up, _) in enumerate(parts):
        others = [part for part, _ in parts[:index] + parts[index + 1 :]]
        found = match_activation(others, coefficient, dtype)
        # An activation with another user is computed anyway.
        if found and all(origin(p, dtype) is found[1] or node.encloses(p, [up]) for p in others):
            return *found, up
    return None
