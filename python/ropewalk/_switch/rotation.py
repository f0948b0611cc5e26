"""Measures the RoPE that is compiled into a library's `split_rotary`.

The call that creates TVM's cache carries neither the rotated width, the pairing nor the scaling.
"""

from typing import Any

import numpy as np

# Each position pins a frequency down well enough to count its whole turns at the next.
_POSITIONS = 8 ** np.arange(11)
# Beyond this the kernel's float32 angle gets no more exact.
_LARGEST_ANGLE = 2**17


def rotation_of(
    split_rotary: Any,
    example: Any,
    qo_heads: int,
    kv_heads: int,
    head_dim: int,
    theta: float,
    scale: float,
) -> dict[str, Any]:
    """The settings of a cache that rotates alike. Raises ValueError if there are none."""
    import tvm

    dtype, device = str(example.dtype), example.device

    def rotated(rows: np.ndarray, positions: Any) -> np.ndarray:
        """As the first query head and the first key head: `[2, rows, head_dim]`."""
        heads = qo_heads, kv_heads, kv_heads
        qkv = np.repeat(rows[:, None].astype(dtype), sum(heads), axis=1)
        inputs = qkv, np.full(len(rows), positions, np.int32)
        outputs = [tvm.runtime.empty((len(rows), n, head_dim), dtype, device) for n in heads]
        split_rotary(*(tvm.runtime.tensor(x, device) for x in inputs), *outputs, 1)
        return np.stack([x.numpy()[:, 0].astype(float) for x in outputs[:2]])

    identity = np.eye(head_dim)
    # Slow pairs need a far position to show, where a GPU's fast sine rounds the others to no turn.
    mixes = np.any([rotated(identity, at)[0] * (1 - identity) for at in _POSITIONS], axis=0)
    dim = int(mixes.any(axis=0).sum()) // 2 * 2
    interleaved = dim > 2 and mixes[0, 1]
    features = np.arange(dim)
    first, second = features.reshape(-1, 2).T if interleaved else features.reshape(2, -1)

    probe = np.tile(identity[first].sum(axis=0), (len(_POSITIONS), 1))
    frequencies = np.zeros(dim // 2)
    for position, row in zip(_POSITIONS, rotated(probe, _POSITIONS)[0], strict=True):
        angles = frequencies * position
        miss = np.angle((row[first] + 1j * row[second]) * np.exp(-1j * angles))
        frequencies += np.where(angles < _LARGEST_ANGLE, miss / position, 0)

    positions = np.array([0, 1, 30, 1000, 10000])
    probe = np.random.default_rng(0).choice([-1.0, 1.0], (len(positions), head_dim))
    pairs = (probe[:, first] + 1j * probe[:, second]) * np.exp(
        1j * np.outer(positions, frequencies)
    )
    expected = probe.copy()
    expected[:, first], expected[:, second] = pairs.real, pairs.imag
    agrees = np.allclose(rotated(probe, positions), expected, rtol=0, atol=0.02)  # as bfloat16 can
    if dim == 0 or not agrees or not (frequencies > 0).all():
        raise ValueError(
            "its RoPE does not turn both features of a pair by one angle, as happens with TVM's "
            "yarn and llama4; compile it again under the switch"
        )

    found = {"rope_theta": theta, "rope_scale": scale, "rotary_dim": dim}
    plain = scale * theta ** (-features[::2] / dim)
    if np.allclose(frequencies, plain, rtol=5e-6, atol=0.01 / _POSITIONS[-1]):
        return found | {"rope_scaling": {"rope_type": "gptj"} if interleaved else None}
    if interleaved:
        raise ValueError(
            "its RoPE pairs neighbours and is scaled; compile it again under the switch"
        )
    # longrope is the one scaling that takes a divisor for each pair.
    divisors = (plain / frequencies).tolist()
    table = {"short_factor": divisors, "long_factor": divisors, "attention_factor": 1}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 2**31, **table}
    return found | {"rope_scaling": scaling}
