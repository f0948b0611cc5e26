"""A step captured in a CUDA graph serves every later one of the same counts."""

import ctypes

import numpy as np
import pytest
import torch
import tvm_ffi

from arrays import to_torch
from cache_model import CheckedCache, builtin, lengths_and_parents, random_tree

pytestmark = pytest.mark.cuda

SIZES = {"max_batch_size": 12, "max_total_seq_len": 6000, "prefill_chunk_size": 512}
LLAMA = {"dtype": "float16", "rope_mode": "normal", "head_dim": 64} | SIZES


class Replayed:
    """Runs steps of `tokens` tokens, of which it captures the first."""

    def __init__(self, checked, tokens):
        self.checked, self.graph = checked, None
        self.qkv = [to_torch(x, "cuda") for x in self.fused(checked.draw(tokens))]

    def fused(self, drawn):
        layers = range(len(self.checked.layers))
        return [np.concatenate(self.checked.inputs(layer, drawn), axis=1) for layer in layers]

    def step(self, batch):
        checked, (lengths, parents) = self.checked, lengths_and_parents(batch)
        drawn = checked.draw(sum(lengths))
        for buffer, values in zip(self.qkv, self.fused(drawn), strict=True):
            buffer.copy_(to_torch(values, "cuda"))
        with checked.cache.step(list(batch), lengths, parents):
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph(keep_graph=True)
                with torch.cuda.graph(self.graph):
                    attend = checked.cache.attention
                    self.outputs = [attend(i, qkv, sm_scale=0.1) for i, qkv in enumerate(self.qkv)]
            self.graph.replay()
        checked.extend(batch, drawn)
        for layer, out in enumerate(self.outputs):
            q = checked.inputs(layer, drawn)[0]
            checked.assert_close(out, checked.expected(layer, batch, lengths, q, 0.1), lengths)
        for seq_id in batch:
            checked.sequences[seq_id].slide()


every_kind = pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "float32"},
        {"layers": [{"window": 40}, {"chunk": 64}], "free_sliding_pages": True},
        {"support_sliding_window": True},
        {"kv_dtype": "float8_e4m3fn", "rope_mode": "none"},
    ],
    ids=["plain", "float32", "sliding", "windows", "fp8"],
)


@every_kind
def test_a_layer_of_a_mixed_step_is_two_launches(settings):
    checked = CheckedCache("cuda", **LLAMA | settings)
    for seq_id, length in enumerate([2000, 14, 0]):
        checked.start(seq_id, length)
    mixed = Replayed(checked, 141)
    mixed.step({0: 40, 1: 1, 2: 100})
    mixed.step({0: 1, 1: 137, 2: 3})
    graph, nodes = ctypes.c_void_p(mixed.graph.raw_cuda_graph()), ctypes.c_size_t()
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(graph, None, ctypes.byref(nodes)) == 0
    assert nodes.value == 2 * len(checked.layers)


@every_kind
def test_decode_as_sequences_grow_come_and_go(settings):
    checked = CheckedCache("cuda", **LLAMA | settings)
    for seq_id, length in enumerate([0, 14, 30]):
        checked.start(seq_id, length)
    if "support_sliding_window" in settings:
        checked.window(2, 33, 4)
    decode = Replayed(checked, 3)
    for _ in range(20):
        decode.step({0: 1, 1: 1, 2: 1})
    checked.remove(1)
    checked.start(3, 4000)
    checked.fork(3, 4, 3999)
    for _ in range(3):
        decode.step({4: 1, 2: 1, 3: 1})
    checked.check_everything()


@pytest.mark.parametrize("captures_forks", [False, True])
def test_a_graph_serves_batches_with_and_without_a_shared_prefix(captures_forks):
    checked = CheckedCache("cuda", **LLAMA | {"num_layers": 1})
    checked.start(100, 2000)
    for seq_id in range(12):
        checked.fork(100, seq_id)
        checked.start(20 + seq_id, 5 + seq_id)
    batches = [dict.fromkeys(range(first, first + 12), 1) for first in (20, 0)]
    decode = Replayed(checked, 12)
    for turn in range(4):
        decode.step(batches[(turn + captures_forks) % 2])


def test_trees_and_other_cuts_of_the_same_tokens():
    checked = CheckedCache("cuda", **LLAMA, layers=[{"window": 3}, {}])
    checked.start(0, 100)
    checked.start(1, 2)
    verify, chunks = Replayed(checked, 40), Replayed(checked, 40)
    for size in [8, 39, 1]:
        chunks.step({0: size, 1: 40 - size})
        verify.step({1: random_tree(checked.rng, size), 0: random_tree(checked.rng, 40 - size)})
        checked.commit({1: size - 1, 0: 0})


def test_positions_stay_at_one_address_and_a_step_cannot_begin_in_a_capture():
    checked = CheckedCache("cuda", **LLAMA)
    addresses = set()

    def note(*_):
        addresses.add(
            torch.from_dlpack(builtin("get_query_positions")(checked.cache.raw)).data_ptr()
        )

    checked.add(0, 1)
    for batch in [{0: 70}, {0: 1, 1: 1}]:
        checked.step(batch, after_layer=note)
    assert len(addresses) == 1
    with torch.cuda.graph(torch.cuda.CUDAGraph()), tvm_ffi.use_torch_stream():
        torch.zeros(1, device="cuda")
        with pytest.raises(ValueError, match="before the capture"):
            builtin("begin_forward")(checked.cache.raw, [0], [1])
