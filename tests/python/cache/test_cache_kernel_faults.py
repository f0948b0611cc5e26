"""The rows of docs/differences-from-tvm.md about TVM's kernels, on both managers where they can."""

import numpy as np
import pytest

from arrays import normal, to_numpy
from cache_model import CheckedCache, builtin, empty

WINDOWS = {"support_sliding_window": True, "rope_mode": "normal"}
LAYERS = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 4}
LENGTHS = {"original_max_position_embeddings": 32, "max_position_embeddings": 256}


@pytest.fixture(params=["ropewalk", "tvm"])
def bare(device, request):
    return lambda **settings: CheckedCache(device, "builtins", manager=request.param, **settings)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_k1_a_tree_reaches_the_right_slot(bare, dtype):
    checked = bare(num_layers=1, dtype=dtype)
    qkv = np.zeros((1, 3, 8, 16))
    qkv[0, :, 6:] = np.array([3, 6, 12])[:, None, None]

    def check(layer, q, k, v, expected):
        np.testing.assert_array_equal(expected.out[:, 0, 0], [3, 4.5, 7.5])

    checked.add(0)
    checked.step({0: [-1, 0, 0]}, qkv, after_layer=check)


def test_k2_a_paged_tree_over_past_keys(bare):
    checked = bare()
    checked.start(0, 32)
    checked.step({0: [-1, 0, 0]})
    checked.step({0: [1]})


def test_k3_pages_of_32(bare):
    checked = bare(page_size=32)
    checked.start(0, 70)
    checked.fork(0, 1, 50)
    checked.check_everything()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("feature", "sm_scale"), [(80, 1.0), (80, 0.1), (0, 1e-5)])
def test_k4_no_finite_stand_in_for_minus_infinity(bare, dtype, feature, sm_scale):
    """Sequence 1 has raw scores of -102,400 or 0. Beside sequence 0 it merges with empty rows."""
    checked = bare(num_layers=1, dtype=dtype)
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
def test_k6_inline_rope_is_partial_and_paired_as_asked(bare, mode, scaling):
    checked = bare(rotary_dim=8, rope_scaling=scaling, **mode)
    checked.start(0, 4)
    checked.check_everything()


def stored_unit_pairs(bare, scaling, steps, **settings):
    """Keys of (1, 0) pairs as the cache holds them: the cosines and sines of each position."""
    rope = {"rope_mode": "normal", "rope_scaling": scaling, "head_dim": 64, "num_layers": 1}
    checked = bare(**rope, **settings)
    first = slice(0, 64, 2) if scaling.get("rope_type") == "llama4" else slice(32)
    checked.add(0)
    for length in steps:
        qkv = np.zeros((1, length, 8, 64))
        qkv[..., first] = 1
        checked.step({0: length}, qkv)
    k, v = (empty((1, sum(steps), 2, 64), "float32", checked.device) for _ in "kv")
    builtin("debug_get_kv")(checked.cache.raw, 0, 0, sum(steps), k, v)
    keys = to_numpy(k)[0, :, 0]
    return keys[:, first] + 1j * np.delete(keys, np.arange(64)[first], axis=1)


def test_k7_yarn_follows_hugging_face(bare):
    yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
    pairs = stored_unit_pairs(bare, yarn, [2], rope_theta=150_000.0)[1]
    np.testing.assert_allclose(np.angle(pairs[[12, 20]]), [7.01571e-3, 1.81883e-5], atol=1e-6)
    np.testing.assert_allclose(abs(pairs), 1 + 0.1 * np.log(32), rtol=1e-5)


@pytest.mark.parametrize(("capacity", "divisor"), [(32, 2), (64, 8)])
def test_k8_longrope_ignores_the_size_of_the_step(bare, capacity, divisor):
    factors = {"short_factor": [2] * 32, "long_factor": [8] * 32}
    scaling = {"rope_type": "longrope", **factors, **LENGTHS}
    pairs = stored_unit_pairs(bare, scaling, [2, 40, 1], max_total_seq_len=capacity)
    np.testing.assert_allclose(np.angle(pairs[1:, 0] / pairs[:-1, 0]), 1 / divisor, atol=2e-5)


def test_k9_llama4_pairs_neighbours(bare):
    bands = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    pairs = stored_unit_pairs(bare, {"rope_type": "llama4", **bands, **LENGTHS}, [2])[1]
    np.testing.assert_allclose(abs(pairs), 1, rtol=1e-5)
    np.testing.assert_allclose(np.angle(pairs[0]), 1, atol=1e-5)


@pytest.mark.parametrize("key", ["rope_type", "type"])
@pytest.mark.parametrize(("kind", "angle"), [("default", 1), ("linear", 0.25), ("dynamic", 1)])
def test_k10_every_type_under_either_key(bare, key, kind, angle):
    pairs = stored_unit_pairs(bare, {key: kind, "factor": 4, **LENGTHS}, [2])[1]
    np.testing.assert_allclose(np.angle(pairs[0]), angle, atol=1e-5)
