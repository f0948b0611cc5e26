"""Compile, without a GPU, only the FlashInfer kernels that the benchmark's rows call.

FlashInfer builds a module on first use, with every mask mode and tile size. This script takes the
same generated sources and the same flags, and leaves out the instantiations that no row reaches.
Calling one of those returns cudaErrorNotSupported. Finished modules are not built again.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..gpu.shapes import ALL_HEADS, GPT2, LLAMA, OTHERS, PAGE_SIZE, Heads

INSTANTIATION = re.compile(r"^template cudaError_t .*?;", re.MULTILINE | re.DOTALL)
NOT_BUILT = 'extern "C" int not_built() { return 801; }\n'


@dataclass
class Module:
    spec: Any
    # The end of a kernel file's name -> what its kept instantiations match. Other files go.
    kernels: dict[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


def modules() -> Iterator[Module]:
    """The modules, those of the main rows first."""
    import torch
    from flashinfer.jit import rope, xqa  # type: ignore[import-not-found]
    from flashinfer.jit.attention import modules as attention  # type: ignore[import-not-found]

    def variant(heads: Heads) -> tuple[Any, ...]:
        dtype = getattr(torch, heads.dtype)
        return (dtype, dtype, dtype, torch.int32, heads.size, heads.size, 0, False, False)

    def decode(heads: Heads) -> Iterator[Module]:
        dtype, group = getattr(torch, heads.dtype), heads.qo // heads.kv
        spec = xqa.gen_xqa_module(dtype, dtype, PAGE_SIZE, heads.size, group, False, dtype)
        yield Module(spec, unused=("mha_sm90.cu", "tensorMap.cpp"))  # they serve FP8 alone
        spec = attention._gen_batch_prefill_primary_module("fa2", *variant(heads), False)
        yield Module(spec, {"paged_kernel_mask_0.cu": r"CTA_TILE_Q=\*/16,"})
        spec = attention._gen_batch_attention_primary_module(*variant(heads))
        yield Module(spec, {"mask_0.cu": ""})

    def prefill(heads: Heads) -> Module:
        # Mask 0 is none and mask 1 is causal. One schedule for all heads is for huge batches.
        files = ["ragged_sm90_kernel_mask_1.cu"]
        files += ["paged_sm90_kernel_mask_0.cu"] if heads != GPT2 else []
        files += ["paged_sm90_kernel_mask_1.cu"] if heads == LLAMA else []
        spec = attention.gen_batch_prefill_module("fa3", *variant(heads), False)
        return Module(spec, dict.fromkeys(files, r"ALL_HEADS=\*/false"))

    yield prefill(LLAMA)
    yield Module(attention.gen_batch_mla_module("fa3", *variant(LLAMA)[:4], 512, 64, False))
    yield Module(rope.gen_rope_module())
    for heads in ALL_HEADS:
        yield from decode(heads)
    yield from map(prefill, (*OTHERS, GPT2))


def trimmed(module: Module, source: Path) -> Path | None:
    """The file to compile in place of `source`, if any."""
    if source.name in module.unused:
        return None
    if "_kernel_mask_" not in source.name:
        return source
    for ending, wanted in module.kernels.items():
        if source.name.endswith(ending):
            text = source.read_text()
            for instantiation in INSTANTIATION.findall(text):
                if not re.search(wanted, instantiation):
                    text = text.replace(instantiation, "")
            copy = source.with_name(f"trimmed_{source.name}")
            copy.write_text(text)
            return copy
    return None


def link(objects: list[Path], library: Path, work: Path) -> None:
    def symbols(which: str) -> set[str]:
        listing = subprocess.check_output(["nm", which, "-j", *objects], text=True)
        return set(listing.split())

    undefined = symbols("--undefined-only") - symbols("--defined-only")
    left_out = [name for name in undefined if re.match(r"_ZN10flashinfer|_Z\d+launchHopper", name)]
    stub = work / "not_built.cc"
    stub.write_text(NOT_BUILT)
    partial = work / library.name
    aliases = [f"-Xlinker=--defsym={name}=not_built" for name in left_out]
    command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "-Xlinker=-s", "--cudart=shared"]
    subprocess.run([*command, stub, *objects, *aliases, "-o", partial], check=True)
    library.parent.mkdir(parents=True, exist_ok=True)
    library.write_bytes(partial.read_bytes())


def build(module: Module, folder: Path) -> None:
    name, work = module.spec.name, module.spec.build_dir
    library = folder / name / f"{name}.so"
    if library.exists():
        return
    start = time.monotonic()
    work.mkdir(parents=True, exist_ok=True)
    objects = []
    for entry in module.spec.get_compile_commands():
        source = trimmed(module, Path(entry["file"]))
        if source is None:
            continue
        command = [str(source) if x == entry["file"] else x for x in shlex.split(entry["command"])]
        target = Path(command[-1])
        if not target.exists():
            subprocess.run([*command, "-w"], check=True, cwd=work)
        objects.append(target)
    link(objects, library, work)
    print(f"{time.monotonic() - start:5.0f} s  {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the modules go")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="modules to compile at once")
    args = parser.parse_args()
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    distinct: dict[str, Module] = {}
    for module in modules():
        distinct.setdefault(module.spec.name, module)
    with ThreadPoolExecutor(args.jobs) as pool:
        builds = [pool.submit(build, module, args.folder) for module in distinct.values()]
    for finished in builds:
        finished.result()


if __name__ == "__main__":
    main()
