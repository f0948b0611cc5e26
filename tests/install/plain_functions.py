"""Run by check.sh in environments that hold only NumPy, ropewalk and some release of tvm-ffi."""

import sys

import numpy as np

import ropewalk

q, k, v = np.random.default_rng(0).standard_normal((3, 5, 2, 16), np.float32)
positions, indptr = np.arange(5, dtype=np.int32), np.array([0, 5], np.int32)

scaling = {"rope_type": "linear", "factor": 2.0}
turned, _ = ropewalk.apply_rope_pos_ids(q, k, positions, rope_scaling=scaling)
angles = positions[:, None, None] / 2 * 1e4 ** (-np.arange(8) / 8)
pairs = (q[..., :8] + 1j * q[..., 8:]) * np.exp(1j * angles)
np.testing.assert_allclose(turned, np.concatenate([pairs.real, pairs.imag], -1), atol=1e-5)

weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k, dtype=float) / 4))
expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
out = ropewalk.ragged_attention(q, k, v, indptr, indptr, causal=True)
np.testing.assert_allclose(out, expected, atol=1e-5)

try:
    ropewalk.apply_rope_pos_ids(q, k, positions, rope_scaling={"rope_type": "linear", "factor": []})
except ValueError as error:
    assert "factor is []" in str(error), error
else:
    raise AssertionError("a bad factor was accepted")
assert "tvm" not in sys.modules
