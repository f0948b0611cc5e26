"""Writes a convolution as a linear layer on its windows (im2col), as encoders begin with one."""

import math
from typing import Any

import numpy as np
from tvm import relax

from ._graph import REALS, Node

_LAYOUTS = {"nn.conv1d": ("NCW", "OIW", "NCW"), "nn.conv2d": ("NCHW", "OIHW", "NCHW")}


def as_matmul(node: Node, on_cpu: bool) -> Any:
    if node.op not in _LAYOUTS:
        return None
    attrs, (x, weight) = node.value.attrs, node.args
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != _LAYOUTS[node.op]:
        return None
    if not all(isinstance(size, int) and size for size in (*weight.shape, *node.shape[1:])):
        return None
    inputs, rank = math.prod(weight.shape[1:]), len(x.shape) - 2
    if attrs.groups != 1 or {x.dtype, weight.dtype} != {node.dtype} or node.dtype not in REALS:
        return None
    windows, padding = x.expr, [int(size) for size in attrs.padding]
    if any(padding):
        sides = [size for axis in range(rank) for size in padding[axis::rank]]
        windows = relax.op.nn.pad(windows, [0, 0, 0, 0, *sides])
    for axis in reversed(range(rank)):
        starts = np.arange(node.shape[2 + axis]) * int(attrs.strides[axis])
        taps = np.arange(weight.shape[2 + axis]) * int(attrs.dilation[axis])
        windows = relax.op.take(windows, relax.const(starts[:, None] + taps, "int32"), 2 + axis)
    # [batch, channel, position, tap, ...] becomes [batch, positions, channel, taps].
    order = [0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2)]
    rows = [node.shape[0], math.prod(node.shape[2:]), inputs]
    windows = relax.op.reshape(relax.op.permute_dims(windows, order), rows)
    matrix = relax.op.reshape(weight.expr, [weight.shape[0], inputs])
    if not on_cpu and (extra := -inputs % 8):
        windows = relax.op.nn.pad(windows, [0, 0, 0, 0, 0, extra])
        matrix = relax.op.nn.pad(matrix, [0, 0, 0, extra])
    out = relax.op.permute_dims(relax.op.linear(windows, matrix), [0, 2, 1])
    return relax.op.reshape(out, list(node.shape))
