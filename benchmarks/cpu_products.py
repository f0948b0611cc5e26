"""Time ropewalk's CPU linear layer beside PyTorch's on the same number of threads.

Prints a Markdown table and writes JSON. See benchmarks/README.md for the method.
"""

from __future__ import annotations

import statistics
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import torch
import tvm_ffi
from cpu_kernels import COLD_BYTES, TOLERANCES, Contender, report, time_in_turns

HEADER = "Rows x N x K | ropewalk, us | Rate | PyTorch, us | Speed-up | Time over a plain read"


@dataclass(frozen=True)
class Row:
    rows: int
    out_features: int
    in_features: int

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.out_features} x {self.in_features}"


SMOLLM = [(960, 576), (576, 1536)]
LLAMA = [(2048, 2048), (8192, 2048), (2048, 8192)]
VIT = [(768, 768), (3072, 768), (768, 3072)]
ROWS = [
    *(Row(rows, *size) for rows in (1, 4, 8, 16, 32, 128, 512) for size in SMOLLM + LLAMA),
    *(Row(rows, *size) for rows in (197, 8 * 197) for size in VIT),
]


def ours(x: torch.Tensor, weights: list[torch.Tensor]) -> Contender:
    linear = tvm_ffi.get_global_func("ropewalk.linear")
    out = x.new_empty(len(x), len(weights[0]))
    lent_x, lent_out = tvm_ffi.from_dlpack(x), tvm_ffi.from_dlpack(out)

    def call(weight: tvm_ffi.Tensor) -> torch.Tensor:
        linear(lent_x, *[None] * 5, weight, *[None] * 6, False, None, True, lent_out)
        return out

    return Contender([partial(call, tvm_ffi.from_dlpack(weight)) for weight in weights])


def measure(row: Row, options: Namespace) -> dict[str, Any]:
    """Each call takes the next weight from a pool, so that it comes from memory as in a model."""
    pool = weight_pool(options.dtype)
    size = row.out_features * row.in_features
    weights = list(pool[: len(pool) // size * size].view(-1, row.out_features, row.in_features))
    x = torch.randn(row.rows, row.in_features).to(pool.dtype)

    def theirs(weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, weight)

    # They start far apart, so that none finds what another has left in the cache.
    third = len(weights) // 3
    contenders = {
        "ropewalk": ours(x, weights),
        "pytorch": Contender([partial(theirs, w) for w in weights[third:] + weights[:third]]),
    }
    for name, weight in [("ropewalk", weights[0]), ("pytorch", weights[third])]:
        expected = x[-1].double() @ weight.double().T
        error = (contenders[name].calls[0]()[-1] - expected).norm() / expected.norm()
        if not error <= TOLERANCES[options.dtype]:
            sys.exit(f"{row.name}: {name} is off by {error:.2g}, so nothing was timed")
    if row.rows == 1:
        contenders["floor"] = Contender([w.view(torch.float32).sum for w in reversed(weights)])
    results = {
        name: {"median": statistics.median(times), "best": min(times)}
        for name, times in time_in_turns(contenders, options.rounds, options.seconds).items()
    }
    return {"name": row.name, **asdict(row), "bytes": weights[0].nbytes, "results": results}


def cells(row: Row, record: dict[str, Any], times: dict[str, float]) -> list[str]:
    own, flops = times["ropewalk"], 2 * row.rows * row.out_features * row.in_features
    rate = f"{flops / own / 1e3:.0f} GFLOP/s"
    if row.rows <= 8:
        rate = f"{record['bytes'] / own / 1e3:.0f} GB/s"
    floor = f"{own / times['floor']:.2f}" if "floor" in times else ""
    peer = times["pytorch"]
    return [row.name, f"{own:,.0f}", rate, f"{peer:,.0f}", f"{peer / own:.2f}", floor]


@cache
def weight_pool(name: str) -> torch.Tensor:
    dtype = getattr(torch, name)
    values = torch.randn(1_000_003).to(dtype)
    return values.repeat(COLD_BYTES // values.nbytes)


if __name__ == "__main__":
    report(__doc__, "cpu_products", ROWS, HEADER, measure, cells)
