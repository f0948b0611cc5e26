"""Joins q, k and v before their heads are normed, as in Qwen3 and Gemma 3, and not after.

One linear layer and one small kernel then replace three linear layers, two norms and a copy.
"""

import itertools
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx

from ._arithmetic import Norm, match_norm
from ._graph import REALS, Node, origin, product, reshaped, same
from ._linear import is_projection


def joined_heads(root: Node, builder: relax.BlockBuilder, bind: Callable[[Any], Any]) -> Any:
    if root.op != "concat" or root.dtype not in REALS or len(root.shape) < 2:
        return None
    pieces, dtype = root.pieces(), root.dtype
    if root.value.attrs.axis not in (-2, len(root.shape) - 2):
        return None
    if not all(p.dtype and isinstance(product(p.shape[-2:]), int) for p in pieces):
        return None
    norms = [match_norm(piece, dtype) for piece in pieces]
    inputs = [norm.x if norm else piece for norm, piece in zip(norms, pieces, strict=True)]
    sources = [origin(node, dtype, keep=0) for node in inputs]
    if len({(norm.kind, norm.eps) for norm in norms if norm}) > 1:
        return None
    if whole := _split_into(sources, pieces, dtype):
        joined = reshaped(whole, root.shape)
    elif any(norms) and all(is_projection(node, dtype) for node in sources):
        parts = [bind(reshaped(x, piece.shape)) for x, piece in zip(inputs, pieces, strict=True)]
        joined = relax.op.concat(parts, -2)
    else:
        return None
    if not any(norms):
        return joined
    vectors = [part for norm in norms if norm for part in (norm.weight, norm.bias) if part]
    ends = list(itertools.accumulate(piece.shape[-2] for piece in pieces))

    def head_norms(x: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        return _compute(x, ends, norms, dict(zip(vectors, tensors, strict=True)))

    operands = [joined, *(reshaped(node, root.shape[-1:]) for node in vectors)]
    return builder.call_te(head_norms, *map(bind, operands))


def _split_into(sources: list[Node], pieces: list[Node], dtype: str) -> Node | None:
    """The tensor whose split gave each token's heads of every piece, in order."""
    split = sources[0].args[0] if sources[0].op == "item" else None
    if not split or split.op != "split" or len(split.expr.ty.fields) != len(pieces):
        return None
    for index, (source, piece) in enumerate(zip(sources, pieces, strict=True)):
        if source.op != "item" or source.args[0] is not split or source.value.index != index:
            return None
        if not same(product(source.shape[split.value.attrs.axis :]), product(piece.shape[-2:])):
            return None
    return split.args[0] if split.args[0].dtype == dtype else None


def _compute(
    x: te.Tensor, ends: list[int], norms: list[Norm | None], vectors: dict[Node, te.Tensor]
) -> te.Tensor:
    """The heads before each of `ends` get its norm."""
    common, width = next(filter(None, norms)), int(x.shape[-1])

    def mean(name: str, term: Callable[..., Any]) -> Callable[..., Any]:
        k = te.reduce_axis((0, x.shape[-1]), "k")
        total = te.compute(x.shape[:-1], lambda *head: te.sum(term(*head, k), axis=k), name)
        return lambda *head: total[head] * (1 / width)

    def wide(*index: Any) -> Any:
        return x[index].astype("float32")

    centre = mean("sum", wide) if common.kind == "layer" else None

    def centred(*index: Any) -> Any:
        return wide(*index) - centre(*index[:-1]) if centre else wide(*index)

    variance = mean("squares", lambda *index: centred(*index) * centred(*index))

    def element(*index: Any) -> Any:
        normed = centred(*index) * tirx.rsqrt(variance(*index[:-1]) + common.eps)
        result = wide(*index)
        for end, norm in reversed(list(zip(ends, norms, strict=True))):
            value = normed if norm else wide(*index)
            if norm and norm.weight:
                value *= vectors[norm.weight][index[-1]].astype("float32") + norm.weight_offset
            if norm and norm.bias:
                value += vectors[norm.bias][index[-1]].astype("float32")
            result = tirx.Select(index[-2] < end, value, result)
        return result.astype(x.dtype)

    return te.compute(x.shape, element, "head_norms")
