"""Steps through the paged KV cache's builtins: RoPE, append, attention and the host's work."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm
import tvm_ffi
from tvm_ffi import Shape

import ropewalk

from . import reference
from .peers import stock
from .shapes import LLAMA, PAGE_SIZE
from .timing import Step, ordinary_kernel, synchronize

HEADS = LLAMA
QKV_HEADS = (HEADS.qo, HEADS.kv, HEADS.kv)
SCALE = HEADS.size**-0.5
CHUNK = 8192
ROOM_FOR_STEPS = 4096  # tokens


@functools.cache
def builtin(name: str) -> Any:
    return tvm.get_global_func(f"vm.builtin.{name}")


@dataclass(frozen=True)
class History:
    """What a cache holds before the timed step: sequence i has `lengths[i]` tokens."""

    lengths: tuple[int, ...]
    layers: int
    forked: bool = False  # all sequences are forks of one
    layer_window: int | None = None
    sequence_window: int | None = None


class FilledCache:
    def __init__(self, history: History, device: torch.device, on_stock: bool = False) -> None:
        self.history, self.device = history, device
        filled = threading.Event()
        self.raw = self._create(filled if on_stock else None)
        # Sequence i starts at row i of one random tensor, so no two hold the same keys.
        self.tokens = self._random_qkv(max(history.lengths) + len(history.lengths))
        if history.forked:
            parent = len(history.lengths)
            self._fill(parent, self._past(0))
            for child in range(parent):
                builtin("kv_state_fork_sequence")(self.raw, parent, child, -1)
        else:
            for sequence in range(len(history.lengths)):
                self._fill(sequence, self._past(sequence))
        filled.set()

    def step(
        self,
        new: dict[int, int],
        parents: Sequence[int] | None = None,
        graph: torch.cuda.CUDAGraph | None = None,
    ) -> Step:
        """Sequence i takes `new[i]` tokens, a tree if `parents` is given. Each run is undone.

        The first run captures the layers in `graph`, if there is one, and every run replays it.
        """
        qkv = self._random_qkv(sum(new.values()))
        out = qkv.new_full((len(qkv), HEADS.qo, HEADS.size), math.nan)
        layers = self._layers(qkv, out)

        @functools.cache
        def capture(graph: torch.cuda.CUDAGraph) -> None:
            with torch.cuda.graph(graph), tvm_ffi.use_torch_stream():
                layers()

        def run_layers() -> None:
            if graph is None:
                layers()
            else:
                capture(graph)
                graph.replay()

        def run() -> float:
            micros = self._forward(new, run_layers, parents)
            if parents is not None:
                commit = builtin("attention_kv_cache_commit_accepted_token_tree_nodes")
                commit(self.raw, Shape(tuple(new)), Shape((-1,) * len(new)))
            elif self.history.sequence_window is None:  # a window keeps the length by itself
                for sequence, count in new.items():
                    builtin("kv_state_popn")(self.raw, sequence, count)
            return micros

        def error() -> float:
            sequences, counts = list(new), list(new.values())
            parts = zip(sequences, qkv.split(counts), out.split(counts), strict=True)
            chosen = reference.sample(len(new), 3)
            errors = [self._error(*part) for i, part in enumerate(parts) if i in chosen]
            return max(errors) if out.isfinite().all() else math.inf

        return Step(run, error)

    def _create(self, stock_filled: threading.Event | None) -> Any:
        history = self.history
        batch = len(history.lengths) + 1
        held = history.lengths[0] if history.forked else sum(history.lengths)
        capacity = held + 2 * batch * PAGE_SIZE + ROOM_FOR_STEPS
        if stock_filled is not None:
            sizes = (batch, capacity, CHUNK)
            return stock.create_cache(HEADS, history.layers, sizes, stock_filled.is_set)
        return ropewalk.create_paged_kv_cache(
            num_layers=history.layers,
            num_qo_heads=HEADS.qo,
            num_kv_heads=HEADS.kv,
            head_dim=HEADS.size,
            dtype=HEADS.dtype,
            device=self.device.type,
            max_batch_size=batch,
            max_total_seq_len=capacity,
            prefill_chunk_size=CHUNK,
            support_sliding_window=history.sequence_window is not None,
            rope_mode="normal",
            rope_theta=reference.ROPE_THETA,
            window=history.layer_window,
        )

    def _random_qkv(self, tokens: int) -> torch.Tensor:
        dtype = getattr(torch, HEADS.dtype)
        return torch.randn(tokens, sum(QKV_HEADS), HEADS.size, dtype=dtype, device=self.device)

    def _past(self, sequence: int) -> torch.Tensor:
        start = 0 if self.history.forked else sequence
        return self.tokens[start : start + self.history.lengths[sequence]]

    def _fill(self, sequence: int, past: torch.Tensor) -> None:
        builtin("kv_state_add_sequence")(self.raw, sequence)
        if window := self.history.sequence_window:
            slide = builtin("attention_kv_cache_enable_sliding_window_for_seq")
            slide(self.raw, sequence, window, 0)
        for start in range(0, len(past), CHUNK):
            qkv = past[start : start + CHUNK]
            out = qkv.new_empty(len(qkv), HEADS.qo, HEADS.size)
            self._forward({sequence: len(qkv)}, self._layers(qkv, out))

    def _layers(self, qkv: torch.Tensor, out: torch.Tensor) -> Callable[[], None]:
        attend = builtin("attention_kv_cache_attention_with_fused_qkv")
        cache, layers = self.raw, self.history.layers
        source, target = tvm.runtime.from_dlpack(qkv), tvm.runtime.from_dlpack(out)

        def run() -> None:
            for layer in range(layers):
                ordinary_kernel(self.device)
                attend(cache, layer, SCALE, source, target)

        return run

    def _forward(
        self,
        new: dict[int, int],
        layers: Callable[[], None],
        parents: Sequence[int] | None = None,
    ) -> float:
        """Wall microseconds a layer, from an idle device until it is idle again."""
        begin, end = builtin("kv_state_begin_forward"), builtin("kv_state_end_forward")
        shapes = [Shape(tuple(new)), Shape(tuple(new.values()))]
        shapes += [] if parents is None else [Shape(tuple(parents))]
        synchronize(self.device)
        start = time.perf_counter()
        begin(self.raw, *shapes)
        layers()
        end(self.raw)
        synchronize(self.device)
        return (time.perf_counter() - start) * 1e6 / self.history.layers

    def _error(self, sequence: int, qkv: torch.Tensor, out: torch.Tensor) -> float:
        """Of a step without trees."""
        history, past = self.history, self._past(sequence)
        if history.sequence_window:
            past = past[-history.sequence_window :]
        rows = reference.sample(len(qkv), 8)
        positions = torch.arange(len(past) + len(qkv))
        new_positions = positions[len(past) :]
        age = new_positions[rows, None] - positions
        visible = (age >= 0) & (age < (history.layer_window or len(positions)))
        q = reference.rope(qkv[rows, : HEADS.qo], new_positions[rows].to(self.device))
        k, v = torch.cat([past[:, HEADS.qo :], qkv[:, HEADS.qo :]]).chunk(2, 1)
        k = reference.rope(k, positions.to(self.device))
        expected = reference.attention(q, k, v, visible.to(self.device), SCALE)
        return reference.worst_error(out, rows, expected)
