"""The RMS norm that runs in the launch of RoPE and the cache write."""

from dataclasses import dataclass
from typing import Any

from .tensors import Tensor, TorchTensor


@dataclass
class QKNorm:
    """Turns each head of q and k into ``x / sqrt(mean(x^2) + eps) * (weight + weight_offset)``.

    A weight is ``[head size]`` in the type of q, or None for a factor of 1. Gemma 3 has a
    ``weight_offset`` of 1. ``normalize_v`` also norms the values that are stored, without a weight
    (Gemma 4).
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float = 1e-6
    weight_offset: float = 0.0
    normalize_v: bool = False


def norm_arguments(function: str, norm: QKNorm, has_values: bool = False) -> tuple[Any, ...]:
    """As the global functions take them."""
    if not isinstance(norm, QKNorm):
        raise TypeError(
            f"ropewalk.{function}: qk_norm is a {type(norm).__name__}, expected a QKNorm or None"
        )
    if norm.eps is None:
        raise TypeError(f"ropewalk.{function}: eps is None, expected a float")
    if norm.normalize_v and not has_values:
        raise ValueError(f"ropewalk.{function}: normalize_v is set, expected it only with values")
    arguments = _detached(norm.q_weight), _detached(norm.k_weight), norm.eps, norm.weight_offset
    return (*arguments, norm.normalize_v) if has_values else arguments


def _detached(weight: Tensor | None) -> Tensor | None:
    return weight.detach() if isinstance(weight, TorchTensor) and weight.requires_grad else weight
