"""Decode under per-sequence windows, where the new token's key is in no page yet."""

import numpy as np
import pytest

from arrays import assert_same_bits, normal, to_numpy
from cache_model import CheckedCache

WINDOWS = {"support_sliding_window": True, "max_total_seq_len": 2048, "dtype": "float16"}
SHAPES = {
    "llama": {"num_qo_heads": 8, "head_dim": 128, "rope_mode": "normal"},
    "unrotated": {"head_dim": 64, "dtype": "bfloat16", "page_size": 8, "soft_cap": 3.0},
    "wide": {"head_dim": 256, "rope_mode": "inline", "page_size": 32},
    "narrow pairs": {"head_dim": 136, "rope_mode": "inline", "rotary_dim": 134, "page_size": 5},
    "narrow pairs, long tiles": {"head_dim": 128, "rope_mode": "inline", "rotary_dim": 126},
    "large group": {"num_qo_heads": 40, "num_kv_heads": 1, "head_dim": 64, "rope_mode": "normal"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_own_key_on_either_side_of_a_tile_edge(device, shape):
    checked = CheckedCache(device, "builtins", **WINDOWS | SHAPES[shape])
    for seq_id, length in enumerate([0, 14, 62, 126, 254, 700]):
        checked.start(seq_id, length)
    checked.window(3, 128)
    checked.window(5, 505, 7)
    for _ in range(5):
        checked.step(dict.fromkeys(range(6), 1))
        checked.poison_free_pages()
    checked.check_no_leak()


@pytest.mark.parametrize("children", [1, 40])
def test_own_key_follows_the_whole_past_of_a_fork(device, children):
    checked = CheckedCache(device, "builtins", max_batch_size=48, **WINDOWS | SHAPES["llama"])
    checked.start(0, 150)
    for child in range(1, children + 1):
        checked.fork(0, child, 131)
    checked.window(1, 134, 130)
    for _ in range(5):
        checked.step(dict.fromkeys(range(children + 1), 1))


@pytest.mark.parametrize("length", [0, 300])
def test_same_bits_in_any_batch(device, length):
    outputs = []
    for neighbours in ([], [1, 2, 3]):
        checked = CheckedCache(device, **WINDOWS | SHAPES["llama"])
        for seq_id in neighbours:
            checked.start(seq_id, 70 * seq_id)
        checked.rng = np.random.default_rng(5)
        checked.start(0, length)
        own = normal(checked.rng, (1, 12, 128), "float16")
        others = normal(checked.rng, (len(neighbours), 12, 128), "float16")
        qkv = checked.tensor(np.concatenate([others, own]))
        with checked.cache.step([*neighbours, 0], [1] * (len(neighbours) + 1)):
            results = [to_numpy(checked.cache.attention(layer, qkv)) for layer in range(2)]
        outputs.append(np.stack(results)[:, -1])
    assert_same_bits(*outputs)
