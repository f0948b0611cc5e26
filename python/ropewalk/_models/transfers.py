"""A step's few integers on their way to the device and back.

The memory is kept from step to step, since a GPU is slow to allocate it.
"""

import ctypes
import struct
import time
from collections.abc import Iterable

import numpy as np
import tvm
import tvm_ffi

_copy = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromTo")  # Queued on a GPU, not awaited.
_view = tvm_ffi.get_global_func("vm.builtin.reshape")
_CUDA_HOST = 3  # DLPack's device type for pinned memory
_LONGEST_POLL = 0.05  # seconds


class Upload:
    def __init__(self, device: tvm.runtime.Device) -> None:
        self._storage = tvm.runtime.empty((128,), "int32", device)
        self._values: list[int] = []

    def __call__(self, numbers: Iterable[int]) -> tvm.runtime.Tensor:
        values = list(numbers)
        if len(values) != len(self._values):
            if len(values) > self._storage.shape[0]:
                self._storage = tvm.runtime.empty((2 * len(values),), "int32", self._storage.device)
            # Pageable, so that CUDA has read it by the time that the copy returns.
            self._host = np.empty(len(values), np.int32)
            self._staged = tvm_ffi.from_dlpack(self._host)
            self._tensor = _view(self._storage, [len(values)])
        if values != self._values:
            self._values = values
            struct.pack_into(f"{len(values)}i", self._host.data, 0, *values)  # Faster than NumPy.
            _copy(self._staged, self._tensor)
        return self._tensor


class Download:
    """Up to `capacity` tokens, which the host can await while later work is queued behind them."""

    def __init__(self, device: tvm.runtime.Device, capacity: int) -> None:
        self._device = device
        host = tvm.cpu() if device == tvm.cpu() else tvm.device(_CUDA_HOST)
        self._storages = [tvm.runtime.empty((capacity,), "int32", each) for each in (device, host)]
        self._length = 0

    def destination(self, length: int) -> tvm.runtime.Tensor:
        if length != self._length:
            self._length = length
            self.tensor, self._pinned = (_view(each, [length]) for each in self._storages)
            self._host = (ctypes.c_int32 * length).from_address(self._pinned.data_ptr())
        return self.tensor

    def start(self) -> None:
        ctypes.memset(self._host, 0xFF, 4 * self._length)
        _copy(self.tensor, self._pinned)

    def wait(self) -> list[int]:
        """TVM has no events, so this watches for the last -1 to go. A sync reports any fault."""
        host, deadline = self._host, time.perf_counter() + _LONGEST_POLL
        while host[-1] < 0 or min(values := host[:]) < 0:
            if time.perf_counter() > deadline:
                self._device.sync()
                return list(host)
        return list(values)
