"""Open the device that was asked for, or say why that is impossible. There is no fallback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tvm

from ropewalk import _library
from ropewalk._models.errors import UserError
from ropewalk._models.target import best_cpu_arch, checked_arch


def open_device(name: str) -> tvm.runtime.Device:
    if name == "cpu":
        return tvm.cpu()
    if problem := _library.info()["cuda"]["problem"]:
        raise UserError(f"CUDA is unavailable: {problem}")
    try:
        _library.load_tvm_cuda_runtime()
    except (OSError, RuntimeError) as error:
        raise UserError(f"CUDA is unavailable: {error}") from error
    if not tvm.cuda().exist:
        raise UserError("CUDA is unavailable: TVM's runtime finds no GPU")
    return tvm.cuda()


def native_arch(name: str) -> str:
    if name == "cpu":
        return best_cpu_arch()
    return checked_arch(name, "sm_" + open_device(name).compute_version.replace(".", ""))


@contextmanager
def limited_threads() -> Iterator[None]:
    """Keep TVM's threads, on which folders of 0.1.0 run, within the processors that we may use.

    TVM starts one for every second processor of the machine, whatever the quota or affinity.
    More than that would be fragile: each of its kernels waits for all of its threads.
    """
    usable = _library.info()["cpu"]["threads"]
    limits = usable < (os.cpu_count() or 1) // 2 and "TVM_NUM_THREADS" not in os.environ
    if limits:
        os.environ["TVM_NUM_THREADS"] = str(usable)
    try:
        yield
    finally:
        if limits:
            del os.environ["TVM_NUM_THREADS"]
