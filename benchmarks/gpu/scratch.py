"""The device memory that attention takes for its partial results."""

from __future__ import annotations

import functools
import json

import torch
import tvm

import ropewalk

from . import timing
from .attention import Attention, Inputs
from .cache_costs import allocated
from .cache_steps import FilledCache, History

GRAPH_BATCHES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))  # those that vLLM captures


def _held() -> int:
    return json.loads(tvm.get_global_func("ropewalk.info")())["cuda"]["scratch_bytes"]


def mib_after_steps(batch: int, tokens: int, device: torch.device) -> float:
    """The scratch that ropewalk holds after prefills, a decode and a mixed step of this size."""
    even = History((tokens // batch,) * batch, layers=1)
    skewed = History((tokens // 2, *(tokens // 2 // (batch - 1),) * (batch - 1)), layers=1)
    decodes = dict.fromkeys(range(batch), 1)
    for history in (even, skewed):
        cache = FilledCache(history, device)
        for new in (decodes, decodes | {0: min(2048, tokens // batch)}):
            cache.step(new).run()
    return _held() / 2**20


def mib_with_graphs(problem: Attention, device: torch.device) -> float:
    """All that the device loses to a decode graph for each batch, and to one call before them."""
    x = Inputs(problem, device)

    def decode(batch: int, _: int) -> None:
        table = x.page_indptr[: batch + 1], x.page_indices, x.last_page_len[:batch]
        indptr = x.q_indptr[: batch + 1]
        ropewalk.paged_attention(x.q[:batch], indptr, x.pages[0], *table, out=x.out[:batch])

    graphs, held = [], _held()
    with timing.on_capture_stream(device):
        decode(1, 0)
        timing.ordinary_kernel(device)  # so that loading their code does not count
        timing.synchronize(device)
        before = allocated(device) - (_held() - held)
        for batch in (size for size in GRAPH_BATCHES if size <= len(x.q)):
            if device.type == "cuda":
                graphs.append(timing.capture(x.kernel(functools.partial(decode, batch)), 1, device))
                graphs[-1].replay()
            else:
                decode(batch, 0)
    mib = (allocated(device) - before) / 2**20
    if not (error := x.error(x.out)) <= timing.TOLERANCE[problem.heads.dtype]:
        raise RuntimeError(f"the last graph's result is wrong: error {error:.1e}")
    return mib
