"""One test for each trap in docs/differences-from-tvm.md: our right result, or our refusal.

A trap that a slot repairs is run through TVM's bare builtins. After a refusal, every sequence must
still be as it was.
"""

import contextlib
import json

import numpy as np
import pytest
import tvm_ffi
from tvm_ffi import Shape

import ropewalk
from arrays import normal, to_numpy, to_tvm
from cache_model import CheckedCache, builtin, empty

WINDOWS = {"support_sliding_window": True, "rope_mode": "normal"}
LAYERS = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 4}
LENGTHS = {"original_max_position_embeddings": 32, "max_position_embeddings": 256}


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


def keep_the_gpu_busy(device):
    if device == "cuda":
        import torch

        torch.cuda._sleep(100_000_000)  # clock cycles, on the default stream


@pytest.mark.parametrize("leaves", [{0: 2, 1: 1, 2: 0}, {2: -1, 1: 0, 0: 2}])
def test_c1_commit_when_the_last_tree_is_a_chain(device, leaves):
    checked = CheckedCache(device, rope_mode="normal", max_total_seq_len=32)
    for seq_id in range(3):
        checked.start(seq_id, 5)
    checked.step({0: [-1, 0, 0], 1: [-1, 0], 2: [-1, 0, 1]})
    assert checked.cache.free_pages == 0
    checked.commit(leaves)
    checked.step({0: 1, 1: 1, 2: 1})
    finish(checked)


def test_c2_commit_of_a_tree_grown_in_two_rounds(device):
    checked = CheckedCache(device)
    checked.start(0, 3)
    checked.step({0: [-1, 0, 0]})
    checked.step({0: [1, 2, 2]})
    with refused(checked, "grew in 2 steps.*leaf -1"):
        checked.commit({0: 2})
    checked.commit({0: -1})
    finish(checked)


@pytest.mark.parametrize("fork_at", [None, 16])
def test_c3_second_round_of_a_chain_stays_causal(device, fork_at):
    checked = CheckedCache(device, "builtins")
    checked.start(0, 20)
    if fork_at:
        checked.fork(0, 1, fork_at)
    checked.step({0: [-1]})
    checked.step({0: [0, 1]})


def test_c4_second_round_on_a_forked_and_an_unforked_sequence(device):
    checked = CheckedCache(device)
    checked.start(0, 20)
    checked.fork(0, 1)
    checked.start(2, 5)
    checked.step({1: [-1, 0, 0], 2: [-1, 0, 0]})
    with refused(checked, "tree mask of sequence 2.*separate batches"):
        checked.step({1: [1, 2], 2: [1, 2]})
    checked.commit({1: 2, 2: 2})
    finish(checked)


def test_c5_pop_after_sliding(device):
    checked = CheckedCache(device, **WINDOWS)
    checked.add(0)
    checked.window(0, 8)
    checked.step({0: 6})
    checked.pop(0, 1)
    checked.step({0: 15})
    with refused(checked, "has slid.*Remove"):
        checked.pop(0, 1)
    finish(checked)


def test_c6_window_below_two_forks(device):
    checked = CheckedCache(device, **WINDOWS)
    checked.start(0, 33)
    checked.fork(0, 1, 16)
    checked.fork(0, 2, 32)
    with refused(checked, "more than one position"):
        checked.window(2, 36, 32)
    checked.step({2: 5})
    finish(checked)


def test_c6_second_fork_or_pop_above_a_window(device):
    checked = CheckedCache(device, **WINDOWS)
    checked.start(0, 33)
    checked.fork(0, 2, 32)
    checked.window(2, 36, 32)
    with refused(checked, "regroup the pages of sequence 2"):
        checked.fork(0, 1, 16)
    with refused(checked, "regroup the pages of sequence 2"):
        checked.pop(0, 15)
    with refused(checked, "would lose in a pop past its fork"):
        checked.pop(2, 1)
    checked.step({2: 5})
    finish(checked)


@pytest.mark.parametrize(("size", "sinks", "length"), [(24, 20, 30), (40, 16, 16)])
def test_c7_fork_under_a_window(device, size, sinks, length):
    checked = CheckedCache(device, **WINDOWS)
    checked.add(0)
    checked.window(0, size, sinks)
    checked.step({0: length})
    with refused(checked, "lose track of its sinks"):
        checked.fork(0, 1, 16)
    checked.fork(0, 1, 15)
    checked.step({0: 40, 1: 40})
    assert (checked.cache.length(0), checked.cache.length(1)) == (size, 55)
    finish(checked)


@pytest.mark.parametrize("size", [20, 8])
def test_c8_shared_tokens_are_always_sinks(device, size):
    checked = CheckedCache(device, **WINDOWS)
    checked.start(0, 20)
    checked.fork(0, 1, 16)
    with refused(checked, "at least 16 sinks"):
        checked.window(1, size)
    checked.window(1, 20, 16)
    checked.step({1: 9})
    finish(checked)


def test_c9_positions_count_the_kept_tokens(device):
    checked = CheckedCache(device, **WINDOWS)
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
    checked = CheckedCache(device, max_total_seq_len=32)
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
    checked = CheckedCache(device, max_total_seq_len=32)
    checked.start(0, 48)
    with refused(checked, "0 are free", ropewalk.CacheFullError):
        checked.fork(0, 1, 20)
    checked.fork(0, 1)
    with refused(checked, "0 are free", ropewalk.CacheFullError):
        checked.pop(1, 1)
    finish(checked)


def test_c12_cross_attention_without_a_cached_token(device):
    checked = CheckedCache(device)
    checked.add(0)
    with refused(checked, "first prefill"), checked.cache.step([0], [3]):
        checked.cache.cross_attention(0, checked.tensor(np.ones((3, 4, 16))))
    finish(checked)


def test_l1_a_chunk_longer_than_the_window(device):
    checked = CheckedCache(device, "builtins", **LAYERS)
    checked.start(0, 5)
    checked.step({0: 50})


def test_l1_the_bare_shared_kv_builtin_does_not_guess_the_layer(device):
    checked = CheckedCache(device, "builtins", **LAYERS)

    def attend(layer, q, k, v, expected):
        out = empty(q.shape, "float32", device)
        arguments = checked.cache.raw, layer, 0.25 / (layer + 1), *map(checked.tensor, (q, k, v))
        if len(q) > 4:
            with pytest.raises(ValueError, match=r"Call ropewalk\.self_attention"):
                builtin("attention_with_shared_kv")(*arguments, out)
            tvm_ffi.get_global_func("ropewalk.attention_with_shared_kv")(*arguments, out)
        else:
            builtin("attention_with_shared_kv")(*arguments, out)
        checked.assert_close(out, expected, [len(q)])

    checked.add(0)
    checked.step({0: 17}, after_layer=attend)
    checked.fork(0, 1)
    for length in [1, 4, 1]:
        checked.step({1: length}, after_layer=attend)


@pytest.mark.parametrize("rope_mode", ["none", "inline"])
def test_l2_a_window_across_a_fork(device, rope_mode):
    checked = CheckedCache(device, "builtins", rope_mode=rope_mode, **LAYERS)
    checked.start(0, 16)
    checked.fork(0, 1)
    for batch in [{0: 1}, {1: 1}, {0: 2, 1: 1}, {0: 1, 1: 1}, {0: 1, 1: 9}, {0: 1, 1: 1}]:
        checked.step(batch)


@pytest.mark.parametrize("flag", [False, True])
def test_l3_sliding_layers_keep_the_caches_theta(device, flag):
    rope = {"rope_mode": "inline", "rope_theta": 1e6, "rope_scale": 3.0}
    checked = CheckedCache(device, "builtins", support_sliding_window=flag, **rope, **LAYERS)
    checked.start(0, 2)
    checked.step({0: 2})


def test_l4_every_layer_slides(device):
    checked = CheckedCache(device, "builtins", **LAYERS | {"attn_kind": "mha_sliding"})
    checked.start(0, 9)
    checked.step({0: 9})
    finish(checked)


def test_l5_what_tvm_lacks_for_sliding_layers(device):
    checked = CheckedCache(device, support_sliding_window=True, **LAYERS)
    checked.start(0, 9)
    with refused(checked, "evicts nothing"):
        checked.window(0, 8)
    with refused(checked, "treat as MLA"), checked.cache.step([0], [2]):
        checked.cache.cross_attention(0, checked.tensor(np.ones((2, 4, 16))))
    finish(checked)


def test_l6_a_trees_later_rounds_on_sliding_layers(device):
    checked = CheckedCache(device, **LAYERS | {"layer_sliding_window_size": 8})
    checked.start(0, 3)
    checked.step({0: [-1, 0, 0]})
    checked.step({0: [1, 2]})
    with refused(checked, "whole tree in one step"):
        checked.step({0: [1]})
    checked.commit({0: -1})
    finish(checked)


def test_c13_mla_decode_when_two_blocks_are_widely_shared(device):
    mla = {"attn_kind": "mla", "num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
    checked = CheckedCache(device, max_batch_size=32, max_total_seq_len=640, **mla)
    checked.start(0, 33)
    checked.fork(0, 100, 16)
    for child in range(1, 32):
        checked.fork(0, child)
    with refused(checked, "batches of 31"):
        checked.step(dict.fromkeys(range(32), 1))
    checked.step(dict.fromkeys(range(31), 1))


def test_c14_shared_kv_after_a_window_has_slid(device):
    checked = CheckedCache(device, **WINDOWS)

    def attend(layer, q, k, v, expected):
        with pytest.raises(ValueError, match="already overwritten"):
            checked.cache.attention_with_shared_kv(layer, *map(checked.tensor, (q, k, v)))

    checked.start(0, 20)
    checked.window(0, 16)
    checked.step({0: 30}, after_layer=attend)
    finish(checked)


@pytest.mark.cuda
def test_s1_a_stream_selected_after_creation():
    import torch

    checked = CheckedCache("cuda")
    checked.start(0, 5)
    side = torch.cuda.Stream()
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), side.cuda_stream):
        with refused(checked, "Select the stream before creating"):
            checked.step({0: 1})
        on_the_side = CheckedCache("cuda")
        on_the_side.start(0, 20)
        on_the_side.fork(0, 1, 18)
        finish(on_the_side)
    qkv = torch.ones(1, 8, 16, device="cuda")
    with refused(checked, "Select the stream"), checked.cache.step([0], [1]):  # noqa: SIM117
        with torch.cuda.stream(side):
            checked.cache.attention(0, qkv)
    finish(checked)


def test_s2_steps_queued_without_a_wait(device):
    checked = CheckedCache(device, num_layers=1)
    checked.start(0, 20)
    checked.start(1, 40)
    # With q = 0 a result is the mean of the values, which shows whose pages the step read.
    qkv = np.zeros((1, 8, 16))
    inputs, outputs = checked.tensor(qkv), [empty((1, 4, 16), "float32", device) for _ in "01"]
    for seq_id, out in enumerate(outputs):
        with checked.cache.step([seq_id], [1]):
            keep_the_gpu_busy(device)
            checked.cache.attention(0, inputs, out=out)
    for seq_id, out in enumerate(outputs):
        values = checked.sequences[seq_id].v[0]
        mean = values.sum(0).repeat(2, axis=0) / (len(values) + 1)
        np.testing.assert_allclose(to_numpy(out)[0], mean, atol=1e-6)


@pytest.mark.parametrize("move", ["fork", "commit"])
def test_s3_copies_wait_for_the_append(device, move):
    checked = CheckedCache(device, "builtins", num_layers=1)
    qkv = normal(checked.rng, (3, 8, 16), "float32")
    inputs, out = checked.tensor(qkv), empty((3, 4, 16), "float32", device)
    k, v = (empty((1, 2, 2, 16), "float32", device) for _ in "kv")
    cache = checked.cache
    cache.add(0)
    with cache.step([0], [3], [[-1, 0, 0]] if move == "commit" else None):
        keep_the_gpu_busy(device)
        cache.attention(0, inputs, sm_scale=1.0, out=out)
    cache.commit({0: 2}) if move == "commit" else cache.fork(0, 1, 2)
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


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_k1_a_tree_reaches_the_right_slot(device, dtype):
    checked = CheckedCache(device, "builtins", num_layers=1, dtype=dtype)
    qkv = np.zeros((1, 3, 8, 16))
    qkv[0, :, 6:] = np.array([3, 6, 12])[:, None, None]

    def check(layer, q, k, v, expected):
        np.testing.assert_array_equal(expected.out[:, 0, 0], [3, 4.5, 7.5])

    checked.add(0)
    checked.step({0: [-1, 0, 0]}, qkv, after_layer=check)


def test_k2_a_paged_tree_over_past_keys(device):
    checked = CheckedCache(device, "builtins")
    checked.start(0, 32)
    checked.step({0: [-1, 0, 0]})
    checked.step({0: [1]})


def test_k3_pages_of_32(device):
    checked = CheckedCache(device, "builtins", page_size=32)
    checked.start(0, 70)
    checked.fork(0, 1, 50)
    finish(checked)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("feature", "sm_scale"), [(80, 1.0), (80, 0.1), (0, 1e-5)])
def test_k4_no_finite_stand_in_for_minus_infinity(device, dtype, feature, sm_scale):
    """Sequence 1 has raw scores of -102,400 or 0. Beside sequence 0 it merges with empty rows."""
    checked = CheckedCache(device, "builtins", num_layers=1, dtype=dtype)
    checked.start(0, 2)
    checked.add(1)
    for batch in [{0: 1, 1: 2}, {0: 1, 1: 1}]:
        qkv = normal(checked.rng, (1, sum(batch.values()), 8, 16), dtype)
        qkv[:, 1:, :4], qkv[:, 1:, 4:6] = feature, -feature
        checked.step(batch, qkv, sm_scale)


def test_k5_a_row_that_sees_no_past_key(device):
    checked = CheckedCache(device, "builtins", **LAYERS)
    checked.start(0, 2)
    checked.step({0: 4})


@pytest.mark.parametrize("scaling", [None, {"rope_type": "gptj"}])
@pytest.mark.parametrize("mode", [{"rope_mode": "inline"}, WINDOWS], ids=["inline", "forced"])
def test_k6_inline_rope_is_partial_and_paired_as_asked(device, mode, scaling):
    checked = CheckedCache(device, "builtins", rotary_dim=8, rope_scaling=scaling, **mode)
    checked.start(0, 4)
    finish(checked)


def stored_unit_pairs(device, scaling, steps, **settings):
    """Keys of (1, 0) pairs as the cache holds them: the cosines and sines of each position."""
    rope = {"rope_mode": "normal", "rope_scaling": scaling, "head_dim": 64, "num_layers": 1}
    checked = CheckedCache(device, "builtins", **rope, **settings)
    first = slice(0, 64, 2) if scaling.get("rope_type") == "llama4" else slice(32)
    checked.add(0)
    for length in steps:
        qkv = np.zeros((1, length, 8, 64))
        qkv[..., first] = 1
        checked.step({0: length}, qkv)
    k, v = (empty((1, sum(steps), 2, 64), "float32", device) for _ in "kv")
    builtin("debug_get_kv")(checked.cache.raw, 0, 0, sum(steps), k, v)
    keys = to_numpy(k)[0, :, 0]
    return keys[:, first] + 1j * np.delete(keys, np.arange(64)[first], axis=1)


def test_k7_yarn_follows_hugging_face(device):
    yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
    pairs = stored_unit_pairs(device, yarn, [2], rope_theta=150_000.0)[1]
    np.testing.assert_allclose(np.angle(pairs[[12, 20]]), [7.01571e-3, 1.81883e-5], atol=1e-6)
    np.testing.assert_allclose(abs(pairs), 1 + 0.1 * np.log(32), rtol=1e-5)


@pytest.mark.parametrize(("capacity", "divisor"), [(32, 2), (64, 8)])
def test_k8_longrope_ignores_the_size_of_the_step(device, capacity, divisor):
    factors = {"short_factor": [2] * 32, "long_factor": [8] * 32}
    scaling = {"rope_type": "longrope", **factors, **LENGTHS}
    pairs = stored_unit_pairs(device, scaling, [2, 40, 1], max_total_seq_len=capacity)
    np.testing.assert_allclose(np.angle(pairs[1:, 0] / pairs[:-1, 0]), 1 / divisor, atol=2e-5)


def test_k9_llama4_pairs_neighbours(device):
    bands = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    pairs = stored_unit_pairs(device, {"rope_type": "llama4", **bands, **LENGTHS}, [2])[1]
    np.testing.assert_allclose(abs(pairs), 1, rtol=1e-5)
    np.testing.assert_allclose(np.angle(pairs[0]), 1, atol=1e-5)


@pytest.mark.parametrize("key", ["rope_type", "type"])
@pytest.mark.parametrize(("kind", "angle"), [("default", 1), ("linear", 0.25), ("dynamic", 1)])
def test_k10_every_type_under_either_key(device, key, kind, angle):
    pairs = stored_unit_pairs(device, {key: kind, "factor": 4, **LENGTHS}, [2])[1]
    np.testing.assert_allclose(np.angle(pairs[0]), angle, atol=1e-5)
