"""Random attention problems, to find the cliffs between the rows that were chosen."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from .attention import Attention
from .shapes import MLA_PAGE_SIZE, Heads

# Larger problems only repeat their steady state, and would make the sweep slow.
MOST_BYTES, MOST_FLOPS, MOST_TOKENS = 400e6, 300e9, 32768
# For each kind: the most sequences, and the range of a sequence's new tokens.
KINDS = {
    "decode": (256, 1, 1),
    "verify": (64, 2, 64),
    "chunk": (8, 65, 4096),
    "prompt": (64, 32, 8192),
    "mla": (64, 1, 2),
}


def _draw(generator: random.Random) -> tuple[str, Attention]:
    def between(low: int, high: int) -> int:
        """Every order of magnitude is as likely."""
        return int(math.exp(generator.uniform(math.log(low), math.log(high + 1))))

    choice = generator.choice
    kind = choice(list(KINDS))
    most_sequences, *new_tokens = KINDS[kind]
    batch, new, past = between(1, most_sequences), between(*new_tokens), between(64, 131072)
    kv = choice((1, 2, 4, 8, 8, 16, 32))
    group = choice([size for size in (1, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16) if kv * size <= 128])
    heads = Heads(kv * group, kv, choice((64, 80, 96, 128, 128, 128, 256)))
    page_size = choice((1, 2, 4, 8, 16, 16, 32, 64, 128, 256))
    uneven = batch > 1 and generator.random() < 1 / 3
    longest = new if kind == "prompt" else past
    lengths = [
        generator.randint(longest // 8, longest) if uneven else longest for _ in range(batch)
    ]
    name = f"{kind} {batch} x {'up to ' if uneven and kind == 'prompt' else ''}{new:,}"
    if kind == "prompt":
        causal = generator.random() < 3 / 4
        problem = Attention(heads, tuple(lengths), tuple(lengths), "ragged", causal)
        return f"{name}, {heads.label}{'' if causal else ', not causal'}", problem
    layout = "paged"
    if kind == "mla":
        heads, layout, page_size = Heads(choice((16, 32, 64, 128)), 1, 576), "mla", MLA_PAGE_SIZE
    keys = tuple(length + new for length in lengths)
    name += f" after {'up to ' if uneven else ''}{past:,}, {heads.label}, pages of {page_size}"
    return name, Attention(heads, (new,) * batch, keys, layout, page_size=page_size)


def problems(seed: int, count: int) -> Iterator[tuple[str, Attention]]:
    """A longer sweep of the same seed begins with the same problems."""
    generator, made = random.Random(seed), 0
    while made < count:
        name, problem = _draw(generator)
        small = problem.kv_bytes <= MOST_BYTES and problem.flops <= MOST_FLOPS
        if small and sum(problem.queries) <= MOST_TOKENS:
            made += 1
            yield f"{seed}.{made} {name}", problem
