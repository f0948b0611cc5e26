"""Attention and RoPE in float64, and how far a kernel may be from them.

Give these functions the inputs as the kernel got them, already rounded to their element type.
"""

import math
from typing import NamedTuple

import numpy as np

from arrays import to_float64

# The tolerances. They follow from the number formats and never move to admit a kernel.
#
# The largest relative error of one rounding.
ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
# An attention output is sum(p * v). Rounding the output and the sum of weights costs one roundoff
# of the result each. Rounding the weights p for the tensor cores adds independent errors, whose
# deviation is under half a roundoff of sqrt(sum((p * v)^2)); we allow eight deviations. So the
# bound shrinks with the result over a long sequence, and a lost key shows.
RESULT_ROUNDOFFS = 2
SPREAD_ROUNDOFFS = 4
# Scores, exponentials and sums are fp32 in every type. Relative to sum(p * |v|).
FP32_ARITHMETIC = 2e-5
# Weights below 6e-5 are subnormal in fp16.
UNDERFLOW = 1e-6
LSE_ABSOLUTE = 2e-4
LSE_RELATIVE = 1e-5
# A rotated pair is off by the angle's error times its length, and by one rounding. The promise is
# 1e-4 at position 1,000,000; angles are reduced in float64, so we hold them to a tenth of that.
ANGLE = 1e-5


class Attention(NamedTuple):
    out: np.ndarray  # [rows, heads, features]
    lse: np.ndarray  # [rows, heads], base 2
    spread: np.ndarray  # sqrt(sum((p * v)^2)), shaped like `out`
    mass: np.ndarray  # sum(p * |v|)


def concatenate(results):
    return Attention(*(np.concatenate(parts) for parts in zip(*results, strict=True)))


def visible_keys(rows, keys, causal=True, window=None, window_right=None, chunk=None, spans=()):
    """[rows, keys] of bool, where the rows are the last keys."""
    own, key = np.arange(keys - rows, keys)[:, None], np.arange(keys)
    visible = key <= own if causal else np.ones((rows, keys), bool)
    if window_right is not None:
        visible &= key <= own + window_right
    for begin, end in spans:
        visible |= (begin <= own) & (own < end) & (begin <= key) & (key < end)
    if chunk:
        visible &= key // chunk == own // chunk
    return visible & (own - key < window) if window else visible


def alibi(slopes, rows, keys):
    """[heads, rows, keys]."""
    distance = np.arange(keys - rows, keys)[:, None] - np.arange(keys)
    return -np.asarray(slopes, np.float64)[:, None, None] * abs(distance)


def additive(bias):
    return np.where(bias, 0, -np.inf) if bias.dtype == bool else bias.astype(np.float64)


def attention(
    q,
    k,
    v,
    *,
    causal=True,
    sm_scale=None,
    window=None,
    soft_cap=None,
    sinks=None,
    mask=None,
    bias=None,
):
    """One sequence: q is [rows, Hq, D], k [keys, Hkv, D] and v [keys, Hkv, Dv].

    `mask`, [rows, keys] of bool, replaces `causal` and `window`. `bias` is [Hq, rows, keys].
    """
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    (rows, heads, dim), (keys, kv_heads, v_dim) = q.shape, v.shape
    group = heads // kv_heads
    if mask is None:
        mask = visible_keys(rows, keys, causal, window)
    if sinks is None:
        sinks = np.full(heads, -np.inf)
    sinks = np.asarray(sinks).astype(np.float64).reshape(kv_heads, group, 1, 1)

    grouped_q = q.transpose(1, 0, 2).reshape(kv_heads, group * rows, dim)
    scores = (grouped_q @ k.transpose(1, 2, 0)).reshape(kv_heads, group, rows, keys)
    scores *= dim**-0.5 if sm_scale is None else sm_scale
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    scores = np.where(mask, scores, -np.inf)
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
    peak = np.where(np.isinf(peak), 0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
    weights = (weights / np.where(total > 0, total, 1)).reshape(kv_heads, group * rows, keys)
    with np.errstate(divide="ignore"):
        lse = (peak + np.log(total)).reshape(heads, rows).T / math.log(2)

    def weighted(weights, values):
        sums = weights @ values.transpose(1, 0, 2)
        return sums.reshape(heads, rows, v_dim).transpose(1, 0, 2)

    spread = np.sqrt(weighted(weights**2, v**2))
    return Attention(weighted(weights, v), lse, spread, weighted(weights, abs(v)))


def merge(out_a, lse_a, out_b, lse_b):
    out_a, lse_a, out_b, lse_b = (
        np.asarray(x).astype(np.float64) for x in (out_a, lse_a, out_b, lse_b)
    )
    lse = np.logaddexp2(lse_a, lse_b)

    def share(out, own_lse):
        weight = np.exp2(own_lse - np.where(np.isinf(lse), 0, lse))[..., None]
        return np.where(np.isinf(own_lse)[..., None], 0, out) * weight

    a, b = share(out_a, lse_a), share(out_b, lse_b)
    return Attention(a + b, lse, np.zeros_like(a), abs(a) + abs(b))


def frequencies(dim, theta=1e4, scaling=None, length=0):
    """(radians a position for each pair, attention factor) for a sequence of `length` tokens."""
    scaling = {key: value for key, value in (scaling or {}).items() if value is not None}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    theta = scaling.get("rope_theta", theta)
    context = scaling.get("max_position_embeddings")
    trained = scaling.get("original_max_position_embeddings", context)
    factor = scaling.get("factor", context / trained if context else None)
    if kind == "dynamic" and length > (context or trained) and dim > 2:
        theta *= (factor * length / (context or trained) - factor + 1) ** (dim / (dim - 2))
    plain = theta ** (-np.arange(0, dim, 2) / dim)

    if kind in ("default", "dynamic", "gptj", "mrope"):
        return plain, 1.0
    if kind == "proportional":
        turning = np.arange(dim // 2) < scaling["partial_rotary_factor"] * dim // 2
        return plain * turning / scaling.get("factor", 1), 1.0
    if kind == "linear":
        return plain / factor, 1.0
    if kind in ("llama3", "llama4"):
        band = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        return plain * np.interp(plain * trained / math.tau, band, [1 / factor, 1]), 1.0
    if kind == "longrope":
        divisors = np.array(scaling["long_factor" if length > trained else "short_factor"])
        default = math.sqrt(1 + math.log(max(factor or 1, 1), trained))
        gain = scaling.get("long_mscale" if length > trained else "short_mscale")
        return plain / divisors, gain or scaling.get("attention_factor", default)
    assert kind == "yarn", kind
    betas = scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)
    first, last = (dim / 2 * math.log(trained / (beta * math.tau), theta) for beta in betas)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    ramp = np.interp(np.arange(dim // 2), [max(first, 0), min(last, dim - 1)], [1, 1 / factor])
    growth = 0.1 * math.log(max(factor, 1))
    over, under = scaling.get("mscale"), scaling.get("mscale_all_dim")
    default = (1 + over * growth) / (1 + under * growth) if over and under else 1 + growth
    return plain * ramp, scaling.get("attention_factor", default)


def rotate(x, cos, sin, interleave=False):
    """Turns the leading pairs of x, [tokens, heads, D], by `cos` and `sin`, [tokens, pairs]."""
    x = np.asarray(x).astype(np.float64)
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleave else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def axes_of_pairs(scaling):
    sections = scaling["mrope_section"]
    if not scaling.get("mrope_interleaved"):
        return np.repeat(range(len(sections)), sections)
    axes = np.zeros(sum(sections), int)
    for axis in range(1, len(sections)):
        axes[axis :: len(sections)][: sections[axis]] = axis
    return axes


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    x = np.asarray(x).astype(np.float64)
    factor = 1 if weight is None else weight.astype(np.float64) + weight_offset
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * factor


def rope(
    x,
    positions,
    *,
    rotary_dim=None,
    interleave=False,
    theta=1e4,
    position_scale=1.0,
    scaling=None,
    length=None,
):
    """`position_scale` multiplies the position. `length` defaults to the highest position + 1.

    `positions` is [tokens], or [3, tokens] with an `mrope_section`.
    """
    positions = np.asarray(positions).astype(np.float64)
    scaling = scaling or {}
    if length is None:
        length = positions.max(initial=0) + 1
    whole = scaling.get("rope_type") == "proportional"
    part = 1 if whole else scaling.get("partial_rotary_factor", 1)
    dim = rotary_dim or int(np.shape(x)[-1] * part)
    radians, magnitude = frequencies(dim, theta, scaling, length)
    of_pairs = positions[:, None] if positions.ndim == 1 else positions[axes_of_pairs(scaling)].T
    angles = of_pairs * position_scale * radians
    interleave = interleave or scaling.get("rope_type", scaling.get("type")) in ("gptj", "llama4")
    return rotate(x, magnitude * np.cos(angles), magnitude * np.sin(angles), interleave)


def assert_attention_close(out, expected, dtype, *, lse=None, roundings=1, q_indptr=None):
    """`expected` is an `Attention`; `q_indptr` only serves to name the sequence of a wrong row.

    `roundings` counts the stages that round to `dtype`: add one for partial results that are
    stored and then merged, and one for q and k that are rotated on the way.
    """
    roundoff = ROUNDOFF[dtype] * roundings
    bound = roundoff * (RESULT_ROUNDOFFS * abs(expected.out) + SPREAD_ROUNDOFFS * expected.spread)
    bound += FP32_ARITHMETIC * expected.mass + np.where(expected.mass > 0, UNDERFLOW, 0)
    problems = [_describe_errors("out", out, expected.out, bound, q_indptr)]
    if lse is not None:
        size = np.where(np.isinf(expected.lse), 0, abs(expected.lse))
        bound = LSE_ABSOLUTE + LSE_RELATIVE * size + 4 * ROUNDOFF[dtype] * (roundings - 1)
        problems.append(_describe_errors("lse", lse, expected.lse, bound, q_indptr))
    if any(problems):
        raise AssertionError("\n".join(filter(None, problems)))


def assert_rope_close(actual, expected, dtype, what="the rotated tensor"):
    longest_pair = math.sqrt(2) * abs(expected).max(-1, keepdims=True, initial=0)
    bound = ROUNDOFF[dtype] * abs(expected) + ANGLE * longest_pair
    if problem := _describe_errors(what, actual, expected, bound):
        raise AssertionError(problem)


def _describe_errors(name, actual, expected, bound, q_indptr=None):
    actual = to_float64(actual)
    assert actual.shape == expected.shape, name
    with np.errstate(invalid="ignore", divide="ignore"):
        excess = np.where(actual == expected, 0, abs(actual - expected) / bound)
    wrong = ~(excess <= 1)
    if not wrong.any():
        return None
    worst = np.unravel_index(np.nan_to_num(excess, nan=np.inf).argmax(), excess.shape)
    axes = list(zip(("token", "head", "feature"), np.nonzero(wrong), worst, strict=False))
    lines = [
        f"{name}: {wrong.sum()} of {wrong.size} are wrong, {np.isnan(actual).sum()} NaN; "
        f"worst at {', '.join(f'{axis} {at}' for axis, _, at in axes)}: "
        f"{actual[worst]:.6g} for {expected[worst]:.6g}, {excess[worst]:.3g} x the tolerance",
        "  " + "; ".join(f"{axis}s {_ranges(indices)}" for axis, indices, _ in axes),
    ]
    if q_indptr is not None:
        tokens = np.unique(axes[0][1])
        owners = np.searchsorted(q_indptr, tokens, "right") - 1
        for sequence in np.unique(owners)[:6]:
            begin, end = q_indptr[sequence : sequence + 2]
            rows = _ranges(tokens[owners == sequence] - begin)
            lines.append(f"  sequence {sequence}: rows {rows} of {end - begin}")
    return "\n".join(lines)


def _ranges(indices):
    indices = np.unique(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ",".join(texts[:8] + ["..."] * (len(texts) > 8))
