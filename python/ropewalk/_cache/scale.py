"""The two ways to give a cache its softmax scale."""

import math
import numbers


def softmax_scale(
    function: str, head_dim: int, sm_scale: float | None, attn_score_scaling_factor: float | None
) -> float:
    """`sm_scale`, or else 1/sqrt(head_dim) times the factor, if there is one."""
    if sm_scale is not None and attn_score_scaling_factor is not None:
        raise ValueError(
            f"{function}: got both sm_scale and attn_score_scaling_factor, expected at most one"
        )
    if sm_scale is not None:
        return finite(function, "sm_scale", sm_scale)
    if attn_score_scaling_factor is None:
        return 1 / math.sqrt(head_dim)
    factor = finite(function, "attn_score_scaling_factor", attn_score_scaling_factor)
    return factor / math.sqrt(head_dim)


def finite(function: str, name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{function}: {name} is {value!r}, expected a number")
    if not math.isfinite(value):
        raise ValueError(f"{function}: {name} is {value}, expected a finite number")
    return float(value)
