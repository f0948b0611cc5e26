"""Turn the benchmark's JSON into Markdown tables and a chart. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from . import tables

BEGIN, END = "<!-- benchmark tables -->", "<!-- end of benchmark tables -->"


def write_tables(path: Path, text: str) -> None:
    """In a page that has the two markers, only what stands between them is replaced."""
    page = path.read_text(encoding="utf-8") if path.exists() else f"{BEGIN}{END}\n"
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"{path} has no place for the tables: add the lines {BEGIN} and {END}")
    path.write_text(f"{before}{BEGIN}\n\n{text}\n{END}{after}", encoding="utf-8")


def render(results: list[Path], page: Path | None, chart: Path | None) -> None:
    runs = [json.loads(path.read_text()) for path in results]
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"the runs are from different devices: {', '.join(sorted(devices))}")
    # A later run replaces whole rows, so every ratio still comes from one run.
    rows = list({(r["group"], r["name"]): r for run in runs for r in run["rows"]}.values())
    text = tables.markdown(runs, rows)
    if page is None:
        print(text, end="")
    else:
        write_tables(page, text)
    if chart is not None:
        from .chart import draw  # matplotlib is needed for this alone

        draw(rows, runs[0]["device"], chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="later files replace earlier rows")
    parser.add_argument("--tables", type=Path, help="the Markdown page (default: print the tables)")
    parser.add_argument("--chart", type=Path, help="the chart, .svg or .png")
    args = parser.parse_args()
    try:
        render(args.results, args.tables, args.chart)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
