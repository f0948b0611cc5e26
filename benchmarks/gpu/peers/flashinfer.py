"""FlashInfer's back ends. Its planning step runs before the clock starts."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import warnings
from typing import Any

import torch

from ..attention import MLA_VALUE_SIZE, Inputs
from ..shapes import PAGE_SIZE
from ..timing import AbsentError, Kernel


@functools.cache
def package() -> Any:
    if importlib.util.find_spec("flashinfer") is None:
        raise AbsentError("flashinfer-python is not installed")
    return importlib.import_module("flashinfer")


def _workspace(x: Inputs) -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=x.device)


def _dtypes(x: Inputs) -> dict[str, torch.dtype]:
    return {"q_data_type": x.dtype, "kv_data_type": x.dtype}


def decode(x: Inputs, backend: str) -> Kernel:
    heads = x.problem.heads
    wrapper = package().BatchDecodeWithPagedKVCacheWrapper(
        _workspace(x), "HND", use_tensor_cores=True, backend=backend
    )
    table = (x.page_indptr, x.page_indices, x.last_page_len)
    wrapper.plan(*table, heads.qo, heads.kv, heads.size, PAGE_SIZE, **_dtypes(x))
    return x.kernel(lambda i: wrapper.run(x.q, x.pages[i], out=x.out))


def decode_xqa(x: Inputs) -> Kernel:
    run = package().decode.xqa_batch_decode_with_kv_cache
    table = torch.nn.utils.rnn.pad_sequence(x.page_indices.split(x.page_counts), batch_first=True)
    arguments = (_workspace(x), table, x.ints(x.problem.keys), max(x.problem.keys), x.scale)
    return x.kernel(lambda i: run(x.q, x.pages[i], *arguments, out=x.out, kv_layout="HND"))


def decode_persistent(x: Inputs) -> Kernel:
    heads = x.problem.heads
    wrapper = package().BatchAttention("HND")
    table = (x.q_indptr, x.page_indptr, x.page_indices, x.ints(x.problem.keys))
    wrapper.plan(*table, heads.qo, heads.kv, heads.size, heads.size, PAGE_SIZE, **_dtypes(x))
    lse = torch.empty(x.q.shape[:2], device=x.device)
    return x.kernel(lambda i: wrapper.run(x.q, x.pages[i], out=x.out, lse=lse))


def prefill(x: Inputs, backend: str) -> Kernel:
    heads = x.problem.heads
    sizes = (heads.qo, heads.kv, heads.size)
    options = {"causal": x.problem.causal, **_dtypes(x)}
    if x.problem.layout == "ragged":
        ragged = package().BatchPrefillWithRaggedKVCacheWrapper(_workspace(x), backend=backend)
        ragged.plan(x.q_indptr, x.kv_indptr, *sizes, **options)
        return x.kernel(lambda _: ragged.run(x.q, x.k, x.v, out=x.out))
    paged = package().BatchPrefillWithPagedKVCacheWrapper(_workspace(x), "HND", backend=backend)
    table = (x.q_indptr, x.page_indptr, x.page_indices, x.last_page_len)
    paged.plan(*table, *sizes, PAGE_SIZE, **options)
    return x.kernel(lambda i: paged.run(x.q, x.pages[i], out=x.out))


def mla(x: Inputs, backend: str) -> Kernel:
    # Of its two ways to pass the tensors, FlashInfer warns of the older. The kernel is the same.
    warnings.filterwarnings("ignore", message=".*MLA.*")
    heads = x.problem.heads
    parts = (MLA_VALUE_SIZE, heads.size - MLA_VALUE_SIZE)
    wrapper = package().mla.BatchMLAPagedAttentionWrapper(_workspace(x), backend=backend)
    table = (x.q_indptr, x.page_indptr, x.page_indices, x.ints(x.problem.keys))
    wrapper.plan(*table, heads.qo, *parts, PAGE_SIZE, False, x.scale, x.dtype, x.dtype)
    q = x.q.split(parts, -1)
    return x.kernel(lambda i: wrapper.run(*q, *x.pages[i].split(parts, -1), out=x.out))
