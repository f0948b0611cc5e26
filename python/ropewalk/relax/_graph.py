"""A dataflow block as a graph that is easy to match, and the calls that replace parts of it."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax, tirx

from ._names import Analyzer, Constant

REALS = ("float16", "bfloat16", "float32")
PACKED_CALLS = ("call_dps_packed", "call_pure_packed", "call_inplace_packed")

Shape = tuple[Any, ...]  # Each size is an int or a symbolic expression.

_RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten")
IN_PLACE = ("call_tir_inplace", "call_inplace_packed")


@dataclass(eq=False)
class Node:
    """A value. `op` lacks the "relax." prefix, and is "view" for whatever moves no element."""

    expr: Any
    index: int = -1  # of its binding; -1 for what the block is given
    op: str = ""
    value: Any = None
    args: list["Node"] = field(default_factory=list)
    users: list["Node"] = field(default_factory=list)
    escapes: bool = False  # needed whatever becomes of its users

    def __post_init__(self) -> None:
        self.shape: Shape = ()
        self.dtype = ""  # stays so unless this is a tensor of known shape and dtype
        ty = self.expr.ty
        if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
            self.shape = tuple(plain(size) for size in ty.shape.values)
            self.dtype = str(ty.dtype or "")

    def both_orders(self, op: str) -> list[tuple["Node", "Node"]]:
        if self.op != op:
            return []
        a, b = self.args
        return [(a, b), (b, a)]

    def axes(self) -> list[int]:
        """Of permute_dims."""
        rank, axes = len(self.shape), self.value.attrs.axes
        return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]

    def has_features(self) -> bool:
        """Whether the last size is known, and so cannot turn out to be 0."""
        return bool(self.shape) and isinstance(self.shape[-1], int) and self.shape[-1] > 0

    def pieces(self) -> list["Node"]:
        """Of concat."""
        return self.args[0].args if self.args[0].op == "tuple" else self.args

    def acts_on_last_axis(self, axes: Any) -> bool:
        axes = [axes] if isinstance(axes, int) else axes or []
        return [int(axis) for axis in axes] in ([-1], [len(self.args[0].shape) - 1])

    def encloses(self, inner: "Node", inputs: Iterable["Node | None"] = ()) -> bool:
        """Whether nothing needs `inner` once this node is computed from `inputs`."""
        pending, seen, outside = [inner], {self}, set(inputs)
        while pending:
            node = pending.pop()
            if node not in seen:
                if node.escapes or node.index > self.index or node in outside:
                    return False
                seen.add(node)
                pending += node.users
        return True


def read_block(block: relax.DataflowBlock) -> list[Node]:
    """One node for each binding."""
    nodes: list[Node] = []
    visible: dict[Any, Node] = {}
    for index, binding in enumerate(block.bindings):
        node = Node(binding.var, index, value=binding.value)
        node.op, operands = _operation(binding)
        for operand in operands:
            if operand not in visible:
                visible[operand] = Node(operand)
            node.args.append(visible[operand])
        # Stateful calls, such as the cache's, are declared pure too.
        is_stateful = node.op in (*PACKED_CALLS, *IN_PLACE, "match_cast")
        node.escapes = is_stateful or not isinstance(binding.var, relax.DataflowVar)
        if node.op in IN_PLACE:  # A fused call must not read its inputs later than this.
            for earlier in visible.values():
                earlier.escapes = True
            visible.clear()
        if _is_view(node):
            node.op = "view"
        elif not is_stateful and any(map(_is_vague, node.args)):
            node.op = ""
        visible[binding.var] = node
        nodes.append(node)
    for node in reversed(nodes):
        if node.escapes or node.users:
            for arg in node.args:
                arg.users.append(node)
    return nodes


def _operation(binding: relax.Binding) -> tuple[str, list[Any]]:
    value = binding.value
    if isinstance(binding, relax.MatchCast):
        return "match_cast", [value]
    if isinstance(value, tvm.ir.Var | Constant):
        return "alias", [value]
    if isinstance(value, relax.TupleGetItem):
        return "item", [value.tuple_value]
    if isinstance(value, relax.Tuple):
        return "tuple", list(_flattened(value.fields))
    if isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
        return value.op.name.removeprefix("relax."), list(_flattened(value.args))
    return "", list(relax.analysis.free_vars(value))


def _flattened(operands: Iterable[Any]) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, relax.Tuple):
            yield from _flattened(operand.fields)
        else:
            yield operand


def _is_vague(node: Node) -> bool:
    return isinstance(node.expr.ty, relax.TensorType) and not node.dtype


def _is_view(node: Node) -> bool:
    if not (node.dtype and node.args and node.args[0].dtype == node.dtype):
        return False
    if node.op == "permute_dims":
        moved = [
            axis for axis, size in zip(node.axes(), node.shape, strict=True) if not same(size, 1)
        ]
        return moved == sorted(moved)
    if node.op == "broadcast_to":
        return same(product(node.shape), product(node.args[0].shape))
    return node.op in (*_RESHAPES, "alias", "astype")


def plain(size: Any) -> Any:
    return int(size) if isinstance(size, tirx.IntImm) else size


def product(sizes: Shape) -> Any:
    known = math.prod(size for size in sizes if isinstance(size, int))
    symbols = [size for size in sizes if not isinstance(size, int)]
    return functools.reduce(operator.mul, symbols) * known if symbols else known


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal for every value of their symbols."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    difference = plain(Analyzer().simplify(a - b))
    return isinstance(difference, int) and difference == 0


def origin(node: Node, dtype: str, keep: int = 1) -> Node:
    """Looks through views that keep the last `keep` axes, and casts among `dtype` and float32.

    A kernel for `dtype` computes in float32, so such a cast at most adds a rounding.
    """
    while node.op in ("view", "astype"):
        source = node.args[0]
        if not {node.dtype, source.dtype} <= {dtype, "float32"}:
            break
        if keep and not same(source.shape[-keep:], node.shape[-keep:]):
            break
        node = source
    return node


def stored(node: Node, dtype: str, keep: int = 1) -> Node | None:
    """The earliest tensor of `dtype` that holds the elements of `node`."""
    first, found = origin(node, dtype, keep), None
    while True:
        found = node if node.dtype == dtype else found
        if node is first:
            return found
        node = node.args[0]


def reshaped(node: Node, shape: Sequence[Any]) -> Any:
    while node.op == "view" and not same(node.shape, tuple(shape)):
        node = node.args[0]
    return node.expr if same(node.shape, tuple(shape)) else relax.op.reshape(node.expr, list(shape))


def rows_shape(shape: Shape) -> Shape:
    return product(shape[:-1]), shape[-1]


def as_rows(node: Node) -> Any:
    return reshaped(node, rows_shape(node.shape))


@dataclass
class Kernel:
    """A call of ``ropewalk.<name>`` that computes a node."""

    name: str
    arguments: list[Any]  # Relax expressions, Python scalars and None
    shape: Shape  # of its output, which holds the node's elements in order unless `axes` is set
    fused: Sequence[str] = ()  # for the log
    axes: Sequence[int] | None = None  # a permutation to apply to the output
    padding: int = 0  # features that the call writes after those of `shape`


def operator_of(value: Any) -> str | None:
    is_operator = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name if is_operator else None


def callee_of(value: Any) -> str | None:
    return getattr(getattr(value, "op", None), "global_symbol", None)


def bindings_of(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def with_bindings(function: relax.Function, bindings: list[relax.Binding]) -> relax.Function:
    """For a function without dataflow blocks."""
    body = relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body)
    body = relax.BlockBuilder().normalize(body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
