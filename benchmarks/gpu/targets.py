"""Each group's target, as a ratio between contenders of one row. Needs only the JSON."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]


def variants(row: Row, family: str) -> dict[str, dict[str, Any]]:
    results = row.get("results", {})
    return {name: result for name, result in results.items() if name.split("/")[0] == family}


def best(row: Row, family: str) -> tuple[float, str] | None:
    """The time and the name of the family's fastest variant among those that were right."""
    right = [(r["us"], name) for name, r in variants(row, family).items() if r["status"] == "ok"]
    return min(right, default=None)


@dataclass(frozen=True)
class Target:
    """`figure(ours, theirs)` must pass `meets`; `theirs` is the fastest of the families `peers`."""

    label: str
    peers: tuple[str, ...]
    figure: Callable[[float, float], float]
    meets: Callable[[float], bool]
    form: str = "{:.2f}"

    def value(self, row: Row) -> float | None:
        ours = best(row, "ropewalk")
        times = [found[0] for peer in self.peers if (found := best(row, peer))]
        return self.figure(ours[0], min(times)) if ours and times else None

    def verdict(self, row: Row) -> str:
        """Such as `1.07 met`. A target is not called met while a peer's time is missing."""
        figure = self.value(row)
        if figure is None:
            return "-"
        results = [result for peer in self.peers for result in variants(row, peer).values()]
        untried = any(result["status"] in ("skipped", "absent") for result in results)
        complete = not untried and all(best(row, p) for p in self.peers if variants(row, p))
        word = "short" if not self.meets(figure) else "met" if complete else "met so far"
        return f"{self.form.format(figure)} {word}"


def speed(label: str, least: float, *peers: str) -> Target:
    return Target(
        f"{label} (≥ {least:g})", peers, lambda ours, theirs: theirs / ours, lambda x: x >= least
    )


def cost(label: str, most: float) -> Target:
    return Target(
        f"{label} (≤ {most:g})", ("baseline",), lambda ours, base: ours / base, lambda x: x <= most
    )


@dataclass(frozen=True)
class Group:
    title: str
    first_column: str
    columns: dict[str, str] = field(default_factory=dict)  # family -> heading
    targets: tuple[Target, ...] = ()


FLOOR, STOCK = {"floor": "Floor"}, {"tvm": "TVM stock"}
RIVALS = {
    "fa2": "FA2",
    "fa3": "FA3",
    "fa4": "FA4",
    "flashmla": "FlashMLA",
    "flashinfer": "FlashInfer",
    "cudnn": "cuDNN",
}
PEERS = FLOOR | RIVALS | STOCK
AHEAD = speed("Speed / best peer", 1, *RIVALS)
NO_CLIFF = speed("Speed / best peer", 0.8, *RIVALS)
NEAR_THE_FLOOR = Target(
    "Time / (1.02 floor + 2.5) (≤ 1)",
    ("floor",),
    lambda ours, floor: ours / (1.02 * floor + 2.5),
    lambda x: x <= 1,
    "{:.3f}",
)
LITTLE_OVER_THE_KERNEL = Target(
    "Extra (≤ 4)", ("baseline",), lambda ours, kernel: ours - kernel, lambda x: x <= 4, "{:+.1f}"
)


def _fp8(title: str, least: float) -> Group:
    target = speed("Speed / 16-bit", least, "baseline")
    return Group(title, "New tokens and keys", {"baseline": "16-bit pages"}, (target,))


GROUPS = {
    "decode": Group("Decode", "Batch x length", PEERS, (NEAR_THE_FLOOR, AHEAD)),
    "verify": Group("Verifying a chain of draft tokens", "New tokens and keys", PEERS, (AHEAD,)),
    "tree": Group(
        "Verifying a token tree, beside chains",
        "Nodes and keys",
        {"baseline": "Our chain"} | PEERS,
        (AHEAD,),
    ),
    "prefill": Group("Causal prefill", "Batch x length", PEERS, (AHEAD,)),
    "encoder": Group("Short batches without a causal mask", "Batch x length", PEERS, (AHEAD,)),
    "paged-prefill": Group("Paged prefill", "New tokens and keys", PEERS, (AHEAD,)),
    "small-pages": Group("Small pages", "New tokens and keys", PEERS, (AHEAD,)),
    "mla": Group("MLA decode", "Batch x length", PEERS, (AHEAD,)),
    "fp8": _fp8("Decode from FP8 pages", 1.7),
    "fp8-verify": _fp8("Verification from FP8 pages", 1),
    "fp8-prefill": _fp8("Prefill from FP8 pages", 0.85),
    "soft-cap": Group(
        "Prefill with a soft cap",
        "New tokens and keys",
        {"baseline": "No cap"},
        (speed("Speed / no cap", 0.75, "baseline"),),
    ),
    "portable": Group("The portable kernels", "Work", PEERS, (AHEAD,)),
    "sweep": Group("The sweep's worst rows", "Seed.row and work", PEERS, (NO_CLIFF,)),
    "cache": Group(
        "A decode layer through the cache",
        "Batch x length",
        {"baseline": "Decode kernel alone"} | STOCK,
        (LITTLE_OVER_THE_KERNEL,),
    ),
    "cache-prefill": Group(
        "A prefill layer through the cache",
        "New tokens",
        {"baseline": "RoPE and attention alone"} | STOCK,
        (cost("Time / kernels", 1.1),),
    ),
    "cache-costs": Group("The cache's other costs", "What"),
    "mixed": Group(
        "A mixed step", "Step", {"baseline": "Two steps"} | STOCK, (cost("Time / two steps", 1.2),)
    ),
    "fork": Group(
        "Decode of a shared prefix",
        "Step",
        {"baseline": "Unshared copies"},
        (speed("Speed / unshared", 10.3, "baseline"),),
    ),
    "window": Group(
        "A window of 4k on 32k", "Call", {"baseline": "Plain 4k"}, (cost("Time / plain", 1.1),)
    ),
    "rope": Group("RoPE in place", "Tokens", PEERS, (AHEAD,)),
    "fused-rope": Group(
        "RoPE fused with the cache write",
        "Tokens",
        {"baseline": "Two launches"},
        (speed("Speed / two launches", 1.4, "baseline"),),
    ),
    "fused-norm": Group(
        "RMS norm of q and k fused with RoPE and the cache write",
        "Tokens",
        {"baseline": "Three launches"},
        (speed("Speed / three launches", 1.5, "baseline"),),
    ),
    "scratch": Group("Device scratch", "What"),
}


def worst_of_sweep(rows: list[Row]) -> list[Row]:
    """The ten with the lowest ratios. Those that ropewalk got wrong or failed come first."""

    def rank(row: Row) -> float:
        return (NO_CLIFF.value(row) or math.inf) if best(row, "ropewalk") else 0

    return sorted((row for row in rows if row["group"] == "sweep"), key=rank)[:10]


def figure_verdict(row: Row) -> str:
    """For the groups without contenders, whose rows are single numbers."""
    if "figure" not in row:
        return "failed"
    figure, most = row["figure"], row["most"]
    return f"{figure:.3g} (≤ {most:g}) {'met' if figure <= most else 'short'}"
