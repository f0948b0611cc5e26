"""Compile FlashAttention-4's kernels for an H100 into object files, without a GPU."""

from __future__ import annotations

import importlib
import os
import site
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from .shapes import FA4_KERNELS


def import_forward(packages: str) -> Any:
    os.environ["FLASH_ATTENTION_ARCH"] = os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    os.environ |= {"FLASH_ATTENTION_NUM_SMS": "132", "FLASH_ATTENTION_FAKE_TENSOR": "1"}
    site.addsitedir(packages)
    importlib.import_module("torch._dynamo")  # before it could find the stand-in below
    # Triton is imported for an autotuner that never runs here.
    runtime = SimpleNamespace(cache=SimpleNamespace(FileCacheManager=object))
    stand_in: Any = SimpleNamespace(__spec__=None, runtime=runtime)
    sys.modules.setdefault("triton", stand_in)
    return importlib.import_module("flash_attn.cute.interface")._flash_attn_fwd


def export(packages: str, folder: Path) -> None:
    forward = import_forward(packages)
    compiled = forward.compile_cache.cache
    for symbol, (heads, causal, pack_gqa) in FA4_KERNELS.items():
        print(f"compiling {symbol}", flush=True)
        compiled.clear()
        with FakeTensorMode():
            q, k, v, out = (
                torch.empty(
                    1, 2048, n, heads.size, dtype=getattr(torch, heads.dtype), device="cuda"
                )
                for n in (heads.qo, heads.kv, heads.kv, heads.qo)
            )
            forward(q, k, v, causal=causal, pack_gqa=pack_gqa, out=out)
        (kernel,) = compiled.values()
        kernel.export_to_c(object_file_path=str(folder / f"{symbol}.o"), function_name=symbol)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
