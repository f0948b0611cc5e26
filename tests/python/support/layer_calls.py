"""The layers' global functions on NumPy arrays, with a guard around every tensor."""

import numpy as np
import tvm_ffi

import ropewalk  # noqa: F401 (loads the library)
from arrays import normal, numpy_type, to_numpy, to_torch

NORM_ARGUMENTS = ("norm", "norm_weight", "norm_bias", "eps", "weight_offset")


def function(name):
    return tvm_ffi.get_global_func(f"ropewalk.{name}")


class Guarded:
    """A tensor among set bits, which as floats are NaN. `padding` elements follow each row."""

    def __init__(self, values, device, padding=0):
        *outer, size = values.shape
        rows, stride = int(np.prod(outer)), size + padding
        # Without padding the tensor starts where a fresh one might.
        self._first = 256 + padding
        self._end = self._first + rows * stride
        self._shape, self._size = (*outer, stride), size
        memory = np.full(self._end + 256, -1, f"i{values.itemsize}").view(values.dtype)
        self._view(memory)[...] = values
        self._memory = to_torch(memory, device)
        self.tensor = self._view(self._memory)

    @classmethod
    def output(cls, shape, dtype, device, padding=0):
        dtype = numpy_type(dtype)
        return cls(np.full(shape, -1, f"i{dtype.itemsize}").view(dtype), device, padding)

    def _view(self, memory):
        return memory[self._first : self._end].reshape(self._shape)[..., : self._size]

    def read(self):
        memory = to_numpy(self._memory)
        values = self._view(memory).copy()
        bits = memory.view(f"i{memory.itemsize}")
        self._view(bits)[...] = -1
        assert (bits == -1).all(), f"stray writes at {np.flatnonzero(bits != -1) - self._first}"
        return values


def place(value, device, padding=0):
    return Guarded(value, device, padding).tensor if isinstance(value, np.ndarray) else value


def linear_arguments(
    x, weights, out, biases=(), activation=None, gated=False, residual=None, constant=False, **norm
):
    weights, biases = ([*given, None, None, None][:3] for given in (weights, biases))
    projections = [x for pair in zip(weights, biases, strict=True) for x in pair]
    return [
        x,
        *map(norm.get, NORM_ARGUMENTS),
        *projections,
        activation,
        gated,
        residual,
        constant,
        out,
    ]


def linear(device, x, weights, out_dtype=None, padding=0, **options):
    """With `padding`, no tensor is dense, and only x and the weights are aligned."""
    features = sum(map(len, weights)) // (2 if options.get("gated") else 1)
    out = Guarded.output((*x.shape[:-1], features), out_dtype or x.dtype.name, device, padding)
    x, *weights = (place(matrix, device, 8 * padding) for matrix in (x, *weights))
    arguments = linear_arguments(x, weights, out.tensor, **options)
    function("linear")(*(place(value, device, padding) for value in arguments))
    return out.read()


def _like_rows(name, device, arguments, shape, dtype, padding):
    out = Guarded.output(shape, dtype, device, padding)
    function(name)(*(place(value, device, padding) for value in arguments), out.tensor)
    return out.read()


def normalize(device, x, padding=0, **norm):
    arguments = [x, *map(norm.get, NORM_ARGUMENTS)]
    return _like_rows("norm", device, arguments, x.shape, x.dtype.name, padding)


def gated_activation(device, gate, up, activation, padding=0):
    shape = (*gate.shape[:-1], gate.shape[-1] // 2) if up is None else up.shape
    arguments = [gate, up, activation]
    return _like_rows("gated_activation", device, arguments, shape, gate.dtype.name, padding)


def argmax(device, logits, dtype="int32", padding=0):
    arguments = [place(logits, device, padding)]
    return _like_rows("argmax", device, arguments, logits.shape[:-1], dtype, 0)


def sample(device, logits, counters, temperature=1.0, top_k=0, top_p=1.0, seed=0):
    """A single row of logits serves for every counter."""
    counters = np.asarray(counters)
    logits = place(logits, device).expand(len(counters), -1)
    arguments = [logits, temperature, top_k, top_p, seed, counters]
    return _like_rows("sample", device, arguments, counters.shape, counters.dtype.name, 0)


def norm_options(rng, kind, size, dtype):
    """`kind` is "rms", "layer", "gemma" (a weight offset) or "bare" (layer norm, no weights)."""
    options = {"norm": "layer" if kind in ("layer", "bare") else "rms", "eps": 1e-5}
    if kind != "bare":
        options["norm_weight"] = normal(rng, size, dtype)
    if kind == "layer":
        options["norm_bias"] = normal(rng, size, dtype)
    return options | ({"weight_offset": 1.0} if kind == "gemma" else {})
