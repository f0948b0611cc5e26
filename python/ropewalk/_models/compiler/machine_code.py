"""Put GPU machine code into an exported library, with no GPU present.

Without a driver TVM exports CUDA source, which the host must then compile through Python. Its CUDA
module can hold a fat binary just as well, so this swaps one for the other in the serialised module.
"""

import io
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tvm

from ropewalk._models.errors import UserError

Assembler = Callable[[str], bytes]

_KEEP_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"


def find_assembler(arch: str) -> Assembler:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin"):
        return partial(_run_nvcc, nvcc, arch)
    raise UserError("compiling a model for CUDA needs nvcc; put it on PATH or set CUDA_HOME")


@contextmanager
def keeping_source() -> Iterator[None]:
    """Have TVM do with a GPU what it does without one, so that there is one path to maintain."""
    previous = os.environ.get(_KEEP_SOURCE)
    os.environ[_KEEP_SOURCE] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_KEEP_SOURCE]
        else:
            os.environ[_KEEP_SOURCE] = previous


def export_library(module: tvm.runtime.Module, path: Path, assemble: Assembler) -> None:
    def pack_imports(root: tvm.runtime.Module, system_lib: bool, prefix: str, folder: str) -> str:
        blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(root).numpy().tobytes()
        symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
        data, source = Path(folder, "imports.bin"), Path(folder, "imports.s")
        data.write_bytes(_with_machine_code(blob, assemble))
        source.write_text(
            f".section .rodata\n.balign 16\n.globl {symbol}\n.type {symbol}, %object\n"
            f'{symbol}:\n.incbin "{data}"\n.size {symbol}, . - {symbol}\n'
            '.section .note.GNU-stack, "", %progbits\n'
        )
        return str(source)

    module.export_library(str(path), fpack_imports=pack_imports)


def _with_machine_code(blob: bytes, assemble: Assembler) -> bytes:
    """The blob is a length, the import tree in two arrays, then each module's kind and data."""
    stream = io.BytesIO(blob[8:])

    def count() -> int:
        return int(struct.unpack("<Q", stream.read(8))[0])

    num_modules = count() - 1
    stream.seek(8 * (num_modules + 1), io.SEEK_CUR)
    stream.seek(8 * count(), io.SEEK_CUR)
    result = blob[8 : 8 + stream.tell()]
    for _ in range(num_modules):
        kind = stream.read(count())
        result += _sized(kind)
        if kind != b"_lib":  # That one is the library itself, and has no data.
            data = stream.read(count())
            result += _sized(_assembled(data, assemble) if kind == b"cuda" else data)
    return _sized(result)


def _assembled(data: bytes, assemble: Assembler) -> bytes:
    """A CUDA module is its format's name, a table of functions, and the code."""
    header = _sized(b"cuda")
    lengths = (struct.unpack_from("<Q", data, at)[0] for at in range(len(data) - 8))
    end = next((at for at, length in enumerate(lengths) if at + 8 + length == len(data)), None)
    if not data.startswith(header) or end is None:
        raise UserError(f"TVM {tvm.__version__} serialises CUDA modules in an unknown way")
    code = assemble(data[end + 8 :].decode())
    # To TVM every binary is a "cubin"; the driver tells the kinds apart.
    return _sized(b"cubin") + data[len(header) : end] + _sized(code)


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _run_nvcc(nvcc: str, arch: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ropewalk-") as folder:
        code, binary = Path(folder, "kernels.cu"), Path(folder, "kernels.fatbin")
        code.write_text(source)
        # -arch embeds PTX too, which the driver of a later GPU can translate.
        flags = ["--fatbin", f"-arch={arch}", "-O3", "--use_fast_math", "-w"]
        command = [nvcc, *flags, "-o", str(binary), str(code)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UserError(f"nvcc failed: {(done.stderr or done.stdout).strip()[:500]}")
        return binary.read_bytes()
