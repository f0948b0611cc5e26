"""Each group's target, as a ratio between contenders of one row. Needs only the JSON."""

from __future__ import annotations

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

    def verdict(self, row: Row) -> str:
        """Such as `1.07 met`. A target is not called met while a peer's time is missing."""
        ours = best(row, "ropewalk")
        times = [found[0] for peer in self.peers if (found := best(row, peer))]
        if ours is None or not times:
            return "-"
        figure = self.figure(ours[0], min(times))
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


FLOOR, FLASHINFER, STOCK = {"floor": "Floor"}, {"flashinfer": "FlashInfer"}, {"tvm": "TVM stock"}
AS_FAST_AS_FLASHINFER = speed("Speed / FlashInfer", 1, "flashinfer")
AHEAD_IN_PREFILL = speed("Speed / better peer", 1.05, "flashinfer", "cudnn")
NEAR_THE_FLOOR = Target(
    "Time / (1.02 floor + 2.5) (≤ 1)",
    ("floor",),
    lambda ours, floor: ours / (1.02 * floor + 2.5),
    lambda x: x <= 1,
    "{:.3f}",
)
AHEAD_IN_DECODE = Target(
    "Speed / FlashInfer (> 1)", ("flashinfer",), lambda ours, theirs: theirs / ours, lambda x: x > 1
)
LITTLE_OVER_THE_KERNEL = Target(
    "Extra (≤ 4)", ("baseline",), lambda ours, kernel: ours - kernel, lambda x: x <= 4, "{:+.1f}"
)

GROUPS = {
    "decode": Group(
        "Decode", "Batch x length", FLOOR | FLASHINFER | STOCK, (NEAR_THE_FLOOR, AHEAD_IN_DECODE)
    ),
    "prefill": Group(
        "Causal prefill",
        "Batch x length",
        FLASHINFER | {"cudnn": "cuDNN"} | STOCK,
        (AHEAD_IN_PREFILL,),
    ),
    # cuDNN runs on a contiguous copy of the pages, made beforehand, so it sets no target here.
    "paged-prefill": Group(
        "Paged prefill",
        "New tokens and keys",
        FLASHINFER | {"cudnn": "cuDNN, unpaged"} | STOCK,
        (speed("Speed / FlashInfer", 1.05, "flashinfer"),),
    ),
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
    "tree": Group(
        "A token tree", "Step", {"baseline": "Causal chunk"}, (cost("Time / chunk", 1.1),)
    ),
    "window": Group(
        "A window of 4k on 32k", "Call", {"baseline": "Plain 4k"}, (cost("Time / plain", 1.1),)
    ),
    "mla": Group("MLA decode", "Batch x length", FLOOR | FLASHINFER, (AS_FAST_AS_FLASHINFER,)),
    "fp8": Group(
        "Decode from FP8 pages",
        "Batch x length",
        {"baseline": "fp16 pages"},
        (speed("Speed / fp16", 1.7, "baseline"),),
    ),
    "rope": Group("RoPE in place", "Tokens", FLASHINFER, (AS_FAST_AS_FLASHINFER,)),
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


def figure_verdict(row: Row) -> str:
    """For the groups without contenders, whose rows are single numbers."""
    if "figure" not in row:
        return "failed"
    figure, most = row["figure"], row["most"]
    return f"{figure:.3g} (≤ {most:g}) {'met' if figure <= most else 'short'}"
