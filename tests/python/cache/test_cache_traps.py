"""One test for each row of docs/differences-from-tvm.md, through TVM's bare builtins."""

import contextlib
import json

import numpy as np
import pytest
import tvm_ffi
from tvm_ffi import Shape

import ropewalk
from arrays import normal, to_numpy, to_tvm
from cache_model import CheckedCache, builtin, empty, keep_the_gpu_busy

WINDOWS = {"support_sliding_window": True, "rope_mode": "normal"}
LAYERS = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 4}


@contextlib.contextmanager
def refused(checked, message, error=ValueError):
    free_pages = checked.cache.free_pages
    with pytest.raises(error, match=message):
        yield
    assert checked.cache.free_pages == free_pages
    for seq_id, sequence in checked.sequences.items():
        assert builtin("get_sequence_length")(checked.cache.raw, seq_id) == len(sequence)


def finish(checked):
    checked.check_everything()
    checked.check_no_leak()


def bare(device, **settings):
    return CheckedCache(device, "builtins", **settings)


def attend_with_shared_kv(checked, lengths):
    def attend(layer, q, k, v, expected):
        out, scale = empty(q.shape, "float32", checked.device), 0.25 / (layer + 1)
        inputs = map(checked.tensor, (q, k, v))
        builtin("attention_with_shared_kv")(checked.cache.raw, layer, scale, *inputs, out)
        checked.assert_close(out, expected, lengths)

    return attend


def attend_across(checked, batch, keys):
    def attend(layer, q, k, v, _):
        out, lse = (empty(shape, "float32", checked.device) for shape in (q.shape, q.shape[:2]))
        builtin("cross_attention")(checked.cache.raw, layer, 0.3, checked.tensor(q), out, lse)
        lengths = list(batch.values())
        checked.assert_close(out, checked.expected(layer, batch, lengths, q, 0.3, keys), [], lse)

    return attend


@pytest.mark.parametrize("leaves", [{0: 2, 1: 1, 2: 0}, {2: -1, 1: 0, 0: 2}])
def test_c1_commit_when_the_last_tree_is_a_chain(device, leaves):
    checked = bare(device, rope_mode="normal", max_total_seq_len=32)
    for seq_id in range(3):
        checked.start(seq_id, 5)
    checked.step({0: [-1, 0, 0], 1: [-1, 0], 2: [-1, 0, 1]})
    assert checked.cache.free_pages == 0
    checked.commit(leaves)
    checked.step({0: 1, 1: 1, 2: 1})
    finish(checked)


@pytest.mark.parametrize(("leaf", "kept"), [(2, 2), (5, 3), (-1, 0)])
def test_c2_commit_of_a_tree_grown_in_two_rounds(device, leaf, kept):
    checked = bare(device, rope_mode="normal")
    checked.start(0, 3)
    checked.step({0: [-1, 0, 0]})
    checked.step({0: [1, 2, 2]})
    checked.commit({0: leaf})
    assert checked.cache.length(0) == 3 + kept
    finish(checked)


@pytest.mark.parametrize("fork_at", [None, 16])
def test_c3_second_round_of_a_chain_stays_causal(device, fork_at):
    checked = bare(device)
    checked.start(0, 20)
    if fork_at:
        checked.fork(0, 1, fork_at)
    checked.step({0: [-1]})
    checked.step({0: [0, 1]})


def test_c4_second_round_on_a_forked_and_an_unforked_sequence(device):
    checked = bare(device)
    checked.start(0, 20)
    checked.fork(0, 1)
    checked.start(2, 5)
    checked.step({1: [-1, 0, 0], 2: [-1, 0, 0]})
    checked.step({1: [1, 2], 2: [1, 2]})
    checked.commit({1: 4, 2: 3})
    finish(checked)


@pytest.mark.parametrize("count", [1, 6, 7, 8])
def test_c5_pop_after_sliding(device, count):
    checked = bare(device, **WINDOWS)
    checked.add(0)
    checked.window(0, 8, 2)
    checked.step({0: 20})
    checked.pop(0, count)
    checked.poison_free_pages()
    assert checked.cache.length(0) == 8 - count
    checked.step({0: 15})
    finish(checked)


def test_c6_window_below_two_forks(device):
    checked = bare(device, **WINDOWS)
    checked.start(0, 33)
    checked.fork(0, 1, 16)
    checked.fork(0, 2, 32)
    checked.window(2, 36, 32)
    checked.step({2: 5})
    checked.pop(0, 15)
    checked.pop(2, 6)
    checked.step({2: 9})
    finish(checked)


def test_c6_two_forks_with_windows_decode_until_they_slide(device):
    checked = bare(device, **WINDOWS)
    checked.start(0, 40)
    for child in (1, 2):
        checked.fork(0, child)
        checked.window(child, 64, 4)
    for _ in range(45):
        checked.step({1: 1, 2: 1})
    finish(checked)


@pytest.mark.parametrize("child_sinks", [0, 16, 20])
@pytest.mark.parametrize(("size", "sinks", "length"), [(24, 20, 30), (40, 16, 16), (30, 3, 70)])
def test_c7_fork_under_a_window(device, size, sinks, length, child_sinks):
    checked = bare(device, **WINDOWS)
    checked.add(0)
    checked.window(0, size, sinks)
    checked.step({0: length})
    checked.fork(0, 1, 16)
    checked.fork(0, 2)
    checked.window(2, 33, child_sinks)
    checked.step({0: 40, 1: 40, 2: 40})
    assert [checked.cache.length(i) for i in range(3)] == [size, 56, 33]
    finish(checked)


@pytest.mark.parametrize("size", [20, 8])
def test_c8_shared_tokens_are_evicted_too(device, size):
    checked = bare(device, **WINDOWS)
    checked.start(0, 20)
    checked.fork(0, 1, 16)
    checked.window(1, size)
    checked.step({1: 29})
    finish(checked)


def test_c9_positions_count_the_kept_tokens(device):
    checked = bare(device, **WINDOWS)
    checked.add(0)
    checked.window(0, 4)
    checked.step({0: 13})
    assert checked.cache.length(0) == 4
    positions = []

    def note_positions(*_):
        positions.append(to_numpy(builtin("get_query_positions")(checked.cache.raw)).tolist())

    checked.step({0: 3}, after_layer=note_positions)
    assert positions[0] == [4, 5, 6]


def test_c10_a_step_that_cannot_finish(device):
    checked = bare(device, max_total_seq_len=32)
    checked.start(0, 4)
    with refused(checked, "needs 6 more.*2 are free", ropewalk.CacheFullError):
        checked.step({0: 100})
    with refused(checked, "no sequence 7"):
        checked.step({0: 1, 7: 1})
    with refused(checked, "129 tokens.*prefill_chunk_size"):
        checked.step({0: 129})
    checked.step({0: 44})
    assert checked.cache.free_pages == 0
    checked.check_no_leak()


def test_c11_a_cut_inside_a_page_with_the_pool_full(device):
    checked = bare(device, max_total_seq_len=32)
    checked.start(0, 48)
    checked.fork(0, 1, 20)
    checked.fork(0, 2)
    checked.pop(2, 30)
    with refused(checked, "0 are free", ropewalk.CacheFullError):
        checked.step({1: 1})
    checked.pop(0, 16)
    checked.step({1: 5})
    checked.remove(0)
    checked.step({2: 3, 1: 1})
    finish(checked)


@pytest.mark.parametrize("sharers", [2, 3])
def test_c11_the_last_user_of_a_shared_page_keeps_it(device, sharers):
    checked = bare(device, max_total_seq_len=16 * sharers)
    checked.start(0, 20)
    checked.start(9, 16 * (sharers - 1))
    for child in range(1, sharers):
        checked.fork(0, child, 17 + child)
    checked.remove(9)
    assert checked.cache.free_pages == sharers - 1
    with refused(checked, f"needs {sharers} more", ropewalk.CacheFullError):
        checked.step(dict.fromkeys(range(sharers), 1) | {0: 13})
    checked.step(dict.fromkeys(range(sharers), 2))
    finish(checked)


def test_c12_cross_attention_without_a_cached_token_gives_empty_rows(device):
    checked = bare(device)
    checked.add(0)
    checked.step({0: 3}, after_layer=attend_across(checked, {0: 3}, "past"))
    finish(checked)


def test_c13_mla_decode_when_two_blocks_are_widely_shared(device):
    mla = {"attn_kind": "mla", "num_kv_heads": 1, "head_dim": 72, "v_head_dim": 64}
    checked = bare(device, max_batch_size=40, max_total_seq_len=1400, **mla)
    checked.start(0, 513)
    checked.fork(0, 100, 16)
    for child in range(1, 40):
        checked.fork(0, child)
    checked.step(dict.fromkeys(range(40), 1))


def test_c14_shared_kv_and_a_layer_run_twice_after_a_window_has_slid(device):
    checked = bare(device, support_sliding_window=True)
    checked.start(0, 20)
    checked.window(0, 16)

    def again(layer, q, k, v, expected):
        attend_with_shared_kv(checked, [])(layer, q, k, v, expected)
        checked.assert_close(checked.prepare(layer, q, k, v, 0.25 / (layer + 1))(), expected, [])

    for length in [30, 30, 1]:
        checked.step({0: length}, after_layer=again)
    finish(checked)


@pytest.mark.parametrize("settings", [{}, LAYERS | {"layers": [{}, {"chunk": 16}]}])
def test_c15_after_self_attention_a_decodes_cross_attention_is_the_past(device, settings):
    checked, batch = bare(device, **settings), dict.fromkeys(range(4), 1)
    for seq_id, past in enumerate([0, 16, 21]):
        checked.start(seq_id, past)
    checked.fork(2, 3, 15)

    def in_two_parts(layer, q, k, v, expected):
        attend_across(checked, batch, "all")(layer, q, k, v, expected)
        out, lse = (empty(shape, "float32", device) for shape in (q.shape, q.shape[:2]))
        tensors = map(checked.tensor, (q, k, v))
        builtin("self_attention")(checked.cache.raw, layer, 0.3, *tensors, out, lse)
        attend_across(checked, batch, "past")(layer, q, k, v, expected)

    for _ in range(2):
        checked.step(batch, after_layer=in_two_parts)


def test_l1_a_chunk_longer_than_the_window(device):
    checked = bare(device, **LAYERS)
    checked.start(0, 5)
    checked.step({0: 50}, after_layer=attend_with_shared_kv(checked, [50]))


@pytest.mark.parametrize("rope_mode", ["none", "inline"])
def test_l2_a_window_across_a_fork(device, rope_mode):
    checked = bare(device, rope_mode=rope_mode, **LAYERS)
    checked.start(0, 16)
    checked.fork(0, 1)
    for batch in [{0: 1}, {1: 1}, {0: 2, 1: 1}, {0: 1, 1: 1}, {0: 1, 1: 9}, {0: 1, 1: 1}]:
        checked.step(batch)


@pytest.mark.parametrize("flag", [False, True])
def test_l3_sliding_layers_keep_the_caches_theta(device, flag):
    rope = {"rope_mode": "inline", "rope_theta": 1e6, "rope_scale": 3.0}
    checked = bare(device, support_sliding_window=flag, **rope, **LAYERS)
    checked.start(0, 2)
    checked.step({0: 2})


def test_l4_every_layer_slides(device):
    checked = bare(device, **LAYERS | {"attn_kind": "mha_sliding"})
    checked.start(0, 9)
    checked.step({0: 9})
    finish(checked)


def test_l5_windows_cross_attention_and_reading_back_with_sliding_layers(device):
    checked = bare(device, support_sliding_window=True, **LAYERS)
    checked.start(0, 9)
    checked.window(0, 8, 1)
    for length, keys in [(2, "past"), (1, "all"), (30, "past")]:
        checked.step({0: length}, after_layer=attend_across(checked, {0: length}, keys))
    k, v = (empty((2, 8, 2, 16), "float32", device) for _ in "kv")
    builtin("debug_get_kv")(checked.cache.raw, 0, 0, 8, k, v)
    np.testing.assert_array_equal(to_numpy(v), checked.sequences[0].v)
    finish(checked)


@pytest.mark.parametrize(("rope_mode", "size"), [("none", 4), ("normal", 8)])
def test_l5_an_engine_that_passes_on_the_layers_window_evicts_nothing(device, rope_mode, size):
    checked = bare(device, support_sliding_window=True, rope_mode=rope_mode, **LAYERS)
    checked.add(0)
    checked.cache.window(0, size)
    checked.step({0: 20})
    finish(checked)


@pytest.mark.parametrize("window", [2, 8])
def test_l6_a_trees_later_rounds_on_sliding_layers(device, window):
    checked = bare(device, **LAYERS | {"layer_sliding_window_size": window})
    checked.start(0, 30)
    for parents in [[-1, 0, 0], [1, 2], [3], [5, 4, 6]]:
        checked.step({0: parents})
    checked.commit({0: 8})
    finish(checked)


@pytest.mark.cuda
def test_s1_the_cache_follows_the_current_stream():
    import torch

    checked, side = bare("cuda", num_layers=1), torch.cuda.Stream()
    checked.start(0, 5)
    first, second = checked.draw(3), checked.draw(1)
    calls = [checked.prepare(0, *checked.inputs(0, drawn), 0.25) for drawn in (first, second)]
    with checked.cache.step([0], [3]):
        keep_the_gpu_busy("cuda")
        calls[0]()
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), side.cuda_stream):
        checked.cache.fork(0, 1)
        with checked.cache.step([1], [1]):
            out = calls[1]()
    checked.extend({0: 3}, first)
    checked.extend({0: 1}, second)
    checked.assert_close(out, checked.expected(0, [0], [1], second[0][0], 0.25), [1])


def test_s2_steps_queued_without_a_wait(device):
    checked = bare(device, num_layers=1)
    checked.start(0, 20)
    checked.start(1, 40)
    steps = [({turn % 2: 1 + turn}, checked.draw(1 + turn)) for turn in range(8)]
    calls = [checked.prepare(0, *checked.inputs(0, drawn), 0.25) for _, drawn in steps]
    keep_the_gpu_busy(device)
    for (batch, _), call in zip(steps, calls, strict=True):
        with checked.cache.step(list(batch), list(batch.values())):
            call()
    for (batch, drawn), call in zip(steps, calls, strict=True):
        checked.extend(batch, drawn)
        expected = checked.expected(0, batch, list(batch.values()), drawn[0][0], 0.25)
        checked.assert_close(call.keywords["out"], expected, [])


@pytest.mark.parametrize("manager", ["ropewalk", "tvm"])
@pytest.mark.parametrize("move", ["fork", "commit"])
def test_s3_copies_wait_for_the_append(device, move, manager):
    checked = bare(device, num_layers=1, manager=manager)
    qkv = normal(checked.rng, (3, 8, 16), "float32")
    inputs, out = checked.tensor(qkv), empty((3, 4, 16), "float32", device)
    k, v = (empty((1, 2, 2, 16), "float32", device) for _ in "kv")
    cache = checked.cache
    cache.add(0)
    with cache.step([0], [3], [[-1, 0, 0]] if move == "commit" else None):
        keep_the_gpu_busy(device)
        cache.attention(0, inputs, sm_scale=1.0, out=out)
    cache.commit({0: 2}) if move == "commit" else cache.fork(0, 1, 2)
    if manager == "tvm":  # only a step waits for its copies
        builtin("begin_forward")(cache.raw, [0], [1])
        builtin("get_query_positions")(cache.raw)
    builtin("debug_get_kv")(cache.raw, int(move == "fork"), 0, 2, k, v)
    np.testing.assert_array_equal(to_numpy(v)[0], qkv[[0, 2 if move == "commit" else 1], 6:])


def test_d1_pipeline_stages_without_worker_groups(device):
    settings = {"version": 1, "num_layers": 4, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 8}
    CheckedCache(device)  # loads TVM's CUDA runtime
    arguments = Shape([1, 16, 16, 16, 0]), Shape([0, 1, 4]), json.dumps(settings)
    with pytest.raises(ValueError, match=r"layer_partition has 2 stages.*worker groups"):
        tvm_ffi.get_global_func("ropewalk.create_paged_kv_cache")(
            *arguments, to_tvm(np.zeros(1), device, "float32"), None
        )
