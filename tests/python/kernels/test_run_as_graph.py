"""`run_as_graph` gives the bits of its calls made one by one, whatever changes between runs."""

import pytest
import torch

import ropewalk
from cache_model import builtin
from layer_calls import function, linear_arguments

HIDDEN, HEADS, KV_HEADS, DIM, LAYERS, TOKENS = 512, 8, 2, 64, 2, 300
REPEATS = 7  # A graph is built in the fourth.


class Model:
    """Every tensor stays at its address, as in the VM."""

    def __init__(self, device, joined):
        self.device, self.joined = device, joined
        self.random = torch.Generator(device).manual_seed(0)
        self.new_weights()
        self.new_cache()
        self.x, self.y, self.attended = (self.normal(TOKENS, HIDDEN) for _ in range(3))
        self.qkv = self.normal(TOKENS, HEADS + 2 * KV_HEADS, DIM)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random, device=self.device, dtype=torch.float16)

    def new_weights(self):
        sizes = (HEADS + 2 * KV_HEADS) * DIM, HIDDEN
        self.weights = [[self.normal(size, HIDDEN) / 20 for size in sizes] for _ in range(LAYERS)]

    def new_cache(self, **settings):
        self.cache = None  # The next may take its addresses.
        self.cache = ropewalk.KVCache.create(
            num_layers=LAYERS,
            num_qo_heads=HEADS,
            num_kv_heads=KV_HEADS,
            head_dim=DIM,
            dtype="float16",
            device=self.device,
            max_batch_size=4,
            max_total_seq_len=4096,
            prefill_chunk_size=TOKENS,
            rope_mode="normal",
            **settings,
        )
        for sequence in range(4):
            self.cache.add(sequence)

    def step(self, lengths):
        x, y, attended, qkv = (t[: sum(lengths)] for t in (self.x, self.y, self.attended, self.qkv))
        x.copy_(self.normal(*x.shape))
        linear, attend, calls = function("linear"), function("attention_with_fused_qkv"), []
        for layer, (first, second) in enumerate(self.weights):
            calls += [
                [linear, *linear_arguments(x, [first], qkv.flatten(1), norm="rms", eps=1e-5)],
                [attend, self.cache.raw, layer, 0.125, qkv, None, attended.view(-1, HEADS, DIM)],
                [linear, *linear_arguments(attended, [second], y, residual=x, constant=True)],
            ]
            x, y = y, x
        with self.cache.step(list(range(len(lengths))), lengths):
            if self.joined:
                function("run_as_graph")(*(part for call in calls for part in call))
            else:
                for callee, *arguments in calls:
                    callee(*arguments)
        return x.clone()

    def steps(self, *lengths):
        return [self.step(list(lengths)) for _ in range(REPEATS)]


def batches(model):
    lengths = [(1,), (1, 1, 1), (2, 5), (5, 2), (TOKENS,), (1,), (100, 1), (1, 1, 1)]
    return [out for batch in lengths for out in model.steps(*batch)]


def weights(model):
    outs = model.steps(1, 1)
    model.weights[1][1].neg_()
    outs += model.steps(1, 1)
    model.weights[1][1] = model.normal(HIDDEN, HIDDEN) / 20
    outs += model.steps(1, 1)
    model.new_weights()
    return outs + model.steps(1, 1)


def caches(model):
    outs = []
    for settings in [{}, {"rope_theta": 50.0}, {"rope_theta": 7.0}, {"manager": "tvm"}]:
        model.new_cache(**settings)
        outs += model.steps(1, 1)
    return outs


@pytest.mark.parametrize("history", [batches, weights, caches])
def test_the_bits_are_those_of_single_calls(device, history):
    joined, single = (torch.cat(history(Model(device, joined))) for joined in (True, False))
    assert single.isfinite().all()
    assert torch.equal(joined, single)


@pytest.mark.cuda
def test_a_stream_whose_scratch_has_moved_gets_a_new_graph():
    def history(model):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            outs = model.steps(1) + model.steps(TOKENS) + model.steps(20, 20) + model.steps(1)
            torch.cuda.synchronize()
        return outs

    joined, single = (torch.cat(history(Model("cuda", joined))) for joined in (True, False))
    assert torch.equal(joined, single)


@pytest.mark.cuda
def test_a_repeated_step_is_one_launch():
    model = Model("cuda", joined=True)
    model.steps(1, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        model.step([1, 1])
    names = [event.name for event in profiler.events()]
    assert sum("GraphLaunch" in name for name in names) == 1
    assert not any("LaunchKernelEx" in name for name in names)


def test_the_calls_before_a_refused_one_have_run(device):
    x = torch.ones(1, 64, device=device)
    out, norm = torch.empty_like(x), function("norm")
    call = [norm, x, "rms", None, None, 0.0, None, out]
    for _ in range(REPEATS):
        function("run_as_graph")(*call, *call)
    out.zero_()
    with pytest.raises(ValueError, match=r"ropewalk\.norm: norm is 'other'"):
        function("run_as_graph")(*call, norm, x, "other", *call[3:])
    torch.testing.assert_close(out, x)


def test_a_run_that_fails_after_its_last_layer_leaves_no_step(device):
    model = Model(device, joined=True)
    raw, out = model.cache.raw, model.attended[:1].view(1, HEADS, DIM)
    attend = function("attention_with_fused_qkv")
    calls = [
        part for i in range(LAYERS) for part in (attend, raw, i, 1.0, model.qkv[:1], None, out)
    ]
    builtin("begin_forward")(raw, [0], [1])
    with pytest.raises(TypeError, match=r"ropewalk\.norm"):
        function("run_as_graph")(*calls, function("norm"))
    builtin("end_forward")(raw)
    assert model.cache.length(0) == 0


@pytest.mark.parametrize("arguments", [(), (1,)])
def test_a_function_must_come_first(arguments):
    with pytest.raises(TypeError, match="run_as_graph: expected functions"):
        function("run_as_graph")(*arguments)
