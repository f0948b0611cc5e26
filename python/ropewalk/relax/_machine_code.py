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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tvm

Assembler = Callable[[str], bytes]


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin"):
        return nvcc
    raise RuntimeError("compiling a model for CUDA needs nvcc; put it on PATH or set CUDA_HOME")


def export_library(
    executable: tvm.runtime.Executable, path: str | os.PathLike[str], arch: str, **options: Any
) -> None:
    """``executable.export_library`` with machine code for `arch`, such as "sm_90". Needs nvcc.

    The library then loads without Python or a CUDA compiler, and on later GPUs through its PTX.
    What TVM has already compiled, as it does where there is a GPU, stays as it is.
    """
    assemble = partial(_run_nvcc, arch)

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

    executable.mod.export_library(str(path), fpack_imports=pack_imports, **options)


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
    if not data.startswith(header):
        return data
    lengths = (struct.unpack_from("<Q", data, at)[0] for at in range(len(data) - 8))
    end = next((at for at, length in enumerate(lengths) if at + 8 + length == len(data)), None)
    if end is None:
        raise RuntimeError(f"TVM {tvm.__version__} serialises CUDA modules in an unknown way")
    code = assemble(data[end + 8 :].decode())
    # To TVM every binary is a "cubin"; the driver tells the kinds apart.
    return _sized(b"cubin") + data[len(header) : end] + _sized(code)


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _run_nvcc(arch: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ropewalk-") as folder:
        code, binary = Path(folder, "kernels.cu"), Path(folder, "kernels.fatbin")
        code.write_text(source)
        # -arch embeds PTX too, which the driver of a later GPU can translate.
        flags = ["--fatbin", f"-arch={arch}", "-O3", "-w"]
        if not os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH"):  # As TVM compiles.
            flags.append("--use_fast_math")
        command = [find_nvcc(), *flags, "-o", str(binary), str(code)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"nvcc failed: {(done.stderr or done.stdout).strip()[:500]}")
        return binary.read_bytes()
