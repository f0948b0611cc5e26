"""The two fields of a DLPack capsule that no library lets us reach.

NumPy will not export bfloat16 or FP8, and tvm-ffi can neither change the dtype of a strided tensor
nor tell that one is read-only or a copy. The structs are those of dlpack.h, up to the field that we
need.
"""

import ctypes
from typing import Any

TYPE_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
READ_ONLY, IS_COPIED = 1, 2

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def set_type_code(capsule: Any, code: int) -> None:
    """``capsule`` is an unversioned one."""
    _DLTensor.from_address(_pointer_of(capsule, b"dltensor")).type_code = code


def flags(capsule: Any) -> int:
    try:
        address = _pointer_of(capsule, b"dltensor_versioned")
    except ValueError:  # an unversioned capsule, which has no flags
        return 0
    return int(_DLManagedTensorVersioned.from_address(address).flags)
