"""Matches linear layers with all that ``ropewalk.linear`` can do around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ._arithmetic import match_activation, match_gate, match_norm, vector
from ._graph import (
    REALS,
    Kernel,
    Node,
    Shape,
    as_rows,
    origin,
    plain,
    product,
    reshaped,
    rows_shape,
    same,
    stored,
)
from ._names import Constant, values_of

_MAX_PROJECTIONS = 3
_MATRICES = slice(7, 12, 2)  # among the operands of a call, whose first is the function
_ROWS_WORTH_A_TRANSPOSE = 32  # On the CPU; TVM's product on a GPU is never the faster.


@dataclass(frozen=True)
class _Projection:
    matmul: Node
    x: Node
    weight: Node
    is_transposed: bool  # The weight is [inputs, outputs].
    bias: Node | None = None

    def arguments(self) -> list[Any]:
        outputs, inputs = self.matmul.shape[-1], self.x.shape[-1]
        bias = self.bias and reshaped(self.bias, (outputs,))
        if not self.is_transposed:
            return [reshaped(self.weight, (outputs, inputs)), bias]
        if isinstance(self.weight.expr, Constant):
            values = values_of(self.weight.expr).reshape(inputs, outputs)
            return [relax.const(tvm.runtime.tensor(np.ascontiguousarray(values.T))), bias]
        return [relax.op.permute_dims(reshaped(self.weight, (inputs, outputs))), bias]


@dataclass(frozen=True)
class _Layer:
    projections: list[_Projection]
    activation: str | None = None
    gated: bool = False
    gate_is_second: bool = False  # of the halves of one projection
    residual: Node | None = None


def linear_kernel(root: Node, dtype: str, on_cpu: bool) -> Kernel | None:
    if not root.shape or root.dtype not in (dtype, "float32"):
        return None
    for layer in _layers(origin(root, dtype), dtype, on_cpu):
        parts, x = layer.projections, layer.projections[0].x
        inputs = [layer.residual, *(node for p in parts for node in (p.x, p.weight, p.bias))]
        if all(part.x is x and root.encloses(part.matmul, inputs) for part in parts):
            return _kernel(root, layer, dtype)
    return None


def _kernel(root: Node, layer: _Layer, dtype: str) -> Kernel:
    x = layer.projections[0].x
    norm = match_norm(x, dtype)
    others = [layer.residual, *(node for p in layer.projections for node in (p.weight, p.bias))]
    if norm and not root.encloses(x, others):
        norm = None
    matrices = [argument for part in layer.projections for argument in part.arguments()]
    features = sum(part.matmul.shape[-1] for part in layer.projections)
    if layer.gated:
        features = origin(root, dtype).shape[-1]
    if layer.gate_is_second:
        matrices = _swapped_halves(layer.projections[0], matrices, features, dtype)
    arguments = [
        *(norm.arguments() if norm else [as_rows(x), *[None] * 5]),
        *matrices,
        *[None] * (2 * _MAX_PROJECTIONS - len(matrices)),
        layer.activation,
        layer.gated,
        layer.residual and as_rows(layer.residual),
        False,  # constant_weights, until `with_constant_weights` has seen the whole block
    ]
    fused = {
        "norm": norm,
        "side by side": len(layer.projections) > 1 and not layer.gated,
        "bias": any(part.bias for part in layer.projections),
        f"{'gated ' * layer.gated}{layer.activation}": layer.activation,
        "residual": layer.residual,
        "transposed weight": any(part.is_transposed for part in layer.projections),
    }
    shape = product(x.shape[:-1]), features
    return Kernel("linear", arguments, shape, [name for name in fused if fused[name]])


def with_constant_weights(node: Node, is_constant: Callable[[Node], bool]) -> Any:
    """A call of ``ropewalk.linear`` that may load its matrices while earlier kernels still run."""
    if not all(arg.op == "null_value" or is_constant(arg) for arg in node.args[_MATRICES]):
        return None
    function, arguments = node.value.args
    promised = [*arguments.fields[:-1], relax.prim_value(1)]
    return relax.call_dps_packed(function, promised, node.expr.ty)


def _swapped_halves(part: _Projection, matrices: list[Any], rows: int, dtype: str) -> list[Any]:
    def half(tensor: Any, shape: Shape, node: Node | None, index: int) -> Any:
        if node is None:
            return None
        offset = index * product(shape) * tvm.DataType(node.dtype).itemsize
        return relax.op.memory.view(tensor, list(shape), relative_byte_offset=offset)

    weight, bias = matrices
    return [
        view
        for index in (1, 0)
        for view in (
            half(weight, (rows, part.x.shape[-1]), part.weight, index),
            half(bias, (rows,), part.bias, index),
        )
    ]


def _layers(node: Node, dtype: str, on_cpu: bool) -> Iterator[_Layer]:
    """The ways to read `node` as a linear layer."""
    if layer := _activated(node, dtype, on_cpu):
        yield layer
    for update, stream in node.both_orders("add"):
        if same(update.shape, node.shape) and same(stream.shape, node.shape):
            layer = _activated(origin(update, dtype), dtype, on_cpu)
            if layer and (residual := stored(stream, dtype)):
                yield replace(layer, residual=residual)
    if node.op == "concat" and node.value.attrs.axis is not None:
        # Heads side by side are features side by side.
        axis = int(node.value.attrs.axis)
        pieces = node.pieces()
        found = [_projection(origin(piece, dtype, keep=0), dtype, on_cpu) for piece in pieces]
        parts = [
            part
            for part, piece in zip(found, pieces, strict=True)
            if part and same(part.matmul.shape[-1], product(piece.shape[axis:]))
        ]
        if len(pieces) == len(parts) <= _MAX_PROJECTIONS and _alike(parts):
            yield _Layer(parts)


def _alike(parts: list[_Projection]) -> bool:
    return len({part.weight.dtype for part in parts}) == 1


def _activated(node: Node, dtype: str, on_cpu: bool) -> _Layer | None:
    if part := _projection(node, dtype, on_cpu):
        return _Layer([part])
    if found := match_gate(node, dtype):
        name, gate, up = found
        first, second = _projection(gate, dtype, on_cpu), _projection(up, dtype, on_cpu)
        if first and second and _alike([first, second]):
            return _Layer([first, second], name, gated=True)
        for pieces in ([gate, up], [up, gate]):
            if (whole := _joined(pieces, dtype)) and (part := _projection(whole, dtype, on_cpu)):
                return _Layer([part], name, gated=True, gate_is_second=pieces[0] is up)
    activated = match_activation([node], 1.0, dtype)
    if activated and (part := _projection(activated[1], dtype, on_cpu)):
        return _Layer([part], activated[0])
    return None


def is_projection(node: Node, dtype: str) -> bool:
    return _projection(node, dtype, on_cpu=False) is not None


def _projection(node: Node, dtype: str, on_cpu: bool) -> _Projection | None:
    """A product with its bias."""
    node = origin(node, dtype)
    for term, shift in node.both_orders("add"):
        part = _product(origin(term, dtype), dtype, on_cpu)
        if part and same(term.shape, node.shape) and (bias := vector(shift, node.shape[-1], dtype)):
            return replace(part, bias=bias)
    return _product(node, dtype, on_cpu)


def _product(node: Node, dtype: str, on_cpu: bool) -> _Projection | None:
    if node.op != "matmul" or node.dtype not in (dtype, "float32"):
        return None
    x, matrix = stored(node.args[0], dtype), node.args[1]
    if matrix.op == "broadcast_to" and same(matrix.shape[-2:], matrix.args[0].shape[-2:]):
        matrix = matrix.args[0]
    if not x or len(matrix.shape) < 2 or not same(product(matrix.shape[:-2]), 1):
        return None
    inputs, outputs = matrix.shape[-2:]
    rows = product(x.shape[:-1])
    if not isinstance(inputs, int) or not inputs or same(outputs, 0) or (inputs % 8 and not on_cpu):
        return None
    if not same(rows, product(node.shape[:-1])):
        return None
    # The CPU widens a 16-bit matrix as it reads.
    for weight_dtype in REALS if on_cpu and dtype == "float32" else (dtype,):
        flipped = origin(matrix, weight_dtype, keep=2)
        if flipped.op == "permute_dims" and same(flipped.args[0].shape[-2:], (outputs, inputs)):
            if weight := stored(flipped.args[0], weight_dtype, keep=0):
                return _Projection(node, x, weight, False)
        elif weight := stored(matrix, weight_dtype, keep=0):
            if same(outputs, 1):
                return _Projection(node, x, weight, False)
            if is_worth_a_transpose(weight, rows, on_cpu):
                return _Projection(node, x, weight, True)
    return None


def is_worth_a_transpose(weight: Node, rows: Any, on_cpu: bool) -> bool:
    many = isinstance(rows, int) and rows >= _ROWS_WORTH_A_TRANSPOSE
    return many or not on_cpu or isinstance(weight.expr, Constant)


def bare_linear(x: Any, weight: Any, shape: Shape, note: str) -> Kernel:
    """``x @ weight.T``, with nothing around it."""
    return Kernel(
        "linear", [x, *[None] * 5, weight, *[None] * 6, False, None, False], shape, [note]
    )


def gate_kernel(root: Node, dtype: str) -> Kernel | None:
    found = match_gate(origin(root, dtype), dtype) if root.dtype == dtype else None
    if not found or not root.has_features():
        return None
    name, *pieces = found
    whole = _joined(pieces, dtype)
    inputs = [stored(node, dtype) for node in ([whole] if whole else pieces)]
    if not all(inputs):
        return None
    gate, up, *_ = [*(as_rows(node) for node in inputs if node), None]
    return Kernel("gated_activation", [gate, up, name], rows_shape(root.shape), [name])


def _joined(pieces: list[Node], dtype: str) -> Node | None:
    """The tensor whose rows were cut into `pieces`."""
    whole, end = None, 0
    for piece in pieces:
        cut = _columns(origin(piece, dtype))
        if not cut or cut[1] != end or whole not in (None, cut[0]):
            return None
        whole, end = cut[0], end + piece.shape[-1]
    return whole if whole and same(whole.shape[-1], end) else None


def _columns(node: Node) -> tuple[Node, int] | None:
    """The tensor that `node` is some columns of, and the first of them."""
    if not node.shape or not isinstance(node.shape[-1], int):
        return None
    if node.op == "item" and (split := node.args[0]).op == "split":
        if not split.acts_on_last_axis(split.value.attrs.axis):
            return None
        before = [plain(ty.shape[-1]) for ty in split.expr.ty.fields][: node.value.index]
        return (split.args[0], sum(before)) if all(isinstance(n, int) for n in before) else None
    if node.op == "strided_slice" and all(isinstance(a, relax.Tuple) for a in node.value.args[1:]):
        whole = node.args[0]
        axes, begin, _, *steps = ([plain(n) for n in a.fields] for a in node.value.args[1:])
        if not all(isinstance(n, int) for n in (*begin, whole.shape[-1])):
            return None
        if node.acts_on_last_axis(axes) and all(same(step[0], 1) for step in steps):
            return whole, slice(begin[0], None).indices(whole.shape[-1])[0]
    return None
