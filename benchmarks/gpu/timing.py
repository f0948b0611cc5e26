"""Checks and times the contenders of one row, in turns, so that they share the GPU's drift."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi

ROUNDS = 11
GRAPH_MICROS = 2000  # a replay this long hides the cost of starting it
MAX_GRAPH_CALLS = 256
MAX_COPIES = 128
SLOW_MICROS = 5000  # a call slower than this is timed once
# Relative error in norm. It tells right from wrong; the tests hold the kernels to much less.
TOLERANCE = {"float16": 5e-3, "bfloat16": 2e-2}
PEER_TOLERANCE = 2e-2  # coarse RoPE angles do not put a peer out of the race
OURS = ("ropewalk", "baseline")

Result = dict[str, Any]
Sampler = Callable[[], Callable[[], float]]  # starts a measurement; the result reads it later


class AbsentError(Exception):
    """The peer is not on this machine."""


class DeviceLostError(Exception):
    """A kernel faulted, and this process can launch no other."""

    def __init__(self, contender: str, reason: str) -> None:
        super().__init__(reason)
        self.contender = contender


class _BrokenCaptureError(Exception):
    """PyTorch's allocator and generator stay in capture mode for good after this."""


@dataclass
class Kernel:
    """Launches that a CUDA graph can replay. `run(i)` works on the i-th copy of the data."""

    run: Callable[[int], object]
    copies: int = 1
    reset: Callable[[], object] = lambda: None
    error: Callable[[], float] | None = None
    in_place: bool = False


@dataclass
class Step:
    """Host and device work, timed on the wall clock. `run()` returns its own microseconds."""

    run: Callable[[], float]
    error: Callable[[], float]


Builders = Mapping[str, Callable[[], Kernel | Step]]


def copies_for_cold_cache(size: int, device: torch.device) -> int:
    """How many buffers of `size` bytes to go through so that none is still in L2 when read."""
    if device.type != "cuda":
        return 2
    l2 = torch.cuda.get_device_properties(device).L2_cache_size
    return min(max(2, math.ceil(6 * l2 / size)), MAX_COPIES)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


@functools.cache
def _counters(device: torch.device) -> torch.Tensor:
    return torch.zeros(1024, device=device)


def ordinary_kernel(device: torch.device) -> None:
    """Goes before each timed call, which could otherwise overlap its twin through PDL."""
    _counters(device).add_(1)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with tvm_ffi.use_torch_stream(torch.cuda.stream(_capture_stream())):
        yield
    torch.cuda.synchronize()


def _between_events(work: Callable[[], object], calls: int = 1) -> Callable[[], float]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()

    def micros() -> float:
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / calls

    return micros


def _known(micros: float) -> Callable[[], float]:
    return lambda: micros


def capture(kernel: Kernel, calls: int, device: torch.device) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would collect garbage and empty the allocator for every contender.
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # freeing device memory would end the capture
    try:
        graph.capture_begin()
        for call in range(calls):
            ordinary_kernel(device)
            kernel.run(call % kernel.copies)
    finally:
        gc.enable()
        try:
            graph.capture_end()
        except RuntimeError as error:
            raise _BrokenCaptureError(error.__context__ or error) from error
    return graph


def _whole_turns(calls: int, kernel: Kernel) -> int:
    """A graph goes through all the copies equally often."""
    return math.ceil(calls / kernel.copies) * kernel.copies


def _time_replay(graph: torch.cuda.CUDAGraph, calls: int) -> Callable[[], float]:
    if torch.cuda.current_stream().query():
        graph.replay()  # on an idle GPU, the events would also time the host's launch
    return _between_events(graph.replay, calls)


def _prepare_kernel(kernel: Kernel, device: torch.device) -> tuple[list[float], Sampler]:
    """The errors of a plain call and of a replayed one, and the way to time the kernel."""
    with on_capture_stream(device):
        kernel.reset()
        ordinary_kernel(device)
        kernel.run(0)
        errors = [kernel.error()] if kernel.error else []
        if device.type != "cuda":
            start = time.perf_counter()
            kernel.run(kernel.copies - 1)
            once = (time.perf_counter() - start) * 1e6
            return errors, lambda: _known(once)
        once = _between_events(lambda: kernel.run(kernel.copies - 1))()
        if SLOW_MICROS < once < 10 * SLOW_MICROS:  # it may have been a pause of the host
            once = _between_events(lambda: kernel.run(0))()
        if once > SLOW_MICROS:
            return errors, lambda: _known(once)
        calls = _whole_turns(1 if once > GRAPH_MICROS else 4, kernel)
        graph = capture(kernel, calls, device)
        kernel.reset()
        graph.replay()
        if kernel.error and not kernel.in_place:
            errors.append(kernel.error())
        wanted = min(math.ceil(GRAPH_MICROS / _time_replay(graph, calls)()), MAX_GRAPH_CALLS)
        if wanted > calls:
            calls = _whole_turns(wanted, kernel)
            graph = capture(kernel, calls, device)
    return errors, lambda: _time_replay(graph, calls)


def _prepare_step(step: Step) -> tuple[list[float], Sampler]:
    step.run()
    errors = [step.error()]
    once = step.run()
    if once > SLOW_MICROS:
        return errors, lambda: _known(once)
    return errors, lambda: _known(step.run())


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def failure(name: str, error: Exception, device: torch.device) -> Result:
    """The result of a contender that raised, unless it took the device with it."""
    if isinstance(error, AbsentError):
        return {"status": "absent", "reason": str(error)}
    if isinstance(error, _BrokenCaptureError):
        raise DeviceLostError(name, describe(error)) from error
    try:
        synchronize(device)
    except RuntimeError:
        raise DeviceLostError(name, describe(error)) from error
    return {"status": "failed", "reason": describe(error)}


def measure(builders: Builders, dtype: str, device: torch.device) -> dict[str, Result]:
    results: dict[str, Result] = {}
    samplers: dict[str, Sampler] = {}
    alive = []  # a graph does not hold on to the buffers that it reads
    for name, build in builders.items():
        try:
            contender = build()
            alive.append(contender)
            errors, samplers[name] = (
                _prepare_step(contender)
                if isinstance(contender, Step)
                else _prepare_kernel(contender, device)
            )
        except Exception as error:
            results[name] = failure(name, error, device)
            continue
        tolerance = TOLERANCE[dtype] if name in OURS else PEER_TOLERANCE
        right = all(error <= tolerance for error in errors)
        results[name] = {"status": "ok" if right else "wrong"}
        if errors:
            results[name]["error"] = max(errors) if all(map(math.isfinite, errors)) else None

    # Nothing waits between replays, so the GPU never idles inside a measurement.
    names = list(samplers)
    readings: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    name = "ropewalk"
    try:
        for turn in range(ROUNDS + 1 if device.type == "cuda" else 2):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                readings[name].append(samplers[name]())
        for name in names:
            micros = [reading() for reading in readings[name][1:]]
            results[name] |= {"us": statistics.median(micros), "range": [min(micros), max(micros)]}
    except Exception as error:
        lost = failure(name, error, device)
        results |= {other: dict(lost) for other in names}
    return results
