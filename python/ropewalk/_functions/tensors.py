"""Hands any DLPack tensor to a kernel without a copy, and makes outputs of the caller's kind."""

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm_ffi

from .. import _library
from . import dlpack

Tensor = Any  # whatever has ``__dlpack__``


class _NoTorchTensor:
    pass


# tvm_ffi has imported PyTorch if it is installed, so a later import cannot be missed.
torch: Any = sys.modules.get("torch")
TorchTensor: Any = torch.Tensor if torch else _NoTorchTensor

MAX_COUNT = 1 << 30  # kMaxCount of core/limits.h

_CPU = tvm_ffi.DLDeviceType.kDLCPU
_LEGACY_DEFAULT_STREAM = 1  # as `__dlpack__` spells it


def borrow(tensor: Tensor, written: bool = False) -> tuple[Any, bool]:
    """``tensor`` in a form that tvm-ffi takes, and whether it may be written.

    Raises BufferError for a tensor that DLPack cannot describe, or gives as a copy though it is
    to be ``written``.
    """
    if isinstance(tensor, np.ndarray):
        return _borrow_array(np.asarray(tensor)), tensor.flags.writeable
    if isinstance(tensor, TorchTensor | tvm_ffi.Tensor):
        return tensor, True
    borrowed, flags = _borrow_foreign(tensor, written)
    # Not every producer admits to a copy, but two copies that are alive have two addresses.
    if written and (
        flags & dlpack.IS_COPIED
        or (
            all(borrowed.shape)
            and _borrow_foreign(tensor, True)[0].data_ptr() != borrowed.data_ptr()
        )
    ):
        raise BufferError("its __dlpack__ gives a copy, so the result would be lost")
    return borrowed, not flags & dlpack.READ_ONLY


def borrow_argument(subject: str, tensor: Tensor, written: bool) -> Any:
    """As `borrow`, with errors that name the function and the argument in ``subject``."""
    try:
        borrowed, writable = borrow(tensor, written)
    except BufferError as error:
        raise TypeError(f"{subject} cannot go through DLPack: {error}") from error
    if written and not writable:
        raise ValueError(f"{subject} is read-only, expected a writable tensor")
    return borrowed


def _borrow_array(array: np.ndarray) -> tvm_ffi.Tensor:
    if array.dtype.kind in "fiu" and array.dtype.isbuiltin == 1 and array.flags.writeable:
        return tvm_ffi.from_dlpack(array)
    type_code = dlpack.TYPE_CODES.get(array.dtype.name)
    if type_code is None and (array.dtype.kind not in "fiub" or not array.dtype.isnative):
        raise BufferError(f"its dtype is {array.dtype}")
    # An alias that NumPy is willing to export: writable, and of a type that it knows.
    interface = {
        "version": 3,
        "data": (array.ctypes.data, False),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str if type_code is None else f"u{array.itemsize}",
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).__dlpack__()
    if type_code is not None:
        dlpack.set_type_code(capsule, type_code)
    return tvm_ffi.from_dlpack(capsule)


def _borrow_foreign(tensor: Tensor, written: bool) -> tuple[tvm_ffi.Tensor, int]:
    device_type, device_index = tensor.__dlpack_device__()
    ordering = {}
    if device_type != _CPU:
        # The owner then queues its pending work ahead of the stream that we launch on.
        stream = tvm_ffi.get_raw_stream(tvm_ffi.Device(int(device_type), device_index))
        ordering["stream"] = stream or _LEGACY_DEFAULT_STREAM
    in_place = {"copy": False} if written else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **in_place, **ordering)
    except TypeError:  # DLPack before 1.0
        capsule = tensor.__dlpack__(**ordering)
    flags = dlpack.flags(capsule)
    return tvm_ffi.from_dlpack(capsule), flags


def width_of(tensor: Tensor) -> int:
    """The last dimension; 0 for what is no tensor, which the kernel will refuse by name."""
    try:
        shape = getattr(tensor, "shape", None)  # PyTorch builds it anew for each look
        return (borrow(tensor)[0].shape if shape is None else shape)[-1]
    except (AttributeError, BufferError, IndexError):
        return 0


def empty_like(like: Tensor) -> Tensor:
    return empty_rows(like, None)


def empty_rows(like: Tensor, width: int | None) -> Tensor:
    """As ``like``, but for the last dimension, if a ``width`` is given."""
    try:
        if not isinstance(like, TorchTensor):
            return _empty(like, (width_of(like) if width is None else width,))
        if width is None or (len(shape := like.shape) == 3 and shape[2] == width):
            return torch.empty_like(like, memory_format=torch.contiguous_format)
        return like.new_empty((*shape[:-1], width))
    except (MemoryError, RuntimeError):
        # The kernel would have refused these rows, had there been room for its output.
        if math.prod(like.shape[:-1]) <= MAX_COUNT:
            raise
        raise ValueError(
            f"ropewalk: an input has shape {list(like.shape)}, expected at most the limit of "
            f"{MAX_COUNT} tokens times heads"
        ) from None


def empty_lse(like: Tensor) -> Tensor:
    """One float32 for each row of ``like``."""
    if isinstance(like, TorchTensor):
        return like.new_empty(like.shape[:-1], dtype=torch.float32)
    return _empty(like, (), "float32")


def _empty(like: Tensor, last_dims: tuple[int, ...], dtype: str | None = None) -> Tensor:
    if isinstance(like, np.ndarray):
        return np.empty((*like.shape[:-1], *last_dims), dtype or like.dtype)
    try:
        like = borrow(like)[0]
    except (AttributeError, BufferError):
        return None  # the kernel will refuse ``like`` by name
    import tvm

    if like.device.dlpack_device_type() != _CPU:
        _library.load_tvm_cuda_runtime()
    return tvm.runtime.empty((*like.shape[:-1], *last_dims), dtype or like.dtype, like.device)


def as_kind_of(like: Tensor, output: Tensor) -> Tensor:
    """A filled ``output`` as a tensor of the library that made ``like``, if that can import it."""
    if type(output) is type(like) or not isinstance(output, tvm_ffi.Tensor):
        return output
    if isinstance(like, tvm_ffi.Tensor):
        return output
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    return library.from_dlpack(output) if hasattr(library, "from_dlpack") else output
