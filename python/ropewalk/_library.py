"""Finds and loads the shared library, and the parts of TVM's runtime that it may leave out."""

import contextlib
import ctypes
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import tvm_ffi

_FILE_NAME = "libropewalk.so"


def path() -> Path:
    """The library's file: ``ROPEWALK_LIBRARY`` if set, or else the one installed here."""
    if override := os.environ.get("ROPEWALK_LIBRARY"):
        if not Path(override).is_file():
            raise ImportError(f"ROPEWALK_LIBRARY is {override!r}, which is not a file")
        return Path(override).resolve()
    # An editable install spreads the package over two folders.
    candidates = [Path(folder, "lib", _FILE_NAME) for folder in sys.modules["ropewalk"].__path__]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise ImportError(
        f"ropewalk's library is not at {candidates[0]}. Install the package with `pip install .`, "
        f"or set ROPEWALK_LIBRARY to a {_FILE_NAME} that CMake built."
    )


def load() -> None:
    """Registers the global functions, unless some copy of the library already has."""
    # TVM has tried already, and it does not look for libcudart in NVIDIA's wheel.
    if "tvm" in sys.modules and _wheel_cudart():
        with contextlib.suppress(RuntimeError):  # as on a machine with no driver
            load_tvm_cuda_runtime()
    if tvm_ffi.get_global_func("ropewalk.info", allow_missing=True) is not None:
        return
    file = path()
    try:
        ctypes.CDLL(str(file))
    except OSError as error:
        raise ImportError(f"cannot load ropewalk's library {file}: {error}") from error
    if tvm_ffi.get_global_func("ropewalk.info", allow_missing=True) is None:
        raise ImportError(f"{file} is not ropewalk's library: it registered no functions")


@functools.cache
def function(name: str) -> tvm_ffi.Function:
    """The global function ``ropewalk.<name>``."""
    return tvm_ffi.get_global_func(f"ropewalk.{name}")


def info() -> dict[str, Any]:
    """The build and the devices. This starts the CUDA driver, if there is one."""
    return json.loads(function("info")())


def load_tvm_cuda_runtime() -> None:
    """Gives TVM its CUDA device, which it leaves unloaded when it runs without its compiler."""
    import tvm

    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return
    try:
        if cudart := _wheel_cudart():
            ctypes.CDLL(str(cudart))
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))
    except OSError as error:
        raise RuntimeError(
            f"cannot load TVM's CUDA runtime: {error}; ropewalk[cuda] has libcudart"
        ) from error


def _wheel_cudart() -> Path | None:
    files = (Path(folder, "nvidia/cu13/lib/libcudart.so.13") for folder in sys.path)
    return next(filter(Path.is_file, files), None)
