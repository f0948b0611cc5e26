"""How a token is chosen from its logits."""

import operator
from dataclasses import dataclass

from ropewalk._models.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


def checked_sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
) -> Sampling:
    """Any of the other three asks for sampling, at a temperature of 1 unless one is given."""
    if temperature is None:
        temperature = 0.0 if (top_k, top_p, seed) == (None, None, None) else 1.0
    top_p = 1.0 if top_p is None else top_p
    top_k, seed = operator.index(top_k or 0), operator.index(seed or 0)
    for name, value, is_valid, expected in (
        (
            "temperature",
            temperature,
            temperature == 0 or 1e-30 <= temperature <= 1e30,
            "0, or from 1e-30 to 1e30",
        ),
        ("top-k", top_k, top_k >= 0, "0 or more"),
        ("top-p", top_p, 1e-30 <= top_p <= 1, "from 1e-30 to 1"),
        ("seed", seed, 0 <= seed < 2**63, "from 0 to 2**63 - 1"),
    ):
        if not is_valid:
            raise UserError(f"{name} is {value}, but must be {expected}")
    return Sampling(float(temperature), min(top_k, 2**31 - 1), float(top_p), seed)
