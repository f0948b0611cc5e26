"""The bundled decoder, compiled by ropewalk's pipeline or by TVM alone."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import tvm
import tvm_ffi
from tvm_ffi import Shape

import ropewalk
from ropewalk._models.config import DecoderConfig
from ropewalk._models.model import Model
from ropewalk._models.sampling import GREEDY
from ropewalk._models.target import Target
from ropewalk._models.transfers import Download

from .shapes import Step

_LOOP = 4  # steps


def build(contender: str, config: DecoderConfig, target: Target, path: Path) -> None:
    from tvm.relax.frontend.nn.llm.kv_cache import TIRPagedKVCache

    from ropewalk._models.compiler import build
    from ropewalk._models.compiler.decoder import Decoder

    if contender == "ropewalk":
        build.build_library(config, target, path)
        return
    # TVMScript would spend most of its time in inspect.getmodule, and TVM's elimination of common
    # subexpressions fails on its own cache with Llama 3's RoPE. nvcc and LLVM eliminate them too.
    with (
        mock.patch("inspect.getmodule", lambda *arguments: None),
        tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}),
        build.tvm_target(target) as machine,
    ):
        module = Decoder(config, target, TIRPagedKVCache).export()
        if target.device == "cuda":
            module = build.with_forward_short(module)
        ropewalk.relax.export_library(tvm.compile(module, machine), path, target.arch)


def _builtin(name: str, *arguments: Any) -> None:
    tvm_ffi.get_global_func(f"vm.builtin.kv_state_{name}")(*arguments)


class _StockCache:
    """TVM's cache, with the methods of KVCache that a step needs."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def add(self, sequence: int) -> None:
        _builtin("add_sequence", self.raw, sequence)

    def pop(self, sequence: int, count: int) -> None:
        _builtin("popn", self.raw, sequence, count)

    @contextlib.contextmanager
    def step(self, sequences: list[int], lengths: list[int]) -> Iterator[None]:
        _builtin("begin_forward", self.raw, Shape(sequences), Shape(lengths))
        yield
        _builtin("end_forward", self.raw)


class Decoder:
    """One step. Every sequence and layer has seen `history`, a fused QKV of the past tokens.

    TVM's own cache would take minutes to store it, so there it is only counted.
    """

    def __init__(
        self,
        model: Model,
        layers: int,
        step: Step,
        tokens: list[list[int]],
        history: torch.Tensor,
        stock: bool = False,
    ) -> None:
        self.model, self.step = model, step
        # Two sets take turns, since the model does not upload the same tokens twice.
        self.turns: list[Any] = [tokens, [[first ^ 1, *rest] for first, *rest in tokens]]
        if step.past:
            self.turns = [[token for (token,) in turn] for turn in self.turns]
        self.sequences, self.download = list(range(step.batch)), Download(model.device, step.batch)
        self.positions = [step.past + step.new] * step.batch
        raw = model.create_raw_cache(
            [self.positions[0] + _LOOP] * step.batch, max(step.past, step.new)
        )
        self.cache: Any = _StockCache(raw) if stock else ropewalk.KVCache(raw)
        self.host_seconds: list[float] = []
        for sequence in range(step.batch):
            self.cache.add(sequence)
            if step.past:
                with self.cache.step([sequence], [step.past]):
                    for layer in range(0 if stock else layers):
                        self.cache.attention(layer, history)

    def launch(self) -> Any:
        if self.step.past:
            return self.model.decode(self.cache, self.sequences, self.turns[0])
        return self.model.step(self.cache, dict(enumerate(self.turns[0])))

    def logits(self) -> torch.Tensor:
        result = torch.from_numpy(self.launch().numpy())
        self.undo()
        return result

    def run(self) -> list[int]:
        self.turns.reverse()
        start = time.perf_counter()
        self.model.choose(self.launch(), self.positions, GREEDY, self.download)
        self.host_seconds.append(time.perf_counter() - start)
        return self.download.wait()

    def run_without_graphs(self) -> None:
        """As a step of a size that the model has not met lately."""
        os.environ["ROPEWALK_CUDA_GRAPHS"] = "0"
        self.run()
        del os.environ["ROPEWALK_CUDA_GRAPHS"], self.host_seconds[-1]

    def warm_up(self) -> None:
        """Until the library has built its graphs. An even count keeps the tokens' turn."""
        for _ in range(10):
            self.run()
            self.undo()
        for _ in range(3 if self.step.past else 0):
            self.loop()

    def loop(self) -> list[float]:
        """Times from token to token in the loop of `generate`, which queues a step ahead."""
        past, batch = self.step.past, self.step.batch
        tokens, lengths = dict(enumerate(self.turns[0])), [past] * batch
        steps = self.model.continuation(self.cache, tokens, lengths, [past + _LOOP] * batch)
        times = np.diff([time.perf_counter() for _ in steps]).tolist()
        self.undo(_LOOP)
        return times[1:]

    def undo(self, steps: int = 1) -> None:
        for sequence in range(self.step.batch):
            self.cache.pop(sequence, steps * self.step.new)

    @contextlib.contextmanager
    def captured(self) -> Iterator[Callable[[], Any]]:
        """The step as a CUDA graph, on the stream that PyTorch and TVM share."""
        batch, new = self.step.batch, self.step.new
        tokens = torch.tensor(self.turns[0], dtype=torch.int32).flatten().cuda()
        rows = torch.arange(1, batch + 1, dtype=torch.int32).cuda() * new - 1
        chosen = torch.empty_like(rows)
        inputs = [tvm.runtime.from_dlpack(tensor) for tensor in (tokens, rows)]

        def launch() -> None:
            logits = self.model.machine["forward"](*inputs, self.cache.raw, self.model.weights)
            tvm_ffi.get_global_func("ropewalk.argmax")(logits, chosen)

        with self.cache.step(list(range(batch)), [new] * batch):
            launch()
        self.undo()
        graph = torch.cuda.CUDAGraph()
        with self.cache.step(list(range(batch)), [new] * batch):
            # The VM still holds its last result, so it may allocate another.
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
                launch()
            yield lambda: (graph.replay(), chosen.tolist())
