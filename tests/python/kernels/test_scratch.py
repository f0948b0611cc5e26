"""Scratch memory when streams and threads end with their work pending, as CUDA allows, and
when an engine keeps many graphs."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ropewalk
from ropewalk import _library

pytestmark = pytest.mark.cuda
PER_THREAD_STREAM = 2
NON_BLOCKING = 1


class LongDecodes:
    """Decodes that are split across the GPU, and so need scratch."""

    def __init__(self, count):
        lists = ([0, 1], [0, 2048], list(range(2048)), [16])
        self.q_indptr, *self.table = (torch.tensor(x, device="cuda").int() for x in lists)
        torch.manual_seed(0)
        self.pages = torch.randn(2048, 2, 2, 16, 128, dtype=torch.float16, device="cuda")
        self.queries = torch.randn(count, 1, 8, 128, dtype=torch.float16, device="cuda")
        self.outs = torch.zeros_like(self.queries)
        for index in range(count):
            self.run(index)
        self.expected = self.outs.clone()
        self.outs.zero_()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()

    def run(self, index, calls=1):
        for _ in range(calls):
            ropewalk.paged_attention(
                self.queries[index], self.q_indptr, self.pages, *self.table, out=self.outs[index]
            )

    def run_late(self, index):
        torch.cuda._sleep(20_000_000 // (1 + index % 4))
        self.run(index, calls=60)

    def check(self):
        torch.cuda.synchronize()
        assert self.expected.any()
        assert torch.equal(self.outs, self.expected)


@contextlib.contextmanager
def short_lived_stream():
    """PyTorch's own streams come from a pool, and never end."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), NON_BLOCKING) == 0
    stream = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(stream):
        yield stream
    assert driver.cuStreamDestroy_v2(handle) == 0


def scratch_bytes():
    return _library.info()["cuda"]["scratch_bytes"]


def test_a_stream_handle_comes_back():
    decodes = LongDecodes(90)
    for index in range(90):
        with short_lived_stream():
            decodes.run_late(index)
    decodes.check()


def test_a_thread_id_comes_back():
    decodes = LongDecodes(90)

    def run(index):
        torch.cuda.set_device(0)
        with torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD_STREAM)):
            decodes.run_late(index)

    for index in range(90):
        thread = threading.Thread(target=run, args=(index,))
        thread.start()
        thread.join()
    decodes.check()


def test_a_stream_handle_comes_back_within_a_capture():
    decodes, graph = LongDecodes(24), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        origin = torch.cuda.current_stream()
        start, ends = origin.record_event(), []
        for index in range(24):
            with short_lived_stream() as branch:
                branch.wait_event(start)
                decodes.run(index, calls=20)
                ends.append(branch.record_event())
        for end in ends:
            origin.wait_event(end)
    graph.replay()
    decodes.check()


def test_streams_give_their_scratch_back():
    decodes = LongDecodes(1)

    def use_streams(count):
        for _ in range(count):
            with short_lived_stream() as stream:
                decodes.run(0)
                stream.synchronize()
        return scratch_bytes()

    assert use_streams(1) == use_streams(10_000)
    decodes.check()


def captured(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def test_graphs_run_at_once_from_many_threads():
    decodes = LongDecodes(48)
    graphs = [captured(lambda index=index: decodes.run(index, calls=3)) for index in range(48)]

    def replay(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # so that the queues fill, and then run together
            for graph in 5 * graphs[first::4]:
                graph.replay()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replay, range(4)))
    decodes.check()


def test_an_engines_decode_graphs_take_little_scratch():
    numbers = torch.arange(513, dtype=torch.int32, device="cuda")
    indptr, last = 256 * numbers, torch.full_like(numbers, 16)
    ids = torch.arange(512 * 256, dtype=torch.int32, device="cuda") % 256
    pages = torch.randn(256, 2, 8, 16, 128, dtype=torch.bfloat16, device="cuda")
    q = torch.randn(1, 32, 128, dtype=torch.bfloat16, device="cuda").repeat(512, 1, 1)
    out = torch.zeros_like(q)

    def decode(n):
        table = indptr[: n + 1], ids, last[:n]
        return ropewalk.paged_attention(q[:n], numbers[: n + 1], pages, *table, out=out[:n])

    alone, before = decode(1).clone(), scratch_bytes()
    batches = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
    graphs = [captured(lambda n=n: decode(n)) for n in batches]
    assert scratch_bytes() - before < 256 << 20
    for n, graph in zip(batches, graphs, strict=True):
        out.zero_()
        graph.replay()
        assert torch.equal(out[:n], alone.expand(n, -1, -1))
