"""CUDA graphs, the caller's stream, and calls that run at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import assert_same_bits, to_numpy, to_torch
from attention_batch import LAYOUTS, Batch, Case, make_sequences
from sample_calls import CALLS, function_of, sample_calls

every_call = pytest.mark.parametrize("name", CALLS)
SLOW = 20_000_000  # cycles; about 10 ms
# Long enough to be split across blocks, which is what needs scratch memory.
SPLIT = Case(((1, 5000), (1, 2500), (2, 900), (40, 90)), heads=(8, 2), dim=128)


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


def batches(count, device):
    return [Batch(SPLIT, device, make_sequences(SPLIT, seed)) for seed in range(count)]


@pytest.mark.cuda
@every_call
def test_runs_on_the_current_stream(name):
    call = CALLS[name]
    expected = call.results("cuda")
    filled, arguments = call.on("cuda"), call.on("cuda")
    for argument in call.names("fV"):
        arguments[argument].view(torch.uint8).zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        for argument in call.names("fV"):
            arguments[argument].copy_(filled[argument])
        assert_all_same(call.run(arguments), expected)


@pytest.mark.cuda
@every_call
def test_mixed_devices_are_refused(name):
    call = CALLS[name]
    for argument in call.names("ifV"):
        arguments = call.on("cuda") | {argument: to_torch(call.arguments[argument], "cpu")}
        with pytest.raises(ValueError, match=f"ropewalk.{function_of(name)}: .* is on device"):
            call.run(arguments)


@pytest.mark.cuda
def test_runs_on_the_device_of_the_tensors():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for call in CALLS.values():
        assert_all_same(call.results("cuda:1"), call.results("cuda:0"))
        assert torch.cuda.current_device() == 0


@pytest.mark.cuda
@every_call
def test_a_graph_replays_on_new_contents(name):
    call = CALLS[name]
    arguments = call.on("cuda")
    graph, results = capture(lambda: call.run(arguments))
    for seed in (1, 2, 0):
        changed = sample_calls(seed=seed)[name]
        for argument in call.names("ifV"):
            arguments[argument].copy_(to_torch(changed.arguments[argument], "cuda"))
        graph.replay()
        assert_all_same(results, changed.results("cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "steps",
    [
        [((128, 256), (128, 256)), ((1, 16), (255, 496))],
        [((1, 3008), (1, 3008)), ((1, 16), (1, 6000)), ((2, 6000), (0, 16))],
        [((1, 96),) * 40, ((0, 96),) * 39 + ((40, 96),)],
    ],
    ids=["prefill", "decode", "decode-to-prefill"],
)
def test_a_graph_follows_new_lengths(layout, steps):
    def tensors(batch):
        values = [x if isinstance(x, tuple) else (x,) for x in batch.arguments.values()]
        return [x for value in values for x in value if isinstance(x, torch.Tensor)]

    captured = Batch(Case(steps[0], layout), "cuda")
    graph, results = capture(captured.run)
    for placement, lengths in enumerate(steps[1:] + steps[:1], 1):
        changed = Batch(Case(lengths, layout), "cuda", placement=placement)
        for target, source in zip(tensors(captured), tensors(changed), strict=True):
            target.copy_(source)
        graph.replay()
        changed.check(*results)
        assert_all_same(results, changed.run())


@pytest.mark.cuda
def test_frequencies_first_used_in_a_capture_outlive_many_others():
    q = to_torch(np.ones((3, 1, 64)), "cuda", "float32")
    positions = torch.tensor([1, 50, 9000], device="cuda")

    def rotate(theta):
        return ropewalk.apply_rope_pos_ids(q, q, positions, rope_theta=theta)[0]

    graph, rotated = capture(lambda: rotate(1234.5))
    for theta in range(100, 400):
        rotate(theta)
    graph.replay()
    expected = reference.rope(to_numpy(q), to_numpy(positions), theta=1234.5)
    reference.assert_rope_close(rotated, expected, "float32")


@pytest.mark.cuda
def test_a_graph_survives_a_later_and_larger_call():
    [batch] = batches(1, "cuda")
    expected = batch.run()
    graph, results = capture(batch.run)
    larger = Batch(Case(((1, 3000),) * 12, heads=(32, 1), dim=256), "cuda")
    capture(larger.run)[0].replay()
    larger.run()
    graph.replay()
    assert_all_same(results, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_streams_do_not_share_scratch(graphs):
    work = batches(3, "cuda")
    expected = [to_numpy(batch.run()[0]) for batch in work]

    def repeat(batch):
        return [batch.run()[0] for _ in range(20)]

    captured = [capture(lambda batch=batch: repeat(batch)) for batch in work if graphs]
    streams, results = [torch.cuda.Stream() for _ in work], []
    torch.cuda.synchronize()
    for stream in streams:  # holds them back, so that their queues fill and then run together
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW)
    for i, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            if graphs:
                captured[i][0].replay()
            results.append(captured[i][1] if graphs else repeat(work[i]))
    torch.cuda.synchronize()
    for outputs, wanted in zip(results, expected, strict=True):
        assert_all_same(outputs, [wanted] * len(outputs))


@pytest.mark.parametrize("own_streams", [False, True], ids=["one-stream", "own-streams"])
def test_threads_do_not_share_scratch(device, own_streams):
    work = batches(3, device)
    expected = [to_numpy(batch.run()[0]) for batch in work]
    start = threading.Barrier(len(work))

    def repeat(batch):
        if device == "cuda" and own_streams:
            torch.cuda.set_stream(torch.cuda.Stream())
        start.wait(60)
        return [to_numpy(out) for out in [batch.run()[0] for _ in range(15)]]

    with ThreadPoolExecutor(len(work)) as pool:
        for outputs, wanted in zip(pool.map(repeat, work), expected, strict=True):
            assert_all_same(outputs, [wanted] * len(outputs))
