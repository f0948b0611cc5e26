"""The read floor: a kernel that reads a decode's bytes and computes nothing."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from .. import peer_builds
from ..attention import Inputs
from ..timing import AbsentError, Kernel

BLOCKS_PER_MULTIPROCESSOR = (2, 4, 16)  # the best of these is the floor


@functools.cache
def _launcher() -> Any:
    try:
        library = peer_builds.floor_library(peer_builds.default_folder())
    except FileNotFoundError:
        raise AbsentError("the floor is not built and there is no nvcc") from None
    launch = ctypes.CDLL(str(library)).read_floor
    pointer = ctypes.c_void_p
    launch.argtypes = [pointer, ctypes.c_int64, pointer, ctypes.c_int, pointer]
    return launch


def read(x: Inputs, blocks_per_multiprocessor: int) -> Kernel:
    launch, sink, size = _launcher(), x.ints([0]), x.problem.kv_bytes
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
    blocks = blocks_per_multiprocessor * multiprocessors

    def run(i: int) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if status := launch(x.pages[i].data_ptr(), size, sink.data_ptr(), blocks, stream):
            raise RuntimeError(f"the floor's launch gave CUDA error {status}")

    return Kernel(run, x.copies)
