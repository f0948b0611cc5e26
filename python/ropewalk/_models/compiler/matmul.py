# mypy: ignore-errors
"""`out = x @ weight.T + bias` for any number of rows, always summed in float32.

TVM schedules no CPU matrix product with a dynamic row count, so that one is written out. TVMScript
reads annotations as values, which mypy cannot follow.
"""

import functools
import math

from tvm import te, tirx
from tvm.script import tirx as T

_WARP = 32
_WARPS_IN_BLOCK = 8


@functools.cache
def cpu_panels(
    outputs: int, inputs: int, panel: int, weight_dtype: str, out_dtype: str
) -> tirx.PrimFunc:
    """Each thread takes panels of output features and keeps a tile of sums in registers.

    Whole tiles and left-over rows add in the same order, so a row's place cannot change its bits.
    """
    panels = -(-outputs // panel)
    tile_rows = 8 if panel == 32 else 6

    @T.macro
    def tile(x, weight, bias, out, p, first, height):
        with T.sblock():
            T.reads()
            T.writes()
            sums = T.sblock_alloc_buffer((height, panel), "float32", scope="local")
            for i in T.unroll(height):
                for j in T.vectorized(panel):
                    sums[i, j] = T.float32(0)
            for k in range(inputs):
                for i in T.unroll(height):
                    for j in T.vectorized(panel):
                        sums[i, j] = sums[i, j] + x[first + i, k] * T.Cast(
                            "float32", weight[p, k, j]
                        )
            for i in T.unroll(height):
                if (p + 1) * panel <= outputs:
                    for j in T.vectorized(panel):
                        out[first + i, p * panel + j] = T.Cast(
                            out_dtype, sums[i, j] + bias[p * panel + j]
                        )
                else:
                    for j in T.unroll(outputs % panel):
                        out[first + i, p * panel + j] = T.Cast(
                            out_dtype, sums[i, j] + bias[p * panel + j]
                        )

    @T.prim_func(private=True, s_tir=True)
    def matmul(
        x_handle: T.handle, weight_handle: T.handle, bias_handle: T.handle, out_handle: T.handle
    ):
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        rows = T.int64()
        x = T.match_buffer(x_handle, (rows, T.int64(inputs)), "float32")
        weight = T.match_buffer(
            weight_handle, (T.int64(panels), T.int64(inputs), T.int64(panel)), weight_dtype
        )
        bias = T.match_buffer(bias_handle, (T.int64(outputs),), "float32")
        out = T.match_buffer(out_handle, (rows, T.int64(outputs)), out_dtype)
        for p in T.parallel(T.int64(panels)):
            for whole in range(rows // tile_rows):
                tile(x, weight, bias, out, p, whole * tile_rows, tile_rows)
            for left in range(rows % tile_rows):
                tile(x, weight, bias, out, p, rows // tile_rows * tile_rows + left, 1)

    return matmul


@functools.cache
def cuda_few_rows(
    outputs: int, inputs: int, dtype: str, weight_dtype: str, out_dtype: str
) -> tirx.PrimFunc:
    """One warp for each result. Rows vary fastest in the grid, so they share weights through L2."""
    lanes = math.gcd(inputs, 4 if "float32" in (dtype, weight_dtype) else 8)
    steps = -(-inputs // (_WARP * lanes))
    blocks = -(-outputs // _WARPS_IN_BLOCK)

    @T.macro
    def dot(x, weight, bias, out, row, feature, lane):
        with T.sblock():
            T.reads()
            T.writes()
            total = T.sblock_alloc_buffer((1,), "float32", scope="local")
            x_part = T.sblock_alloc_buffer((lanes,), dtype, scope="local")
            weight_part = T.sblock_alloc_buffer((lanes,), weight_dtype, scope="local")
            total[0] = T.float32(0)
            for step in range(steps):
                start = T.meta_var((step * _WARP + lane) * lanes)
                if start < inputs:
                    for k in T.vectorized(lanes):
                        x_part[k] = x[row, start + k]
                    for k in T.vectorized(lanes):
                        weight_part[k] = weight[feature, start + k]
                    for k in T.unroll(lanes):
                        total[0] += T.Cast("float32", x_part[k]) * T.Cast("float32", weight_part[k])
            for level in T.unroll(5):
                total[0] += T.tvm_warp_shuffle_down(
                    T.uint32(0xFFFFFFFF), total[0], 16 >> level, _WARP, _WARP
                )
            if lane == 0:
                out[row, feature] = T.Cast(out_dtype, total[0] + bias[feature])

    @T.prim_func(private=True, s_tir=True)
    def matvec(
        x_handle: T.handle, weight_handle: T.handle, bias_handle: T.handle, out_handle: T.handle
    ):
        T.func_attr({"tirx.noalias": True, "tirx.is_scheduled": True})
        rows = T.int64()
        x = T.match_buffer(x_handle, (rows, T.int64(inputs)), dtype)
        weight = T.match_buffer(weight_handle, (T.int64(outputs), T.int64(inputs)), weight_dtype)
        bias = T.match_buffer(bias_handle, (T.int64(outputs),), "float32")
        out = T.match_buffer(out_handle, (rows, T.int64(outputs)), out_dtype)
        for row in T.thread_binding(rows, "blockIdx.x"):
            for block in T.thread_binding(T.int64(blocks), "blockIdx.y"):
                for warp in T.thread_binding(T.int64(_WARPS_IN_BLOCK), "threadIdx.y"):
                    for lane in T.thread_binding(T.int64(_WARP), "threadIdx.x"):
                        if block * _WARPS_IN_BLOCK + warp < outputs:
                            dot(x, weight, bias, out, row, block * _WARPS_IN_BLOCK + warp, lane)

    return matvec


def cuda_many_rows(x: te.Tensor, weight: te.Tensor, bias: te.Tensor, out_dtype: str) -> te.Tensor:
    """Left to dlight, which sums on the tensor cores in the type of the product: so widen first."""
    shape = (x.shape[0], weight.shape[0])
    k = te.reduce_axis((0, x.shape[1]), "k")
    product = te.compute(
        shape,
        lambda i, j: te.sum(x[i, k].astype("float32") * weight[j, k].astype("float32"), axis=k),
        "product",
    )
    return te.compute(shape, lambda i, j: (product[i, j] + bias[j]).astype(out_dtype), "out")
