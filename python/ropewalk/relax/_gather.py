"""Moves a gather of tokens before the layers that treat each token alone.

A prefill wants the logits of its last tokens, so all that follows the last attention can skip the
other tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from ._graph import Node, plain, product, reshaped, same
from ._names import BlockRealize, Load, source_of

_ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "astype", "clip"),
    *("negative", "square", "sqrt", "rsqrt", "exp", "erf", "tanh", "sigmoid"),
    *("nn.relu", "nn.silu", "nn.gelu", "nn.gelu_tanh"),
}

_Bind = Callable[[Any], Any]
_Gather = tuple[int, Any, Callable[[Any], Any]]  # the axis, how many it keeps, and the operation


def hoisted_gather(root: Node, builder: relax.BlockBuilder, bind: _Bind) -> Any:
    """`bind` gives a variable for a call whose operands are variables."""
    source = root.args[1 if root.op == "call_tir" else 0] if len(root.args) > 1 else None
    if not (source and source.shape and (found := _gather(root, source, builder))):
        return None
    if 0 in (size for size in root.shape if isinstance(size, int)):
        return None  # To reshape, a 0 means the size that the axis had.
    axis, count, gather = found
    length = source.shape[axis]
    if isinstance(length, int) and not (isinstance(count, int) and count < length):
        return None  # It may be a table.
    tokens, kept = product(source.shape[: axis + 1]), product((*source.shape[:axis], count))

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

    @functools.cache
    def build(node: Node) -> Any:
        if node in region and node.op != "view":
            new, value = {arg.expr: build(arg) for arg in region[node]}, node.value
            if node.op == "item":
                return bind(relax.TupleGetItem(*new.values(), value.index))
            return bind(relax.Call(value.op, [new.get(a, a) for a in value.args], value.attrs))
        axes = _token_axes(node, tokens)
        features = node.shape[axes:]
        if node in region:
            rows = build(node.args[0])
        else:
            rows = bind(gather(bind(reshaped(node, (*source.shape[: axis + 1], *features)))))
        # The rank stays, so that every operator's axes do.
        return bind(relax.op.reshape(rows, [*[1] * (axes - 1), kept, *features]))

    return relax.op.reshape(build(source), list(root.shape))


def _gather(root: Node, source: Node, builder: relax.BlockBuilder) -> _Gather | None:
    call, rank = root.value, len(source.shape)
    if root.op == "take" and call.attrs.axis is not None and call.attrs.mode != "nan":
        axis, indices = call.attrs.axis % rank, root.args[1]
        take = functools.partial(relax.op.take, indices=indices.expr, mode=call.attrs.mode)
        return axis, product(indices.shape), functools.partial(take, axis=axis)
    if root.op == "strided_slice" and isinstance(axes := call.args[1], relax.Tuple):
        if len(axes.fields) != 1:
            return None
        axis = int(axes.fields[0]) % rank
        rest = relax.Tuple([relax.prim_value(axis)]), *call.args[2:]
        return axis, root.shape[axis], lambda x: relax.Call(call.op, [x, *rest], call.attrs)
    if (
        root.op == "call_tir"
        and len(root.args) == 2
        and _copies_last_token(builder.get()[call.args[0]])
    ):
        return 1, 1, lambda x: relax.op.take(x, relax.prim_value(source.shape[1] - 1), 1)
    return None


def _copies_last_token(function: tirx.PrimFunc) -> bool:
    """``out[b, 0, k] = x[b, tokens - 1, k]``, which MLC's models write as a tensor expression."""
    body = function.body
    body = body.block.body if isinstance(body, BlockRealize) else None
    while isinstance(body, tirx.For):
        body = body.body
    store = body.block.body if isinstance(body, BlockRealize) else None
    if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, Load):
        return False
    if not len(store.indices) == len(store.value.indices) == 3:
        return False
    batch, tokens, features = (plain(size) for size in source_of(store.value).shape)
    written, read = (tuple(map(plain, access.indices)) for access in (store, store.value))
    whole = same(tuple(map(plain, store.buffer.shape)), (batch, 1, features))
    return whole and same(read, (written[0], tokens - 1, written[2]))


def _token_axes(node: Node, tokens: Any) -> int:
    """How many leading axes count the tokens, or 0."""
    counts = range(1, len(node.shape) + 1)
    return next((count for count in counts if same(product(node.shape[:count]), tokens)), 0)


def _token_operands(node: Node, tokens: Any) -> list[Node]:
    """The operands that `node` reads token by token, if it reads the others alike for all."""
    if node.op in _ELEMENTWISE:
        rank, axes = len(node.shape), _token_axes(node, tokens)
        own = [a for a in node.args if len(a.shape) == rank and _token_axes(a, tokens) == axes]
        shared = [((1,) * rank + arg.shape)[-rank:] for arg in node.args if arg not in own]
        return own if all(same(product(shape[:axes]), 1) for shape in shared) else []
    if node.op == "item":  # A tuple cannot be gathered, so the split moves too.
        split = node.args[0]
        return node.args if split.op == "split" and _token_operands(split, tokens) else []
    if not node.args or not (axes := _token_axes(x := node.args[0], tokens)):
        return []
    if node.op == "view":
        return [x]
    if len(x.shape) == axes or x in node.args[1:]:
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
