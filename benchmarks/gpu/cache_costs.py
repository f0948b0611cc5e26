"""What the cache costs besides its kernels' time: launches, host time and memory."""

from __future__ import annotations

import ctypes
import gc
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import ropewalk

from .cache_steps import HEADS, FilledCache, History
from .shapes import PAGE_SIZE
from .timing import synchronize

NARROW = {"num_layers": 1, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 8}
GEMMA_3_4B: dict[str, Any] = {
    "num_layers": 34,
    "num_qo_heads": 8,
    "num_kv_heads": 4,
    "head_dim": 256,
    "layers": [{"window": 1024} if (layer + 1) % 6 else {} for layer in range(34)],
}


def _create(device: torch.device, sizes: tuple[int, int, int], **shape: Any) -> ropewalk.KVCache:
    names = "max_batch_size", "max_total_seq_len", "prefill_chunk_size"
    settings: dict[str, Any] = dict(zip(names, sizes, strict=True)) | shape
    return ropewalk.KVCache.create(device=device.type, rope_mode="normal", **settings)


def _fill(
    cache: ropewalk.KVCache, seq_id: int, length: int, qkv: torch.Tensor, layers: int
) -> None:
    cache.add(seq_id)
    for start in range(0, length, len(qkv)):
        with cache.step([seq_id], [count := min(len(qkv), length - start)]):
            for layer in range(layers):
                cache.attention(layer, qkv[:count])


def _ones(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float16, device=device)


def most_launches(device: torch.device, windows: dict[str, Any]) -> float:
    """The nodes of a graph of one layer: the most over decode, prefill, mixed and tree steps."""
    cache, counts = FilledCache(History((3000, 700, 0), 1, **windows), device), []
    steps = [({0: 1, 1: 1}, None), ({2: 512}, None), ({0: 512}, None), ({0: 1, 1: 300}, None)]
    trees = [] if "sequence_window" in windows else [({0: 64}, [-1] * 64)]
    for new, parents in steps + trees:
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        cache.step(new, parents, graph).run()
        handle, nodes = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
        if error := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)):
            raise RuntimeError(f"cuGraphGetNodes gave the error {error}")
        counts.append(nodes.value - 1)  # one is the ordinary kernel before the layer
    return max(counts)


def host_micros(device: torch.device, batch: int, length: int, idle: int) -> float:
    """Entering and leaving `KVCache.step` for a decode, on an idle device."""
    cache = _create(device, (batch, (batch + 1) * (length + 128), length), **NARROW)
    qkv = _ones(device, max(length, batch), 3, 8)
    for seq_id in range(batch):
        _fill(cache, seq_id, length, qkv[:length], 1)
    for seq_id in range(batch, batch + idle):
        cache.fork(0, seq_id, length // PAGE_SIZE * PAGE_SIZE)
    ids, ones, micros = list(range(batch)), [1] * batch, []
    for _ in range(50):
        synchronize(device)
        start = time.perf_counter()
        with cache.step(ids, ones):
            entered = time.perf_counter()
            cache.attention(0, qkv[:batch])
            leaving = time.perf_counter()
        micros.append((time.perf_counter() - leaving + entered - start) * 1e6)
    return statistics.median(micros)


def fork_growth(device: torch.device, few: int, many: int, length: int) -> float:
    """The time of a fork, inside a page, among `many` over that among `few`."""
    seconds = []
    for count in (few, many):
        cache = _create(device, (1, length + count * PAGE_SIZE, length), **NARROW)
        _fill(cache, 0, length, _ones(device, length, 3, 8), 1)
        synchronize(device)
        start = time.perf_counter()
        for child in range(1, count + 1):
            cache.fork(0, child, length - 1)
        synchronize(device)
        seconds.append((time.perf_counter() - start) / count)
    return seconds[1] / seconds[0]


def allocated(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def mib_beside_pages(device: torch.device, sizes: tuple[int, int, int]) -> float:
    shape = {"num_qo_heads": HEADS.qo, "num_kv_heads": HEADS.kv, "head_dim": HEADS.size}
    before = allocated(device)
    cache = _create(device, sizes, num_layers=1, **shape)
    pages = cache.free_pages * PAGE_SIZE * HEADS.kv * HEADS.size * 4
    return (allocated(device) - before - pages) / 2**20


def share_with_freed_pages(device: torch.device, length: int, chunk: int) -> float:
    """The memory of a Gemma-3-shaped cache that takes one sequence, over that without freeing."""
    qkv, sizes = _ones(device, chunk, 16, 256), []
    for frees in (False, True):
        before = allocated(device)
        cache = _create(device, (1, length, chunk), free_sliding_pages=frees, **GEMMA_3_4B)
        sizes.append(max(allocated(device) - before, 1))
        if frees:
            _fill(cache, 0, length, qkv, GEMMA_3_4B["num_layers"])
        del cache
    return sizes[1] / sizes[0]
