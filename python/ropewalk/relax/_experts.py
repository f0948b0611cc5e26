"""Splits a product with a stack of weights, as in a mixture of experts, into linear layers."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ._graph import REALS, Kernel, Node, as_rows, same
from ._linear import bare_linear, is_worth_a_transpose

_MOST_EXPERTS = 64  # Each is a call, and an operand of the kernel that joins the results.


def expert_kernels(node: Node, on_cpu: bool, bind: Callable[[Any], Any]) -> list[Kernel]:
    """One for each matrix of the result. `bind` gives a variable for a value."""
    if node.op != "matmul" or len(node.shape) != 3 or len(node.args[1].shape) != 3:
        return []
    x, stack = node.args
    if x.dtype not in REALS or stack.dtype != x.dtype or node.dtype not in (x.dtype, "float32"):
        return []
    if not all(isinstance(size, int) and size for size in stack.shape):
        return []
    (experts, inputs, outputs), rows = stack.shape, node.shape[1]
    if not 1 < experts <= _MOST_EXPERTS or (inputs % 8 and not on_cpu):
        return []
    is_flipped = stack.op == "permute_dims" and stack.axes() == [0, 2, 1]
    weight = stack.args[0] if is_flipped else stack
    if not _is_given(weight) or not (is_flipped or is_worth_a_transpose(weight, rows, on_cpu)):
        return []
    matrices = weight.expr if is_flipped else bind(relax.op.permute_dims(weight.expr, [0, 2, 1]))
    size = outputs * inputs * tvm.DataType(x.dtype).itemsize
    is_shared = len(x.shape) == 2 or same(x.shape[0], 1)
    return [
        bare_linear(
            as_rows(x) if is_shared else relax.op.take(x.expr, relax.prim_value(index), 0, "wrap"),
            relax.op.memory.view(matrices, [outputs, inputs], relative_byte_offset=index * size),
            (rows, outputs),
            "one of a stack",
        )
        for index in range(experts)
    ]


def _is_given(node: Node) -> bool:
    """Whether it is a parameter or a constant, unlike the keys of an attention that was left."""
    while node.op in ("view", "item"):
        node = node.args[0]
    return node.index < 0
