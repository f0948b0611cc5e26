"""Moves a gather of tokens before the layers that treat each token alone.

A prefill wants the logits of its last tokens, so all that follows the last attention can skip the
other tokens.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from ._graph import Node, Shape, plain, same

_ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "astype", "clip"),
    *("negative", "square", "sqrt", "rsqrt", "exp", "erf", "tanh", "sigmoid"),
    *("nn.relu", "nn.silu", "nn.gelu", "nn.gelu_tanh"),
}

_Emit = Callable[[Any], Any]
# The axis, how many of its rows are kept, and a function that keeps them.
_Gather = tuple[int, Any, _Emit]


def hoisted_gather(root: Node, module: tvm.IRModule, bind: _Emit) -> Any:
    """`bind` gives a variable for a call whose operands are variables."""
    source = root.args[1 if root.op == "call_tir" else 0] if len(root.args) > 1 else None
    if not (source and source.dtype and (found := _gather(root, source, module, bind))):
        return None
    axis, count, gather = found
    tokens = source.shape[: axis + 1]
    if isinstance(tokens[-1], int) and not (isinstance(count, int) and count < tokens[-1]):
        return None  # It may be a table.

    region: dict[Node, list[Node]] = {root: [source]}  # Each node's operands that hold tokens.
    pending = {source}
    while pending:
        node = max(pending, key=lambda node: node.index)
        pending.remove(node)
        is_private = not node.escapes and all(node in region.get(user, ()) for user in node.users)
        if (is_private or node.op == "split") and (operands := _token_operands(node, tokens)):
            region[node] = operands
            pending.update(operands)
    if all(node.op != "matmul" for node in region):
        return None

    built: dict[Node, Any] = {}

    def build(node: Node) -> Any:
        if node not in built:
            built[node] = bind(rebuild(node) if node in region else gather(node.expr))
        return built[node]

    def rebuild(node: Node) -> Any:
        new, value = {arg.expr: build(arg) for arg in region[node]}, node.value
        if node.op == "view":
            return relax.op.reshape(*new.values(), [*tokens[:-1], count, *node.shape[axis + 1 :]])
        if node.op == "item":
            return relax.TupleGetItem(*new.values(), value.index)
        return relax.Call(value.op, [new.get(arg, arg) for arg in value.args], value.attrs)

    return relax.op.reshape(build(source), list(root.shape))


def _gather(root: Node, source: Node, module: tvm.IRModule, bind: _Emit) -> _Gather | None:
    call, rank = root.value, len(source.shape)
    if root.op == "take" and rank and call.attrs.axis is not None:
        axis, indices = call.attrs.axis % rank, root.args[1]

        def take(x: Any) -> Any:
            taken = relax.op.take(x, indices.expr, axis, call.attrs.mode)
            return taken if indices.shape else relax.op.expand_dims(bind(taken), axis)

        if len(indices.shape) <= 1 and call.attrs.mode != "nan":
            return axis, indices.shape[0] if indices.shape else 1, take
    elif root.op == "strided_slice" and isinstance(axes := call.args[1], relax.Tuple):
        if len(axes.fields) == 1:
            axis = int(axes.fields[0]) % rank
            return (
                axis,
                root.shape[axis],
                lambda x: relax.Call(call.op, [x, *call.args[1:]], call.attrs),
            )
    elif root.op == "call_tir" and len(root.args) == 2 and _copies_last_token(module[call.args[0]]):
        last = relax.prim_value(source.shape[1] - 1)
        return 1, 1, lambda x: relax.op.expand_dims(bind(relax.op.take(x, last, 1)), 1)
    return None


def _copies_last_token(function: tirx.PrimFunc) -> bool:
    """``out[b, 0, k] = x[b, tokens - 1, k]``, which MLC's models write as a tensor expression."""
    body = function.body
    body = body.block.body if isinstance(body, s_tir.SBlockRealize) else None
    while isinstance(body, tirx.For):
        body = body.body
    store = body.block.body if isinstance(body, s_tir.SBlockRealize) else None
    if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tvm.ir.TensorLoad):
        return False
    if not len(store.indices) == len(store.value.indices) == 3:
        return False
    batch, tokens, features = (plain(size) for size in store.value.source.shape)
    written, read = (tuple(map(plain, access.indices)) for access in (store, store.value))
    whole = same(tuple(map(plain, store.buffer.shape)), (batch, 1, features))
    return whole and same(read, (written[0], tokens - 1, written[2]))


def _token_operands(node: Node, tokens: Shape) -> list[Node]:
    """The operands that `node` reads token by token, if it reads the others alike for all."""

    def has_tokens(node: Node) -> bool:
        return same(node.shape[: len(tokens)], tokens)

    if node.op in _ELEMENTWISE:
        features = len(node.shape) - len(tokens)
        own = [arg for arg in node.args if len(arg.shape) == len(node.shape) and has_tokens(arg)]
        shared = [
            arg.shape[: max(len(arg.shape) - features, 0)] for arg in node.args if arg not in own
        ]
        return own if all(same(size, 1) for shape in shared for size in shape) else []
    if node.op == "item":  # A tuple cannot be gathered, so the split moves too.
        split = node.args[0]
        moves = split.op == "split" and _token_operands(split, tokens)
        return node.args if moves else []
    if not node.args or not has_tokens(x := node.args[0]):
        return []
    if node.op == "view":
        return [x]
    if len(x.shape) == len(tokens) or x in node.args[1:]:
        return []
    if node.op == "matmul":
        return [x] * (len(node.args[1].shape) == 2)
    if node.op in ("nn.rms_norm", "nn.layer_norm"):
        return [x] * node.acts_on_last_axis(node.value.attrs.axes)
    if node.op in ("mean", "sum", "variance", "split"):
        return [x] * node.acts_on_last_axis(node.value.attrs.axis)
    if node.op == "strided_slice" and isinstance(node.value.args[1], relax.Tuple):
        return [x] * node.acts_on_last_axis(node.value.args[1].fields)
    return []
