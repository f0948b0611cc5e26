"""A run's rows as text: a line for the terminal, and Markdown tables for the docs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .targets import GROUPS, Row, best, figure_verdict, variants, worst_of_sweep


def _micros(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _cell(row: Row, family: str) -> str:
    found, results = best(row, family), variants(row, family)
    if found is None:
        return "/".join(sorted({result["status"] for result in results.values()})) or "-"
    variant = found[1].partition("/")[2]
    return _micros(found[0]) + (f" ({variant})" if variant and family != "floor" else "")


def _rate(row: Row) -> str:
    ours, work = best(row, "ropewalk"), row.get("work", {})
    if ours and "flops" in work:
        return f"{work['flops'] / ours[0] / 1e6:.0f} TFLOP/s"
    if ours and "bytes" in work:
        return f"{work['bytes'] / ours[0] / 1e6:.2f} TB/s"
    return ""


def line(row: Row) -> str:
    """Short, since a remote run may return only the end of its output."""
    start = f"{row['group']} {row['name']}"
    group = GROUPS[row["group"]]
    if not group.columns:
        return f"{start}: {figure_verdict(row)}"
    cells = [f"{_cell(row, 'ropewalk')} {_rate(row)}".strip()]
    cells += [f"{family} {_cell(row, family)}" for family in group.columns if best(row, family)]
    verdicts = [verdict for target in group.targets if (verdict := target.verdict(row)) != "-"]
    return f"{start}: {', '.join(cells)}" + (f" => {', '.join(verdicts)}" if verdicts else "")


def problems(row: Row) -> Iterator[tuple[str, str]]:
    """Each contender that gave no usable time, with the reason."""
    for name, result in row.get("results", {}).items():
        if result["status"] == "wrong":
            error = "values not finite" if result["error"] is None else f"{result['error']:.1e}"
            yield name, f"wrong: error {error}, in {_micros(result['us'])} us"
        elif result["status"] in ("absent", "failed"):
            yield name, f"{result['status']}: {result['reason']}"


def _table(headings: list[str], lines: Iterable[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *lines))


def _group_table(key: str, rows: list[Row]) -> str:
    group = GROUPS[key]
    if not group.columns:
        headings = [group.first_column, "Figure"]
        return _table(headings, ([row["name"], figure_verdict(row)] for row in rows))
    extras = {"Rate": _rate, "Layers": lambda row: str(row["work"].get("layers", ""))}
    extras = {heading: cell for heading, cell in extras.items() if any(map(cell, rows))}
    columns = {
        family: heading
        for family, heading in group.columns.items()
        if any(variants(row, family) for row in rows)
    }
    labels = [target.label for target in group.targets]
    headings = [group.first_column, "ropewalk", *extras, *columns.values(), *labels]
    lines = [
        [row["name"], _cell(row, "ropewalk")]
        + [cell(row) for cell in extras.values()]
        + [_cell(row, family) for family in columns]
        + [target.verdict(row) for target in group.targets]
        for row in rows
    ]
    return _table(headings, lines)


def markdown(runs: list[dict[str, Any]], rows: list[Row]) -> str:
    parts = []
    for run in runs:
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        parts.append(f"{run['device']}; {versions}. Command: `{run['command']}`")
    parts.append(
        "Times are microseconds a call, or a layer where the work goes through the cache, with the "
        "small ordinary kernel that goes before each. Heads are 32/8x128 (query heads / KV heads x "
        "size) and the dtype is bf16 unless a row says otherwise. "
        '"Met so far" means met against the peers that ran, while another did not.'
    )
    for key, group in GROUPS.items():
        chosen = [row for row in rows if row["group"] == key]
        if chosen := worst_of_sweep(chosen) if key == "sweep" else chosen:
            parts += [f"### {group.title}", _group_table(key, chosen)]
    missing: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for problem in problems(row):
            missing.setdefault(problem, []).append(f"{row['group']} {row['name']}")
    if missing:
        notes = [
            f"- `{name}` ({'; '.join(where) if len(where) < 4 else f'{len(where)} rows'}), {reason}"
            for (name, reason), where in missing.items()
        ]
        parts += ["### Not measured", "\n".join(notes)]
    return "\n\n".join(parts) + "\n"
