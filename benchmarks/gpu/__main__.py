"""Check ropewalk on this machine's GPU, and time it beside the peers that are there."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import torch
import tvm

from . import contenders, peer_downloads, render, tables, timing
from .peers import flashinfer
from .rows import LAYERS, Catalog, Row
from .targets import GROUPS, PEERS, worst_of_sweep
from .timing import OURS


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmark"), help="default: %(default)s")
    add("--groups", nargs="+", choices=GROUPS, default=GROUPS, metavar="G", help="of %(choices)s")
    add("--rows", type=pattern, default="", help="only rows whose 'GROUP NAME' matches this")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    add("--sweep", type=int, metavar="COUNT", help="run this many random rows instead")
    add("--seed", type=int, default=0, help="of the sweep (default: %(default)s)")
    add("--layers", type=int, default=LAYERS, help="layers of a cache (default: %(default)s)")
    add("--no-chart", action="store_true", help="leave the chart to benchmarks.gpu.render")
    add("--list", action="store_true", help="name the rows and run nothing")
    add("--resume", action="store_true", help="keep the rows that OUT/results.json has")
    add("--dry-run", action="store_true", help="check ropewalk's rows on the CPU, at tiny sizes")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error(f"--layers is {args.layers}, expected at least 1")
    if args.sweep is not None and args.sweep < 1:
        parser.error(f"--sweep is {args.sweep}, expected at least 1")
    if args.dry_run or args.list:
        args.device, args.peers = torch.device("cpu"), []
    elif torch.cuda.is_available():
        args.device = torch.device("cuda", 0)
    else:
        parser.error("PyTorch sees no GPU; --dry-run checks the rows on the CPU")
    return args


def start_run(args: argparse.Namespace) -> dict[str, Any]:
    info = json.loads(tvm.get_global_func("ropewalk.info")())
    versions = {"ropewalk": info["version"], "TVM": tvm.__version__, "PyTorch": torch.__version__}
    device = "CPU dry run at tiny sizes"
    if args.device.type == "cuda":
        device = torch.cuda.get_device_name()
        versions |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    if contenders.runs_hopper_kernels(args.device):
        versions |= {"FA3 and FlashMLA of vLLM": peer_downloads.VLLM, "FA4": peer_downloads.FA4}
    if "flashinfer" in args.peers and flashinfer.installed():
        versions["FlashInfer"] = importlib.metadata.version("flashinfer-python")
    command = shlex.join(["python", "-m", "benchmarks.gpu", *sys.argv[1:]])
    command = re.sub(r" --out[ =]\S+", "", command)
    if path := os.environ.get("ROPEWALK_CUDA_PATH"):
        command = f"ROPEWALK_CUDA_PATH={path} {command}"
    return {"device": device, "versions": versions, "command": command, "rows": [], "faults": []}


def save(run: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(run, indent=1) + "\n")
    partial.replace(path)


def measure_row(row: Row, args: argparse.Namespace, faults: dict[str, str]) -> dict[str, Any]:
    start = time.monotonic()
    torch.manual_seed(0)
    record: dict[str, Any] = {"group": row.group, "name": row.name, "work": row.work}
    left_out: dict[str, timing.Result] = {}
    for name in row.builders or ["ropewalk"]:
        if name in faults:
            left_out[name] = {"status": "failed", "reason": faults[name]}
        elif name.split("/")[0] not in (*OURS, *args.peers):
            left_out[name] = {"status": "skipped"}
    if row.figure is not None and not left_out:
        try:
            record |= {"figure": row.figure(), "most": row.most}
        except Exception as error:
            left_out["ropewalk"] = timing.failure("ropewalk", error, args.device)
    builders = {name: build for name, build in row.builders.items() if name not in left_out}
    record["results"] = timing.measure(builders, row.dtype, args.device) | left_out
    record["seconds"] = round(time.monotonic() - start, 2)
    return record


def faulted(row: Row, faults: list[dict[str, str]]) -> dict[str, str]:
    """Whom to leave out, and why: one fault costs a contender that row, and two cost the group."""
    in_group = [fault for fault in faults if fault["group"] == row.group]
    counts = Counter(fault["contender"] for fault in in_group)
    return {
        fault["contender"]: f"it faulted in the row {fault['row']}: {fault['reason']}"
        for fault in in_group
        if fault["row"] == row.name or counts[fault["contender"]] > 1
    }


def resume_in_new_process(run: dict[str, Any], path: Path) -> NoReturn:
    save(run, path)
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--resume"])


def run_row(row: Row, args: argparse.Namespace, run: dict[str, Any], path: Path) -> None:
    if row.group == "portable" and contenders.runs_hopper_kernels(args.device):
        os.environ["ROPEWALK_CUDA_PATH"] = "sm80"  # the library reads it once
        resume_in_new_process(run, path)
    if args.device.type == "cuda":
        # Neither TVM's caches nor a new graph can draw on what PyTorch's pools hold.
        memory = torch.cuda.get_device_properties(args.device).total_memory
        new_group = run["rows"] and run["rows"][-1]["group"] != row.group
        if new_group or torch.cuda.memory_reserved() > memory / 4:
            torch.cuda.empty_cache()
    try:
        run["rows"].append(measure_row(row, args, faulted(row, run["faults"])))
    except timing.DeviceLostError as lost:
        fault = {"group": row.group, "row": row.name, "contender": lost.contender}
        run["faults"].append(fault | {"reason": str(lost)})
        print(f"{row.group} {row.name}: {lost.contender} faulted, restarting: {lost}", flush=True)
        resume_in_new_process(run, path)
    save(run, path)


def main() -> int:
    args = parse_arguments()
    path = args.out / "results.json"
    run = json.loads(path.read_text()) if args.resume and path.exists() else start_run(args)
    done = {(row["group"], row["name"]) for row in run["rows"]}
    told: set[tuple[str, str]] = set()
    catalog = Catalog(args.device, args.dry_run, args.layers)
    for row in catalog.sweep(args.seed, args.sweep) if args.sweep else catalog.rows():
        label = f"{row.group} {row.name}"
        if row.group not in args.groups or not args.rows.search(label):
            continue
        if args.list:
            print(label)
        if args.list or (row.group, row.name) in done:
            continue
        args.out.mkdir(parents=True, exist_ok=True)
        run_row(row, args, run, path)
        record = run["rows"][-1]
        print(tables.line(record), flush=True)
        for name, reason in tables.problems(record):
            if (name, reason) not in told:
                print(f"  {name} {reason}", flush=True)
            told.add((name, reason))
    if args.list:
        return 0
    if not run["rows"]:
        sys.exit("no row was selected; --list names them")
    if worst := worst_of_sweep(run["rows"]):
        print("", "The worst rows:", *map(tables.line, worst), sep="\n")
    without_chart = args.dry_run or args.no_chart or args.sweep
    with_chart = not without_chart and importlib.util.find_spec("matplotlib")
    render.render([path], args.out / "tables.md", args.out / "chart.svg" if with_chart else None)
    print(f"{sum(row['seconds'] for row in run['rows']):.0f} s in rows; results in {args.out}")
    ours = [r for row in run["rows"] for name, r in row["results"].items() if name in OURS]
    return int(any(result["status"] != "ok" for result in ours))


if __name__ == "__main__":
    sys.exit(main())
