"""The layers and the sampler in float64, each with how far a kernel may be from it."""

import math
from typing import NamedTuple

import numpy as np
import torch

from arrays import to_float64
from reference import FP32_ARITHMETIC, ROUNDOFF, SPREAD_ROUNDOFFS

ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
# Relative to the input: a few float32 steps. No activation is steeper than STEEPEST.
ACTIVATION_ERROR = 1e-6
STEEPEST = 1.13
# A norm's statistics are float32 sums, relative to the size of what they add.
NORM_ARITHMETIC = 4e-6
# Half the smallest step of a type.
UNDERFLOW = {"float32": 1e-37, "float16": 2.0**-25, "bfloat16": 1e-37}


class Bounded(NamedTuple):
    """An exact result, and the error allowed before its last rounding."""

    value: np.ndarray
    error: np.ndarray


def exact(array):
    return 0.0 if array is None else np.asarray(array).astype(np.float64)


def normalize(x, norm, norm_weight=None, norm_bias=None, eps=None, weight_offset=None):
    x = exact(x)
    centred = x - x.mean(-1, keepdims=True) if norm == "layer" else x
    factor = 1.0 if norm_weight is None else exact(norm_weight) + (weight_offset or 0)
    factor = factor / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
    size = abs(centred) + (abs(x).mean(-1, keepdims=True) if norm == "layer" else 0)
    return Bounded(centred * factor + exact(norm_bias), NORM_ARITHMETIC * size * abs(factor))


def activate(name, x):
    if name is None:
        return x
    value = x.value
    if name == "relu":
        return Bounded(np.maximum(value, 0), x.error)
    if name == "gelu":
        share = torch.special.ndtr(torch.from_numpy(value)).numpy()
    else:
        cubic = math.sqrt(2 / math.pi) * (value + 0.044715 * value**3)
        share = (1 + np.tanh(value / 2 if name == "silu" else cubic)) / 2
    return Bounded(value * share, STEEPEST * x.error + ACTIVATION_ERROR * abs(value))


def multiply(a, b):
    return Bounded(a.value * b.value, a.error * (abs(b.value) + b.error) + abs(a.value) * b.error)


def gated_activation(gate, up, activation):
    gate, up = np.split(gate, 2, -1) if up is None else (gate, up)
    return multiply(activate(activation, Bounded(exact(gate), 0)), Bounded(exact(up), 0))


def linear(
    x, weights, biases=(), activation=None, gated=False, residual=None, rounds_sums=False, **norm
):
    """`rounds_sums` allows a rounding before the activation or gate, as after cuBLASLt."""
    weight = exact(np.concatenate(weights)).T
    biases = [*biases, None, None, None]
    bias = np.concatenate(
        [np.zeros(len(w)) + exact(b) for w, b in zip(weights, biases, strict=False)]
    )
    rows, error = exact(x), 0
    if norm:
        # Rounding the norm to the rows' type adds independent errors, as in attention's weights. Or
        # else a scale near a power of two is rounded away in the whole row.
        rows, error = normalize(x, **norm)
        rounding = ROUNDOFF[x.dtype.name] * abs(rows) + UNDERFLOW[x.dtype.name]
        error = error @ abs(weight) + SPREAD_ROUNDOFFS * np.sqrt(rounding**2 @ weight**2)
        error += ROUNDOFF[x.dtype.name] * abs(rows @ weight)
    error = error + FP32_ARITHMETIC * (abs(rows) @ abs(weight) + abs(bias))
    sums = Bounded(rows @ weight + bias, error)
    if rounds_sums and (activation or gated):
        sums = Bounded(sums.value, error + ROUNDOFF[x.dtype.name] * (abs(sums.value) + error))
    if gated:
        gate, up = map(Bounded, np.split(sums.value, 2, -1), np.split(sums.error, 2, -1))
        out = multiply(activate(activation, gate), up)
    else:
        out = activate(activation, sums)
    return Bounded(out.value + exact(residual), out.error)


def assert_close(actual, expected):
    """One rounding to the type of `actual`, after one to float32."""
    dtype = actual.dtype.name
    roundoff = ROUNDOFF[dtype] + ROUNDOFF["float32"]
    bound = roundoff * (abs(expected.value) + expected.error) + expected.error + UNDERFLOW[dtype]
    actual = to_float64(actual)
    assert actual.shape == expected.value.shape
    wrong = ~(abs(actual - expected.value) <= bound)
    if wrong.any():
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} are wrong, {np.isnan(actual).sum()} NaN, from "
            f"{places.min(0)} to {places.max(0)}; at {first}: {actual[first]:.7g} for "
            f"{expected.value[first]:.7g}, allowed {bound[first]:.3g}"
        )


def token_probabilities(logits, temperature, top_k=0, top_p=1.0):
    logits = exact(logits)
    weights = np.exp((logits - logits.max()) / temperature)
    falling = np.argsort(-logits, kind="stable")
    if 0 < top_k < len(logits):
        weights[logits < logits[falling[top_k - 1]]] = 0
    if top_p < 1:
        last = np.searchsorted(np.cumsum(weights[falling]), top_p * weights.sum())
        weights[logits < logits[falling[last]]] = 0
    return weights / weights.sum()
