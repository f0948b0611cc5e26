"""`ropewalk info`: the build, the devices, and what is missing. It needs no TVM."""

import ctypes.util
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm_ffi

from . import _library
from ._models.errors import INSTALL_EXTRA, UserError
from ._switch import settings

_MODEL_PACKAGES = "huggingface_hub", "jinja2", "safetensors", "tokenizers"


def describe() -> str:
    info = _library.info()
    cpu, cuda = info["cpu"], info["cuda"]
    lines = [
        ("ropewalk", info["version"]),
        ("library", _library.path()),
        ("tvm-ffi", tvm_ffi.__version__),
        ("ROPEWALK_USE", os.environ.get("ROPEWALK_USE") or "not set"),
        *(("error", text) for text in settings.PROBLEMS),
        ("CPU", f"{cpu['instruction_set']}, {cpu['threads']} threads"),
        ("CUDA kernels", cuda["architectures"] if cuda["built"] else "not built"),
        *((f"GPU {index}", device) for index, device in enumerate(cuda["devices"])),
        *_tvm(has_gpu=bool(cuda["devices"])),
        *(("missing", text) for text in _missing(cuda)),
    ]
    return "\n".join(f"{name + ':':15}{value}" for name, value in lines)


def _tvm(has_gpu: bool) -> Iterator[tuple[str, Any]]:
    try:
        import tvm
    except Exception as error:  # Beside the wrong tvm-ffi, it fails in many ways.
        reason = " ".join(str(error).split())
        yield "missing", f"TVM, for the cache and for models ({reason}). Plain functions work"
        return
    from ._models.compile_cache import cache_folder, has_compiler
    from ._models.devices import open_device

    yield "TVM", f"{tvm.__version__}, {'with its compiler' if has_compiler() else 'runtime only'}"
    yield "compile cache", cache_folder()
    if tvm.__version__.startswith("0.27.") and not tvm_ffi.__version__.startswith("0.1.14"):
        yield "missing", "tvm-ffi 0.1.14, without which this TVM crashes on float16 for CUDA"
    if has_gpu:
        try:
            open_device("cuda")
        except UserError as error:
            yield "missing", f"TVM's CUDA device. {error}"


def _missing(cuda: dict[str, Any]) -> Iterator[str]:
    if cuda["problem"]:
        yield f"CUDA: {cuda['problem']}"
    if cuda["devices"] and not _has_nvidia_library("cublasLt"):
        yield "cuBLASLt, which speeds up long prompts; ropewalk[cuda] has it"
    if absent := [name for name in _MODEL_PACKAGES if not importlib.util.find_spec(name)]:
        yield f"{', '.join(absent)}, for `ropewalk generate`; {INSTALL_EXTRA}"


def _has_nvidia_library(name: str) -> bool:
    in_wheels = (
        file for place in sys.path for file in Path(place).glob(f"nvidia/*/lib/lib{name}.so.*")
    )
    return any(in_wheels) or ctypes.util.find_library(name) is not None
