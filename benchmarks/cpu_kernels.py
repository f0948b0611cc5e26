"""Time ropewalk's CPU attention beside PyTorch's SDPA on the same number of threads.

Prints a Markdown table and writes JSON. See benchmarks/README.md for the method.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from torch.nn.functional import scaled_dot_product_attention as sdpa

import ropewalk

PAGE_SIZE = 16
COLD_BYTES = 1 << 30  # several times any last-level cache
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
TARGETS = {"prefill": 1.0, "decode": 1.5}
HEADER = "Heads, batch x length | ropewalk, us | Rate | SDPA, us | Speed-up | Target | Packed GQA"


@dataclass(frozen=True)
class Row:
    kind: str
    qo_heads: int
    kv_heads: int
    head_dim: int
    batch: int
    length: int
    cold: bool = False

    @property
    def name(self) -> str:
        cache = "" if self.kind == "prefill" else ", cold" if self.cold else ", warm"
        heads = f"{self.qo_heads}/{self.kv_heads} x {self.head_dim}"
        return f"{self.kind} {heads}, {self.batch} x {self.length}{cache}"

    @property
    def queries(self) -> int:
        return self.length if self.kind == "prefill" else 1


GPT2, LLAMA, SMOLLM, QWEN = (12, 12, 64), (32, 8, 128), (9, 3, 64), (28, 4, 128)
ROWS = [
    *(Row("prefill", *GPT2, *size) for size in [(1, 32), (1, 128), (1, 1024), (8, 300)]),
    *(Row("prefill", *LLAMA, *size) for size in [(1, 128), (1, 1000), (1, 4096)]),
    Row("prefill", *SMOLLM, 1, 2048),
    Row("prefill", 8, 4, 256, 1, 1000),
    *(
        Row("decode", *heads, *size, cold)
        for heads, size in [
            (GPT2, (1, 128)),
            (GPT2, (1, 1024)),
            (GPT2, (16, 1000)),
            (LLAMA, (1, 1000)),
            (LLAMA, (1, 16384)),
            (LLAMA, (16, 2048)),
            (SMOLLM, (1, 2048)),
            (QWEN, (4, 3001)),
        ]
        for cold in (False, True)
    ),
]


@dataclass
class Contender:
    """One call for each copy of the keys and values, and how to read a result as [B, H, Q, D]."""

    calls: list[Callable[[], torch.Tensor]]
    as_heads: Callable[[torch.Tensor], torch.Tensor] = lambda out: out


def indptr(batch: int, size: int) -> torch.Tensor:
    return torch.arange(batch + 1, dtype=torch.int32) * size


def as_tokens(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def ours(row: Row, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, copies: int) -> Contender:
    def as_heads(out: torch.Tensor) -> torch.Tensor:
        return out.unflatten(0, (row.batch, row.queries)).transpose(1, 2)

    q_indptr = indptr(row.batch, row.queries)
    if row.kind == "prefill":
        arguments = (*map(as_tokens, (q, k, v)), q_indptr, q_indptr)
        return Contender([partial(ropewalk.ragged_attention, *arguments)], as_heads)

    count = -(-row.length // PAGE_SIZE)
    unused = count * PAGE_SIZE - row.length
    slots = torch.nn.functional.pad(torch.stack([k, v], 1), (0, 0, 0, unused), value=torch.nan)
    in_order = slots.unflatten(3, (count, PAGE_SIZE)).movedim(3, 1).flatten(0, 1)
    page_indices = torch.randperm(len(in_order))
    pages = in_order[page_indices.argsort()].contiguous()
    table = (indptr(row.batch, count), page_indices, torch.full((row.batch,), PAGE_SIZE - unused))
    call = partial(ropewalk.paged_attention, as_tokens(q), q_indptr)
    return Contender([partial(call, pages.clone(), *table) for _ in range(copies)], as_heads)


def peers(
    row: Row, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, copies: int
) -> dict[str, Contender]:
    kvs = [(k.clone(), v.clone()) for _ in range(copies)]
    grouped = row.qo_heads != row.kv_heads
    plain = partial(sdpa, is_causal=row.kind == "prefill", enable_gqa=grouped)
    found = {"sdpa": Contender([partial(plain, q, *kv) for kv in kvs])}
    if row.kind == "decode" and grouped:
        packed = q.reshape(row.batch, row.kv_heads, -1, row.head_dim)
        found["sdpa_packed"] = Contender(
            [partial(sdpa, packed, *kv) for kv in kvs], lambda out: out.reshape(q.shape)
        )
    return found


def largest_error(
    row: Row, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
) -> float:
    """Against float64, on every head of some rows of the first and last sequence."""
    if not out.isfinite().all():
        return float("inf")
    rows = torch.linspace(0, row.queries - 1, 24).long().unique()
    hidden = torch.arange(row.length) > (rows + row.length - row.queries)[:, None]
    errors = []
    for sequence in {0, row.batch - 1}:
        queries = q[sequence][:, rows].double().unflatten(0, (row.kv_heads, -1))
        scores = torch.einsum("hgqd,hkd->hgqk", queries, k[sequence].double()) / row.head_dim**0.5
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        expected = torch.einsum("hgqk,hkd->hgqd", weights, v[sequence].double()).flatten(0, 1)
        error = (out[sequence][:, rows] - expected).norm(dim=-1) / expected.norm(dim=-1)
        errors.append(error.max().item())
    return max(errors)


def time_in_turns(
    contenders: dict[str, Contender], rounds: int, seconds: float
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = {name: itertools.cycle(contender.calls) for name, contender in contenders.items()}
    for _, name in itertools.product(range(rounds), contenders):
        time.sleep(0.03)  # the other pool's threads stop spinning
        next(calls[name])()  # and this one's wake
        deadline = time.perf_counter() + seconds
        while True:
            call = next(calls[name])
            start = time.perf_counter()
            call()
            end = time.perf_counter()
            times[name].append((end - start) * 1e6)
            if end > deadline:
                break
    return times


def measure(row: Row, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    q = torch.randn(row.batch, row.qo_heads, row.queries, row.head_dim).to(dtype)
    k, v = torch.randn(2, row.batch, row.kv_heads, row.length, row.head_dim).to(dtype)
    kv_bytes = k.nbytes + v.nbytes
    copies = -(-COLD_BYTES // kv_bytes) if row.cold else 1
    contenders = {"ropewalk": ours(row, q, k, v, copies), **peers(row, q, k, v, copies)}
    results: dict[str, dict[str, float]] = {}
    for name, contender in contenders.items():
        error = largest_error(row, q, k, v, contender.as_heads(contender.calls[0]()))
        if not error <= TOLERANCES[options.dtype]:
            sys.exit(f"{row.name}: {name} is off by {error:.2g}, so nothing was timed")
        results[name] = {"error": error}
    for name, times in time_in_turns(contenders, options.rounds, options.seconds).items():
        results[name] |= {"median": statistics.median(times), "best": min(times)}
    return {"name": row.name, **asdict(row), "kv_bytes": kv_bytes, "results": results}


def cells(row: Row, record: dict[str, Any], times: dict[str, float]) -> list[str]:
    own = times["ropewalk"]
    flops = 2 * row.batch * row.qo_heads * row.head_dim * row.length * (row.length + 1)
    rate = (
        f"{flops / own / 1e3:.0f} GFLOP/s"
        if row.kind == "prefill"
        else f"{record['kv_bytes'] / own / 1e3:.0f} GB/s"
    )
    packed = f"{times['sdpa_packed'] / own:.2f}" if "sdpa_packed" in times else ""
    peer = [f"{times['sdpa']:,.0f}", f"{times['sdpa'] / own:.2f}"]
    return [row.name, f"{own:,.0f}", rate, *peer, f"{TARGETS[row.kind]}", packed]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.machine()


def parse_options(description: str, name: str, rows: list[Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, help="for both; by default ropewalk's own choice")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only rows whose name matches")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=0.1, help="length of a turn")
    parser.add_argument("--statistic", choices=["median", "best"], default="median")
    parser.add_argument("--out", type=Path, default=Path(f"build/benchmark/{name}.json"))
    options = parser.parse_args()
    if not any(re.search(options.rows, row.name) for row in rows):
        parser.error(f"no row matches {options.rows!r}; one is {rows[0].name!r}")
    return options


def report(
    description: str,
    name: str,
    rows: list[Any],
    header: str,
    measure: Callable[[Any, argparse.Namespace], dict[str, Any]],
    cells: Callable[[Any, dict[str, Any], dict[str, float]], list[str]],
) -> None:
    """The whole program, which cpu_products.py shares."""
    options = parse_options(description, name, rows)
    if options.threads is not None:
        os.environ["ROPEWALK_NUM_THREADS"] = str(options.threads)  # read at the first call
    cpu = json.loads(tvm_ffi.get_global_func("ropewalk.info")())["cpu"]
    torch.set_num_threads(cpu["threads"])
    setup = {"processor": processor(), **cpu, "dtype": options.dtype, "torch": torch.__version__}
    print(", ".join(f"{key}: {value}" for key, value in setup.items()), end="\n\n")
    print(f"| {header} |\n|---|" + "--:|" * header.count("|"))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    records = []
    for row in rows:
        if re.search(options.rows, row.name):
            records.append(measure(row, options))
            times = {key: both[options.statistic] for key, both in records[-1]["results"].items()}
            print("| " + " | ".join(cells(row, records[-1], times)) + " |", flush=True)
            options.out.write_text(json.dumps({**setup, "rows": records}, indent=1) + "\n")


if __name__ == "__main__":
    report(__doc__, "cpu", ROWS, HEADER, measure, cells)
