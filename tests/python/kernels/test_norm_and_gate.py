"""ropewalk.norm and gated_activation against float64."""

import numpy as np
import pytest

import layer_calls as calls
import layer_reference as reference
from arrays import FLOAT_TYPES, assert_same_bits, normal, rounded
from layer_reference import ACTIVATIONS, assert_close

every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)
SHAPES = [(1, 1), (3, 7), (2, 3, 64), (5, 1001), (130, 768), (2, 16392), (1, 70001)]


@every_type
@pytest.mark.parametrize("kind", ["rms", "layer", "gemma", "bare"])
def test_norms(device, dtype, kind):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x, options = normal(rng, shape, dtype), calls.norm_options(rng, kind, shape[-1], dtype)
        out = calls.normalize(device, x, **options)
        assert_close(out, reference.normalize(x, **options))
        assert_same_bits(calls.normalize(device, x, padding=3, **options), out, "with padding")
        assert_same_bits(calls.normalize(device, x[-1:], **options), out[-1:], "alone")


@every_type
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_norms_of_extreme_rows(device, dtype, norm):
    noise = normal(np.random.default_rng(1), 1000, "float32")
    largest = 1e4 if dtype == "float16" else 1e15
    x = rounded([noise * largest, noise + 1000, noise * 1e-4, noise * 0, noise * 0 + 3], dtype)
    out = calls.normalize(device, x, norm=norm, eps=1e-6)
    assert_close(out, reference.normalize(x, norm, eps=1e-6))
    x[0, 5], x[4, -1] = np.nan, np.inf
    spoiled = calls.normalize(device, x, norm=norm, eps=1e-6)
    assert np.isnan(spoiled[0]).all() and np.isnan(spoiled[4, -1])
    assert_same_bits(spoiled[1:4], out[1:4])


@every_type
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activations(device, dtype, activation):
    rng = np.random.default_rng(2)
    for shape in SHAPES:
        gate, up = normal(rng, shape, dtype), normal(rng, shape, dtype)
        out = calls.gated_activation(device, gate, up, activation)
        assert_close(out, reference.gated_activation(gate, up, activation))
        halves = np.concatenate([gate, up], -1)
        assert_same_bits(calls.gated_activation(device, halves, None, activation, padding=1), out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_the_whole_range(device, activation):
    sizes = np.concatenate([np.linspace(0, 20, 20001), np.geomspace(1e-30, 3e38, 2000)])
    gate = rounded([sizes, -sizes], "float32")
    out = calls.gated_activation(device, gate, np.ones_like(gate), activation)
    assert_close(out, reference.gated_activation(gate, np.ones_like(gate), activation))
    if activation:
        assert abs(out[gate < -30]).max() < 1e-10
    odd = np.array([[np.nan, np.inf]], np.float32)
    np.testing.assert_array_equal(
        calls.gated_activation(device, odd, np.ones_like(odd), activation), odd
    )


@pytest.mark.sanitize
def test_tiny(device):
    rng = np.random.default_rng(3)
    for size in (6, 1024):
        x, options = (
            normal(rng, (3, size), "float16"),
            calls.norm_options(rng, "layer", size, "float16"),
        )
        assert_close(calls.normalize(device, x, **options), reference.normalize(x, **options))
        out = calls.gated_activation(device, x, None, "silu")
        assert_close(out, reference.gated_activation(x, None, "silu"))


def test_refusals():
    x, out = np.zeros((2, 6), np.float32), np.zeros((2, 4), np.float32)
    with pytest.raises(ValueError, match="gate has 6 features, expected twice the 4 of out"):
        calls.function("gated_activation")(x, None, "silu", out)
    with pytest.raises(ValueError, match="gate has 6 features, expected the 4 of out"):
        calls.function("gated_activation")(x, out.copy(), "silu", out)
    with pytest.raises(ValueError, match="eps is inf"):
        calls.normalize("cpu", x, norm="rms", eps=1e300)
