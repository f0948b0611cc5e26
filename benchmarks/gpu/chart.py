"""The README's chart: decode bandwidth and prefill throughput beside the peers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .targets import Row, best

SERIES = {
    "ropewalk": ("ropewalk", "#0b5cad"),
    "fa2": ("FlashAttention-2", "#8c6d31"),
    "fa3": ("FlashAttention-3", "#e69f00"),
    "fa4": ("FlashAttention-4", "#cc79a7"),
    "flashinfer": ("FlashInfer", "#56b4e9"),
    "cudnn": ("cuDNN", "#56a886"),
    "tvm": ("TVM stock", "#9a9a9a"),
}
DECODE_ROWS = ("1 x 1k", "1 x 32k", "8 x 4k", "64 x 1k", "64 x 4k", "1 x 32k + 63 x 512")
PREFILL_ROWS = ("1 x 512", "16 x 512", "1 x 2k", "1 x 8k", "512 over 8k", "2k over 32k")


def _panel(axes: Any, rows: list[Row], work: str, digits: int) -> None:
    def rate(row: Row, family: str) -> float | None:
        found = best(row, family)
        return None if found is None else row["work"][work] / found[0] / 1e6

    for place, row in enumerate(rows):
        rates = {family: value for family in SERIES if (value := rate(row, family))}
        height = 0.8 / max(3, len(rates))
        for order, (family, value) in enumerate(rates.items()):
            label, colour = SERIES[family]
            middle = place + (order - (len(rates) - 1) / 2) * height
            bar = axes.barh(middle, value, height * 0.9, color=colour, label=label)
            inside = value > 0.15 * max(rates.values()) and family != "tvm"
            axes.bar_label(
                bar,
                [f"{value:.{digits}f}"],
                fontsize=7,
                padding=-20 if inside else 2,
                color="white" if inside and family == "ropewalk" else "black",
            )
        if floor := rate(row, "floor"):
            axes.vlines(floor, place - 0.44, place + 0.44, color="black", label="Read floor")
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(rows: list[Row], device: str, path: Path) -> None:
    def named(names: tuple[str, ...], *groups: str) -> list[Row]:
        return [row for row in rows if row["group"] in groups and row["name"] in names]

    figure = Figure(figsize=(10, 4.8), layout="constrained", facecolor="white")
    decode, prefill = figure.subplots(1, 2)
    _panel(decode, named(DECODE_ROWS, "decode"), "bytes", 2)
    decode.set(title="Decode (batch x length)", xlabel="TB/s of keys and values; more is faster")
    _panel(prefill, named(PREFILL_ROWS, "prefill", "paged-prefill"), "flops", 0)
    prefill.set(title="Causal and paged prefill", xlabel="TFLOP/s; more is faster")
    legend: dict[str, Any] = {}
    for axes in (decode, prefill):
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.suptitle(f"{device}, bf16, 32/8 heads of 128")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "ropewalk"}):
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
