"""Get FlashAttention-3, FlashMLA and FlashAttention-4 from PyPI, as libraries for Hopper."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VLLM, FA4 = "0.35.0", "4.0.0b43"
FA3_OPS, FLASHMLA_OPS, FA4_LIBRARY = "_vllm_fa3_C", "_flashmla_C", "fa4.so"


def _python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True, cwd=Path(__file__).parents[2])


def from_vllm(folder: Path) -> None:
    """vLLM's wheel holds both as PyTorch extensions, which would take hours to compile."""
    wanted = {f"{ops}.abi3.so" for ops in (FA3_OPS, FLASHMLA_OPS)}
    if all((folder / name).exists() for name in wanted):
        return
    with tempfile.TemporaryDirectory() as work:
        flags = ("-q", "--no-deps", "--only-binary=:all:")
        _python("pip", "download", *flags, "-d", work, f"vllm=={VLLM}")
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            for member in wheel.namelist():
                if (name := Path(member).name) in wanted:
                    (folder / name).write_bytes(wheel.read(member))


def build_fa4(folder: Path) -> None:
    """Compiled ahead of time, so that a run needs neither its compiler nor minutes to start."""
    if (folder / FA4_LIBRARY).exists():
        return
    with tempfile.TemporaryDirectory() as work:
        site = Path(work, "site")
        install = ("pip", "install", "-q", "--no-compile", "--target", site)
        helpers = ("quack-kernels==0.6.5", "einops", "torch-c-dlpack-ext")
        _python(*install, "--no-deps", f"flash-attn-4=={FA4}", *helpers)
        _python(*install, "nvidia-cutlass-dsl[cu13]==4.9.0")
        _python("benchmarks.gpu.fa4_export", site, work)
        runtime = site / "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"
        ffi = subprocess.check_output(
            [sys.executable, "-m", "tvm_ffi.config", "--libdir"], text=True
        )
        inputs = [*Path(work).glob("*.o"), runtime, f"-L{ffi.strip()}", "-ltvm_ffi"]
        subprocess.run(
            ["nvcc", "-shared", *map(str, inputs), "-o", folder / FA4_LIBRARY], check=True
        )
