"""TVM's own kernels, as `peer_builds` compiled them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tvm
from tvm_ffi import Shape

from .. import peer_builds
from ..attention import Inputs
from ..reference import ROPE_THETA
from ..shapes import PAGE_SIZE, Heads
from ..timing import AbsentError, Kernel

NO_ROPE = (0, 1.0, ROPE_THETA)
COMPILE_CALLBACK = "tvm_callback_cuda_compile"


@functools.cache
def _module(heads: Heads) -> Any:
    library = peer_builds.stock_path(peer_builds.default_folder(), heads)
    if not library.exists():
        raise AbsentError("TVM's kernels are not built: run python -m benchmarks.gpu.peer_builds")
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is None:
        # Without its compiler, TVM leaves this library unloaded.
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    # A module exported without a GPU holds CUDA source, which TVM compiles as it loads it.
    machine_code = library.with_suffix(".fatbin").read_bytes()
    compile_cuda = tvm.get_global_func(COMPILE_CALLBACK, allow_missing=True)
    tvm.register_global_func(COMPILE_CALLBACK, lambda _: machine_code, override=True)
    try:
        return tvm.runtime.load_module(str(library))
    finally:
        if compile_cuda is not None:
            tvm.register_global_func(COMPILE_CALLBACK, compile_cuda, override=True)


def attention(x: Inputs) -> Kernel:
    problem, module = x.problem, _module(x.problem.heads)
    results = (x.out, torch.empty(x.q.shape[:2], device=x.device))
    q_positions, k_starts = x.ints([0] * len(x.q)), x.ints([0] * len(problem.keys))
    options = (int(problem.causal), *NO_ROPE, x.scale)
    if problem.layout == "ragged":
        ragged = module["ragged"]
        tensors = (x.q, x.q_indptr, x.k, x.v, x.kv_indptr, q_positions, k_starts)
        return x.kernel(lambda _: ragged(*tensors, *results, *options))
    rest = (x.page_indptr, x.page_indices, x.last_page_len, k_starts, q_positions, *results)
    if problem.is_decode:
        decode = module["decode"]
        return x.kernel(lambda i: decode(x.q, x.pages[i], *rest, *NO_ROPE, x.scale))
    prefill = module["prefill"]
    return x.kernel(lambda i: prefill(x.q, x.q_indptr, x.pages[i], *rest, *options))


def create_cache(
    heads: Heads, layers: int, sizes: tuple[int, int, int], filled: Callable[[], bool]
) -> Any:
    """TVM's cache on TVM's kernels. `sizes` are the batch, the capacity and the chunk."""
    module = _module(heads)

    def once_filled(name: str) -> list[Any]:
        # Filling needs the appends alone, and would take a minute with these kernels' prefill.
        kernel = module[name]
        return ["tirx", lambda *arguments: kernel(*arguments) if filled() else None]

    def never_called(*_: object) -> None:
        raise NotImplementedError("no row needs this slot of TVM's cache")

    create = tvm.get_global_func("vm.builtin.paged_attention_kv_cache_create")
    shapes = (Shape((*sizes, PAGE_SIZE, 0)), Shape((0, layers)))
    layout = (heads.qo, heads.kv, heads.size, heads.size, Shape((0,) * layers), False)
    rope = (1, 1.0, ROPE_THETA, None)
    like = tvm.runtime.empty((), heads.dtype, tvm.cuda())
    attend = (once_filled("ragged"), once_filled("prefill"), ["tirx", module["decode"]])
    windows_trees_mla: tuple[list[Any], ...] = ([],) * 5
    return create(
        *shapes, *layout, *rope, like, module["append"], None, *attend, *windows_trees_mla,
        [module["merge"]], module["split_rotary"], module["copy_page"], never_called, never_called,
    )  # fmt: skip
