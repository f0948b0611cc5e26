"""Float64 references, computed on the tensors' own device."""

from __future__ import annotations

import math

import torch

ROPE_THETA = 1e4


def sample(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, spread out, with the first and the last among them."""
    return sorted({round(i * (count - 1) / (most - 1)) for i in range(most)})


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor,
    scale: float,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """q is [rows, Hq, D], k and v are [keys, Hkv, ...] and `visible` is [rows, keys]."""
    rows, heads, size = q.shape
    grouped = q.double().view(rows, k.shape[1], -1, size)
    scores = torch.einsum("rhgd,nhd->hgrn", grouped, k.double()) * scale
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("hgrn,nhd->rhgd", weights, v.double()).reshape(rows, heads, -1)


def angles(positions: torch.Tensor, size: int) -> torch.Tensor:
    exponents = torch.arange(0, size, 2, dtype=torch.float64, device=positions.device) / size
    return positions.double()[:, None] * ROPE_THETA**-exponents


def rope(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """x is [tokens, heads, D]; feature i turns with feature i + D/2."""
    angle = angles(positions, x.shape[-1])[:, None]
    cos, sin = angle.cos(), angle.sin()
    low, high = x.double().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def worst_error(out: torch.Tensor, rows: list[int], expected: torch.Tensor) -> float:
    """The largest relative error of the sampled rows. Any value not finite makes it infinite."""
    if not out.isfinite().all():
        return math.inf
    distance = (out[rows].double() - expected).flatten(1).square().sum(1)
    return (distance / expected.flatten(1).square().sum(1)).max().sqrt().item()
