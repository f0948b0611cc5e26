"""Put the peers into one folder. It takes nvcc, TVM's compiler and PyPI, but no GPU."""

from __future__ import annotations

import argparse
import os
import subprocess
from pathlib import Path

from . import peer_downloads
from .shapes import LLAMA, PAGE_SIZE, STOCK_HEADS, Heads

HOPPER = "sm_90"


def default_folder() -> Path:
    fallback = Path(__file__).parents[2] / "build" / "benchmark-peers"
    return Path(os.environ.get("ROPEWALK_BENCHMARK_PEERS", fallback))


def floor_library(folder: Path) -> Path:
    """The floor's library, built first if it is not there."""
    library = folder / "read_floor.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name("read_floor.cu")
        flags = ["-O3", "-arch=all-major", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-s"]
        subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    return library


def stock_path(folder: Path, heads: Heads) -> Path:
    return folder / f"tvm_{heads.qo}_{heads.kv}_{heads.size}_{heads.dtype}.so"


def build_stock(folder: Path, heads: Heads, arch: str) -> None:
    """Export the kernels, and beside them their CUDA source as machine code."""
    import tvm
    from tvm.relax.frontend.nn.llm import kv_cache as stock
    from tvm.s_tir import dlight

    target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
    qo, kv, size, dtype = heads.qo, heads.kv, heads.size, heads.dtype
    kernels = {
        "decode": stock._attention_decode(kv, qo, size, dtype, False, {}, target),
        "prefill": stock._attention_prefill(kv, qo, size, dtype, False, {}, target),
        "ragged": stock._attention_prefill_ragged(kv, qo, size, size, dtype, {}, target),
    }
    if heads == LLAMA:  # the layout of the rows that go through the cache
        kernels |= {
            "split_rotary": stock.llama_rope_with_position_map(1e4, 1.0, size, qo, kv, dtype, {}),
            "append": stock._kv_cache_transpose_append(kv, size, dtype),
            "merge": stock._merge_state_inplace(qo, size, dtype, target),
            "copy_page": stock._copy_single_page(kv, PAGE_SIZE, size, dtype, target),
        }
    named = {name: kernel.with_attr("global_symbol", name) for name, kernel in kernels.items()}
    with target:
        scheduled = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(tvm.IRModule(named))
        module = tvm.tirx.build(scheduled, target=target)
    library = stock_path(folder, heads)
    source = library.with_suffix(".cu")
    source.write_text(module.imports[0].inspect_source())
    gencode = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    flags = ["--fatbin", "-O3", "--use_fast_math", "-w", gencode]
    subprocess.run(["nvcc", *flags, source, "-o", library.with_suffix(".fatbin")], check=True)
    source.unlink()
    module.export_library(str(library))


def build_all(folder: Path, arch: str = HOPPER) -> None:
    """What the folder already holds is kept."""
    floor_library(folder)
    for heads in STOCK_HEADS:
        if not stock_path(folder, heads).exists():
            print(f"compiling TVM's kernels for {heads.label}", flush=True)
            build_stock(folder, heads, arch)
    if arch == HOPPER:
        peer_downloads.from_vllm(folder)
        peer_downloads.build_fa4(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=default_folder())
    parser.add_argument("--arch", default=HOPPER, help="of the GPU (default: %(default)s)")
    args = parser.parse_args()
    build_all(args.folder, args.arch)
