"""ropewalk.argmax against NumPy, and ropewalk.sample against its distribution in float64."""

import numpy as np
import pytest
import torch

import layer_calls as calls
from arrays import FLOAT_TYPES, normal, rounded
from layer_reference import token_probabilities

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 2.0, "top_p": 0.7},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.8},
]


def assert_drawn_from(tokens, probabilities):
    """A chi-squared test that a fair sampler fails about once in a million seeds."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any(), "drew a token that is not kept"
    expected = probabilities * len(tokens)
    # Rare tokens are pooled, by likelihood, into groups of about 20 expected draws.
    order = np.argsort(expected)
    groups = (np.cumsum(expected[order]) // 20).astype(int)
    counts, expected = (np.bincount(groups, x[order]) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    halves = torch.tensor([max(len(counts) - 1, 1), statistic]) / 2
    assert torch.special.gammaincc(*halves) > 1e-6, (counts, expected)


@every_type
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (2, 3, 1000), (130, 4099), (2, 151936)], ids=str)
def test_argmax(device, dtype, shape):
    logits = normal(np.random.default_rng(0), shape, dtype)
    expected = logits.astype(np.float64).argmax(-1)
    np.testing.assert_array_equal(calls.argmax(device, logits), expected)
    np.testing.assert_array_equal(calls.argmax(device, logits, "int64", padding=3), expected)


@every_type
@pytest.mark.parametrize("size", [pytest.param(37, marks=pytest.mark.sanitize), 50257])
def test_ties_and_logits_that_are_not_finite(device, dtype, size):
    logits = np.full((9, size), -2.0)
    logits[1, [size // 2, 9, -1]] = -1
    logits[2, -1] = -1
    logits[3, [4, 20]] = -0.0, 0.0
    logits[4] = -np.inf
    logits[5, [30, 11]] = np.inf
    logits[6, [3, -2, -1]] = np.inf, -np.nan, np.nan
    logits[7] = np.nan
    logits[8, :-1] = -np.inf
    expected, logits = logits.argmax(-1), rounded(logits, dtype)
    np.testing.assert_array_equal(calls.argmax(device, logits), expected)
    np.testing.assert_array_equal(calls.sample(device, logits, range(9), 0.0, 5, 0.5), expected)
    for settings in SETTINGS:
        tokens = calls.sample(device, logits, range(9), **settings)
        np.testing.assert_array_equal(tokens[4:], expected[4:])


@every_type
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("size", "draws"), [(41, 20000), (5003, 1500)])
def test_the_distribution(device, dtype, settings, size, draws):
    logits = rounded(normal(np.random.default_rng(size), (1, size), "float32") * 3 - 4, dtype)
    logits[0, 3] = -np.inf
    tokens = calls.sample(device, logits, range(draws), seed=7, **settings)
    assert_drawn_from(tokens, token_probabilities(logits[0], **settings))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 1}, [4]),
        ({"top_k": 2}, [0, 4, 6]),
        ({"top_k": 4}, [0, 1, 4, 6]),
        ({"top_k": 5}, [0, 1, 2, 4, 5, 6]),
        ({"top_k": 2**40}, range(7)),
        ({"top_p": 1e-30}, [4]),
        ({"top_p": 0.5}, [0, 4, 6]),
        ({"top_p": 0.3}, [0, 4, 6]),
        ({"top_p": 0.3, "top_k": 3}, [4]),  # of the mass that top-k leaves
        ({"temperature": 1e-30}, [4]),
        ({"temperature": 1e30, "top_p": 0.5}, [0, 1, 4, 6]),
    ],
    ids=str,
)
def test_which_tokens_are_kept(device, settings, kept):
    logits = np.array([[0.5, np.nextafter(np.float32(0.5), -1), 0, -1, 1, -0.0, 0.5]], np.float32)
    assert sorted(set(calls.sample(device, logits, range(500), **settings))) == list(kept)


def test_a_long_tail_keeps_its_share(device):
    logits = np.full((1, 50257), -12.0, np.float32)
    logits[0, 123] = 0
    tokens = calls.sample(device, logits, range(400), top_p=0.99)
    assert_drawn_from(tokens, token_probabilities(logits[0], 1.0))


def test_seeds_and_counters_are_independent(device):
    logits = np.zeros((1, 8), np.float32)
    first, second = (calls.sample(device, logits, range(4001), seed=seed) for seed in (0, 1))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert_drawn_from(8 * a + b, np.full(64, 1 / 64))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_row_draws_the_same_token_in_any_batch(device, settings):
    rng = np.random.default_rng(1)
    logits, counters = normal(rng, (128, 9001), "bfloat16"), rng.integers(0, 1000, 128)
    together = calls.sample(device, logits, counters, seed=-5, **settings)
    for count in (1, 2, 33):
        rows = rng.permutation(128)[:count]
        apart = calls.sample(
            device, logits[rows], counters[rows].astype(np.int32), seed=-5, **settings
        )
        np.testing.assert_array_equal(apart, together[rows])


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        (SETTINGS[0], [1176, 1747, 1892, 910, 1650]),
        (SETTINGS[1], [2151, 996, 2151, 313, 996]),
        (SETTINGS[2], [1453, 1747, 353, 910, 1650]),
        (SETTINGS[3], [2151, 996, 2151, 2277, 2913]),
    ],
)
def test_a_seed_gives_these_tokens(device, settings, tokens):
    """People store seeds, so the noise must not change unseen, nor differ between devices."""
    logits = rounded(3 * np.sin(np.arange(3000.0) ** 2)[None], "float32")
    assert calls.sample(device, logits, range(5), seed=2026, **settings).tolist() == tokens


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": -1.0},
        {"temperature": 1e-40},
        {"top_k": -1},
        {"top_p": 0.0},
        {"top_p": 1.5},
    ],
    ids=str,
)
def test_bad_settings_are_refused(change):
    with pytest.raises(ValueError, match=f"ropewalk.sample: {next(iter(change))} is"):
        calls.sample("cpu", np.zeros((1, 4), np.float32), [0], **change)


def test_bad_tensors_are_refused():
    logits, tokens = np.zeros((2, 2, 4), np.float32), np.zeros(8, np.int32)
    with pytest.raises(ValueError, match="contiguous tokens"):
        calls.function("argmax")(logits, tokens[::2])
    with pytest.raises(ValueError, match="out has 8 rows, expected the 4 of logits"):
        calls.function("argmax")(logits, tokens)
    with pytest.raises(ValueError, match="vocabulary size V is 0"):
        calls.function("argmax")(logits[..., :0], tokens[:4])
    with pytest.raises(ValueError, match="counters has 3 elements"):
        calls.function("sample")(logits, 1.0, 0, 1.0, 0, tokens[:3], tokens[4:].reshape(2, 2, 1))
