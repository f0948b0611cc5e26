"""DLPack tensors that no array library would make: any strides, byte offset, dtype or device."""

import ctypes
import dataclasses
import os

import numpy as np
import tvm_ffi

# DLPack's type code and bits.
DTYPES = {
    "int8": (0, 8),
    "int16": (0, 16),
    "int32": (0, 32),
    "int64": (0, 64),
    "uint32": (1, 32),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
DEVICE_TYPES = {"cpu": 1, "cuda": 2, "vulkan": 7}

# Guard bytes catch stray writes. Without them, AddressSanitizer catches stray reads too.
GUARD = 0 if "asan" in os.environ.get("LD_PRELOAD", "") else 256


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("numbers", ctypes.c_int64 * 64),  # ours: what `shape` and `strides` point to
    )


_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Memory:
    """Bytes between two guards, on either device."""

    def __init__(self, content, device):
        self.size = content.size
        self.before = np.full(self.size + 2 * GUARD, 0xA5, np.uint8)
        self.before[GUARD : GUARD + self.size] = content
        if device == "cpu":
            self._bytes = self.before.copy()
            self.address = self._bytes.ctypes.data + GUARD
        else:
            import torch

            self._bytes = torch.from_numpy(self.before).to(device)
            self.address = self._bytes.data_ptr() + GUARD

    def changed(self):
        """The positions of the bytes that differ now; a guard's lie outside [0, size)."""
        now = self._bytes if isinstance(self._bytes, np.ndarray) else self._bytes.cpu().numpy()
        return np.flatnonzero(now != self.before) - GUARD


@dataclasses.dataclass
class RawTensor:
    dtype: str
    shape: list
    strides: list
    device: str
    memory: Memory = dataclasses.field(default=None, repr=False)
    byte_offset: int = 0

    @property
    def itemsize(self):
        return DTYPES[self.dtype][1] // 8

    def element_bytes(self):
        """[elements, itemsize]: where each byte lies, counted from the first element."""
        offsets = np.zeros((), np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride * self.itemsize
        return offsets.reshape(-1, 1) + np.arange(self.itemsize)

    def lend(self):
        """A tvm_ffi tensor. It owns its description, but not the memory."""
        address = _libc.malloc(ctypes.sizeof(_ManagedTensor))
        managed = _ManagedTensor.from_address(address)
        managed.data, managed.byte_offset = self.memory.address, self.byte_offset
        managed.device_type, managed.device_id = DEVICE_TYPES[self.device], 0
        managed.code, managed.bits, managed.lanes = *DTYPES[self.dtype], 1
        rank = managed.ndim = len(self.shape)
        managed.numbers[: 2 * rank] = [*self.shape, *self.strides]
        managed.shape = address + _ManagedTensor.numbers.offset
        managed.strides = managed.shape + 8 * rank
        managed.deleter = ctypes.cast(_libc.free, ctypes.c_void_p)
        return tvm_ffi.from_dlpack(_new_capsule(address, _CAPSULE_NAME, None))
