"""The tables of the manual and the chart of the README, from whole_model.py's results."""

from pathlib import Path
from typing import Any

Row = dict[str, Any]

_TIMES = {"floor": "Floor", "pytorch": "PyTorch", "tvm": "TVM alone", "ropewalk": "ropewalk"}
_EXTRAS = {
    "eager": "Without graphs",
    "loop": "In generate's loop",
    "graph": "As one graph",
    "host": "Host's share",
}
_COLOURS = {"ropewalk": "#0b5cad", "pytorch": "#e69f00", "tvm": "#9a9a9a"}


def table(rows: list[Row]) -> str:
    """Milliseconds. A row whose logits disagree with PyTorch's gets no ratio."""
    columns = {k: name for k, name in (_TIMES | _EXTRAS).items() if any(k in r["ms"] for r in rows)}
    ratios = {"floor": "Times the floor", "pytorch": "Speed against PyTorch"}
    ratios = {key: name for key, name in ratios.items() if {key, "ropewalk"} <= columns.keys()}
    lines = [["Model", "dtype", "Step", *columns.values(), *ratios.values()]]
    lines.append(["---"] * 3 + ["--:"] * (len(columns) + len(ratios)))
    for row in rows:
        ms = row["ms"]
        cells = [
            f"{ms[key]:,.{2 if ms[key] < 100 else 0}f}" if key in ms else "" for key in columns
        ]
        for key in ratios:
            if not row.get("agree", True):
                cells.append("the logits disagree")
            elif key in ms and "ropewalk" in ms:
                cells.append(f"{(ms['ropewalk'] / ms[key]) ** (1 if key == 'floor' else -1):.2f}")
            else:
                cells.append("")
        lines.append([row["model"], row["dtype"], row["step"], *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(rows: list[Row], machine: str, path: Path) -> None:
    """Each step's speed as a share of the floor's, for the first dtype."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["dtype"] == rows[0]["dtype"] and row.get("agree", True)]
    models = list(dict.fromkeys(row["model"] for row in rows))
    series = [key for key in _COLOURS if all(key in row["ms"] for row in rows)]
    figure = Figure(figsize=(5 * len(models), 4.4), layout="constrained", facecolor="white")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        own = [row for row in rows if row["model"] == model]
        height = 0.8 / len(series)
        for order, key in enumerate(series):
            places = [index + (order + 0.5) * height - 0.4 for index in range(len(own))]
            shares = [100 * row["ms"]["floor"] / row["ms"][key] for row in own]
            bars = axes.barh(places, shares, height * 0.9, color=_COLOURS[key], label=_TIMES[key])
            axes.bar_label(bars, [f"{r['ms'][key]:.2f} ms" for r in own], fontsize=7, padding=2)
        axes.set_yticks(range(len(own)), [row["step"] for row in own])
        axes.set(title=model, xlim=(0, 105), xlabel="% of the floor's speed; more is faster")
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(series), frameon=False)
    figure.suptitle(f"Whole steps: {machine}, {rows[0]['dtype']}")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "ropewalk", "svg.fonttype": "none"}):
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
