"""FlashAttention-3, FlashAttention-4 and FlashMLA. Their planning runs before the clock starts."""

from __future__ import annotations

import functools
from typing import Any

import torch
import tvm_ffi

from ..attention import MLA_VALUE_SIZE, Inputs
from ..peer_builds import default_folder
from ..peer_downloads import FA3_OPS, FA4_LIBRARY, FLASHMLA_OPS
from ..timing import AbsentError, Kernel


def _path(library: str) -> str:
    path = default_folder() / library
    if not path.exists():
        raise AbsentError("it is not built: run python -m benchmarks.gpu.peer_builds")
    return str(path)


@functools.cache
def _ops(name: str) -> Any:
    torch.ops.load_library(_path(f"{name}.abi3.so"))
    return getattr(torch.ops, name)


@functools.cache
def _fa4_module() -> Any:
    return tvm_ffi.load_module(_path(FA4_LIBRARY))


def fa3(x: Inputs, splits: int) -> Kernel:
    """With `splits` of 0 it chooses for itself."""
    ops, problem = _ops(FA3_OPS), x.problem
    most_queries, most_keys = max(problem.queries), max(problem.keys)
    q, q_v, kv_indptr, lengths, table, plan = x.q, None, None, None, None, None
    if problem.layout == "ragged":
        k, v, kv_indptr = [x.k], [x.v], x.kv_indptr
    else:
        if problem.layout == "mla":
            # Its keys are the RoPE part alone, and q_v multiplies the values.
            q, q_v = x.q[..., MLA_VALUE_SIZE:], x.q[..., :MLA_VALUE_SIZE]
            k = [pool.unsqueeze(2)[..., MLA_VALUE_SIZE:] for pool in x.pages]
            v = [pool.unsqueeze(2)[..., :MLA_VALUE_SIZE] for pool in x.pages]
        else:
            k, v = ([pool[:, side].transpose(1, 2) for pool in x.pages] for side in (0, 1))
        lengths, table = x.ints(problem.keys), x.block_table()
        plan = ops.get_scheduler_metadata(
            len(problem.keys), most_queries, most_keys, problem.heads.qo, problem.heads.kv,
            q.shape[2], problem.value_size, x.dtype, lengths, x.q_indptr, None, None, None, None,
            problem.page_size, 0, problem.causal, -1, -1, False, splits, None, 0,
        )  # fmt: skip

    def run(i: int) -> torch.Tensor:
        return ops.fwd(
            q, k[i], v[i], None, None, q_v, x.out, x.q_indptr, kv_indptr, None, None, lengths,
            most_queries, most_keys, table, None, None, None, None, None, None, None, None,
            x.scale, problem.causal, -1, -1, 0.0, True, plan, splits, None, 0, None, 1, 0, None,
        )[0]  # fmt: skip

    return x.returning(run)


def fa4(x: Inputs, symbol: str) -> Kernel:
    kernel = _fa4_module()[symbol]
    tensors = [t.unflatten(0, (len(x.problem.keys), -1)) for t in (x.q, x.k, x.v, x.out)]
    unused = (*[None] * 9, (None, None), None, None, None)
    return x.kernel(lambda _: kernel(*tensors, None, x.scale, *unused))


def flashmla(x: Inputs) -> Kernel:
    decode = _ops(FLASHMLA_OPS).dense_decode_fwd
    q = x.q.unflatten(0, (len(x.problem.keys), -1))
    keys = [pool.unsqueeze(2) for pool in x.pages]
    rest = (MLA_VALUE_SIZE, x.ints(x.problem.keys), x.block_table(), x.scale, x.problem.causal)
    plan = decode(q, keys[0], *rest, None, None, None)[2:]
    return x.returning(lambda i: decode(q, keys[i], *rest, *plan, None)[0])
