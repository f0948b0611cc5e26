"""FlashInfer's decode kernels, if it is installed. Its planning runs before the clock starts."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any

import torch

from ..attention import Inputs
from ..shapes import PAGE_SIZE
from ..timing import AbsentError, Kernel


def installed() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


@functools.cache
def package() -> Any:
    if not installed():
        raise AbsentError("flashinfer-python is not installed")
    return importlib.import_module("flashinfer")


def _workspace(x: Inputs) -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=x.device)


def _dtypes(x: Inputs) -> dict[str, torch.dtype]:
    return {"q_data_type": x.dtype, "kv_data_type": x.dtype}


def decode(x: Inputs) -> Kernel:
    heads = x.problem.heads
    wrapper = package().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(x), "HND", use_tensor_cores=True, backend="fa2"
    )
    table = (x.page_indptr, x.page_indices, x.last_page_len)
    wrapper.plan(*table, heads.qo, heads.kv, heads.size, PAGE_SIZE, **_dtypes(x))
    return x.kernel(lambda i: wrapper.run(x.q, x.pages[i], out=x.out))


def decode_xqa(x: Inputs) -> Kernel:
    run = package().decode.xqa_batch_decode_with_kv_cache
    table = x.block_table()
    arguments = (_workspace(x), table, x.ints(x.problem.keys), max(x.problem.keys), x.scale)
    return x.kernel(lambda i: run(x.q, x.pages[i], *arguments, out=x.out, kv_layout="HND"))


def decode_persistent(x: Inputs) -> Kernel:
    heads = x.problem.heads
    wrapper = package().BatchAttention("HND")
    table = (x.q_indptr, x.page_indptr, x.page_indices, x.ints(x.problem.keys))
    wrapper.plan(*table, heads.qo, heads.kv, heads.size, heads.size, PAGE_SIZE, **_dtypes(x))
    lse = torch.empty(x.q.shape[:2], device=x.device)
    return x.kernel(lambda i: wrapper.run(x.q, x.pages[i], out=x.out, lse=lse))
