"""Which peers take part in an attention problem, each as `FAMILY` or `FAMILY/VARIANT`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import torch

from .attention import Attention, Inputs
from .peers import flashinfer, floor, hopper, pytorch, stock
from .shapes import FA4_KERNELS, MLA_PAGE_SIZE, STOCK_HEADS, fa4_symbol
from .timing import Kernel

Calls = dict[str, Callable[[Inputs], Kernel]]

MOST_ROWS_TO_SPLIT = 4096  # tokens x heads; more fill the GPU unsplit


def runs_hopper_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or os.environ.get("ROPEWALK_CUDA_PATH") == "sm80":
        return False
    return torch.cuda.get_device_capability(device)[0] == 9


def flash_attention(problem: Attention, on_hopper: bool) -> Calls:
    """The peers that use the same instructions as the kernels of ours that run."""
    if not on_hopper:
        return {"fa2": pytorch.fa2} if problem.is_uniform and problem.layout != "mla" else {}
    if problem.layout == "ragged":
        calls: Calls = {"fa3": partial(hopper.fa3, splits=1)}
        for name, pack_gqa in (("fa4", False), ("fa4/packed", True)):
            symbol = fa4_symbol(problem.heads, problem.causal, pack_gqa)
            if problem.is_uniform and symbol in FA4_KERNELS:
                calls[name] = partial(hopper.fa4, symbol=symbol)
        return calls
    calls = {"fa3": partial(hopper.fa3, splits=0)}
    if sum(problem.queries) * problem.heads.qo <= MOST_ROWS_TO_SPLIT:
        calls["fa3/32 splits"] = partial(hopper.fa3, splits=32)
    same_queries = len(set(problem.queries)) == 1
    if problem.layout == "mla" and problem.page_size == MLA_PAGE_SIZE and same_queries:
        calls["flashmla"] = hopper.flashmla
    return calls


def others(problem: Attention, group: str, on_hopper: bool) -> Calls:
    """Those that are slow to start or to run, so that only some groups have them."""
    calls: Calls = {}
    if group in ("decode", "mla") and problem.is_decode:
        for blocks in floor.BLOCKS_PER_MULTIPROCESSOR:
            calls[f"floor/{blocks}"] = partial(floor.read, blocks_per_multiprocessor=blocks)
    if group == "decode" and flashinfer.installed():
        calls["flashinfer/fa2"] = flashinfer.decode
        calls["flashinfer/xqa"] = flashinfer.decode_xqa
        calls["flashinfer/persistent"] = flashinfer.decode_persistent
    if group in ("prefill", "encoder") and problem.is_uniform and on_hopper:
        calls["cudnn"] = pytorch.cudnn
    if group in ("decode", "prefill", "paged-prefill") and problem.heads in STOCK_HEADS:
        calls["tvm"] = stock.attention
    return calls
