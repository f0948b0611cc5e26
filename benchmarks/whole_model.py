"""Whole steps of a decoder, from token ids to tokens on the host: the floor, PyTorch, TVM, ours.

python -m benchmarks.whole_model compile FOLDER [--device cuda --arch sm_90]   # needs no GPU
python -m benchmarks.whole_model run FOLDER [--out FILE]                       # needs no compiler
python -m benchmarks.whole_model report FILE... [--chart FILE]
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.models import compiled, pytorch, report, shapes

from ropewalk import _library
from ropewalk._models.artifact import Manifest
from ropewalk._models.config import DecoderConfig, parse_config
from ropewalk._models.errors import read_json_object
from ropewalk._models.model import Model
from ropewalk._models.target import DTYPES, Target, best_cpu_arch, checked_arch

Turn = Callable[[], list[float]]  # Runs a few steps, and gives their seconds.

CONTENDERS = ("pytorch", "tvm", "ropewalk")
TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # Of the logits' norm.
H100 = {"read_rate": 3.15e12, "flops": 7e14}  # As measured: reads, and large 16-bit products.


def compile_models(arguments: argparse.Namespace) -> None:
    device = arguments.device
    arch = checked_arch(
        device, arguments.arch or ("sm_90" if device == "cuda" else best_cpu_arch())
    )
    dtypes = arguments.dtypes or (["float16", "bfloat16"] if device == "cuda" else ["float32"])
    for model in arguments.models or shapes.DEFAULT_MODELS[device]:
        path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
        values = shapes.CONFIGS.get(model) or read_json_object(path)
        name = path.resolve().parent.name if path.name == "config.json" else path.name
        for dtype in dtypes:
            target, folder = (
                Target(device, arch, dtype, dtype),
                arguments.folder / f"{name}-{dtype}",
            )
            config = parse_config(values, str(path))
            folder.mkdir(parents=True, exist_ok=True)
            plan = {"model": name, "config": values, "target": asdict(target)}
            (folder / "plan.json").write_text(json.dumps(plan))
            for contender in arguments.contenders:
                if contender == "tvm" and config.rms_qk_norm:
                    print(f"{name}, {dtype}, tvm: left out, since its cache cannot norm q and k")
                    continue
                start = time.perf_counter()
                compiled.build(contender, config, target, folder / f"{contender}.so")
                print(f"{name}, {dtype}, {contender}: {time.perf_counter() - start:.1f} s")


def timed(run: Callable[[], Any], undo: Callable[[], None] = lambda: None) -> Turn:
    def turn() -> list[float]:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
            undo()
        return times[1:]  # The first follows another contender.

    return turn


def median_ms(turns: dict[str, Turn], seconds: float) -> dict[str, float]:
    """They take turns, in a new order each round, and so share the power limit and any noise."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    order, shuffle = list(turns), random.Random(0).shuffle
    while order and not all(own and sum(own) >= seconds for own in times.values()):
        shuffle(order)
        for name in order:
            times[name] += turns[name]()
    return {name: statistics.median(own) * 1e3 for name, own in times.items()}


def print_profile(run: Callable[[], Any]) -> None:
    """With PDL a kernel starts early and waits, so each is charged from the end of the last."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    charged, counts = Counter[str](), Counter[str]()
    lines = []
    for previous, event in zip([None, *events], events, strict=False):
        span = event.time_range
        own = span.end - (previous.time_range.end if previous else span.start)
        name = re.sub(r"void |\w+::|\(anonymous namespace\)::", "", event.name)
        charged[name] += own
        counts[name] += 1
        lines.append(f"{own:9.1f} us, resident {span.end - span.start:9.1f}  {name[:90]}")
    middle = len(lines) // 2
    print("\n...\n".join(map("\n".join, (lines[:6], lines[middle : middle + 10], lines[-6:]))))
    for name, total in charged.most_common():
        print(f"{total:9.1f} us in {counts[name]:4} calls of {name[:90]}")


def measure(
    config: DecoderConfig,
    weights: dict[str, torch.Tensor],
    models: dict[str, Model],
    step: shapes.Step,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    like = weights["embedding.weight"]
    tokens = torch.randint(config.vocab_size - 1, (step.batch, step.new)).tolist()
    heads = config.num_heads + 2 * config.num_kv_heads
    history = like.new_empty(step.past, heads, config.head_dim).normal_()
    is_timed = "pytorch" in arguments.contenders
    theirs = pytorch.Decoder(config, weights, step, tokens, history, is_timed and like.is_cuda)
    expected = theirs.logits().float().cpu()
    turns = {"pytorch": timed(theirs.runner())} if is_timed else {}
    row: dict[str, Any] = {"step": str(step)}

    def decoder(name: str) -> compiled.Decoder:
        stock = name == "tvm"
        return compiled.Decoder(models[name], config.num_layers, step, tokens, history, stock)

    with contextlib.ExitStack() as stack:
        if ours := "ropewalk" in models and decoder("ropewalk"):
            if like.is_cuda:
                ours.warm_up()
                turns["eager"] = timed(ours.run_without_graphs, ours.undo)
            row["error"] = float((ours.logits() - expected).norm() / expected.norm())
            row["agree"] = row["error"] <= TOLERANCE[ours.model.manifest.dtype]
            turns["ropewalk"] = timed(ours.run, ours.undo)
        if ours and like.is_cuda and step.past:
            turns["loop"] = ours.loop
        if ours and like.is_cuda and arguments.graph:
            # The default stream cannot be captured.
            with tvm_ffi.use_torch_stream(torch.cuda.stream(torch.cuda.Stream())):
                turns["graph"] = timed(stack.enter_context(decoder("ropewalk").captured()))
            torch.cuda.synchronize()
        row["ms"] = ms = median_ms(turns, arguments.seconds)
    if ours and like.is_cuda:
        ms["host"] = statistics.median(ours.host_seconds) * 1e3
        if arguments.profile:
            print_profile(ours.run)
    # TVM alone is many times slower, and its cache may not fit beside the others.
    del turns, theirs, ours
    torch.cuda.empty_cache()
    if "tvm" in models:
        stock = decoder("tvm")
        ms |= median_ms({"tvm": timed(stock.run, stock.undo)}, arguments.seconds)
    return row


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    plans = {p.parent: json.loads(p.read_text()) for p in arguments.folder.glob("*/plan.json")}
    info, rows = _library.info(), []
    torch.set_num_threads(info["cpu"]["threads"])
    for folder, plan in sorted(plans.items()):
        config, target = parse_config(plan["config"]), Target(**plan["target"])
        if plan["model"] not in (arguments.models or [plan["model"]]):
            continue
        if target.dtype not in (arguments.dtypes or DTYPES):
            continue
        dtype, on_gpu = getattr(torch, target.dtype), target.device == "cuda"
        machine = torch.cuda.get_device_name() if on_gpu else f"{info['cpu']['threads']} threads"
        rates = {key: getattr(arguments, key) or on_gpu * H100[key] for key in H100}
        weights = shapes.seeded_weights(config, dtype, target.device)
        sizes = config.vocab_size, config.context_length
        manifest = Manifest(target.device, target.arch, target.dtype, *sizes, ())
        models = {
            name: Model(
                manifest, library, ((k, tvm.runtime.from_dlpack(w)) for k, w in weights.items())
            )
            for name in arguments.contenders
            if (library := folder / f"{name}.so").exists()
        }
        for step in arguments.rows or map(shapes.Step.parse, shapes.DEFAULT_ROWS[target.device]):
            if step.past + step.new > config.context_length:
                print(f"{plan['model']}: {step} is beyond its context")
                continue
            row = {"machine": machine, "model": plan["model"], "dtype": target.dtype}
            row |= measure(config, weights, models, step, arguments)
            if all(rates.values()):
                row["ms"]["floor"] = 1e3 * shapes.floor_seconds(
                    config, step, dtype.itemsize, **rates
                )
            rows.append(row)
            times = ", ".join(f"{name} {value:.3f}" for name, value in row["ms"].items())
            error = f"; logits off by {row['error']:.1e}" if "error" in row else ""
            print(f"{row['model']}, {row['dtype']}, {step}: {times} ms{error}", flush=True)
            if arguments.out:
                arguments.out.write_text(json.dumps(rows, indent=1))
        del weights, models
    if not rows:
        raise SystemExit(f"{arguments.folder} holds no such model; compile it first")
    print(f"\n{report.table(rows)}")
    return int(not all(row.get("agree", True) for row in rows))


def write_report(arguments: argparse.Namespace) -> None:
    """Where two files have the same row, the later one adds its times."""
    merged: dict[tuple[str, ...], report.Row] = {}
    for path in arguments.results:
        for row in json.loads(path.read_text()):
            known = merged.setdefault((row["model"], row["dtype"], row["step"]), row)
            known.update(row, ms=known["ms"] | row["ms"])
    rows = list(merged.values())
    print(report.table(rows))
    if arguments.chart:
        report.draw(rows, rows[0]["machine"], arguments.chart)


def main(argv: list[str] | None = None) -> Any:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)

    def command(name: str, function: Callable[..., Any], summary: str) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=summary)
        subparser.set_defaults(function=function)
        return subparser.add_argument

    to_compile = command("compile", compile_models, "write the libraries, which hold no weights")
    to_run = command("run", run, "fill in seeded weights, compare and time")
    for add, contenders in ((to_compile, CONTENDERS[1:]), (to_run, CONTENDERS)):
        add("folder", type=Path)
        add("--models", nargs="+", help=f"{', '.join(shapes.CONFIGS)}, or any config.json")
        add("--dtypes", nargs="+", choices=DTYPES)
        add("--contenders", nargs="+", choices=contenders, default=contenders)
    to_compile("--device", choices=("cpu", "cuda"), default="cpu")
    to_compile("--arch")
    to_run("--rows", nargs="+", type=shapes.Step.parse, help=shapes.Step.parse.__doc__)
    to_run("--seconds", type=float, default=0.1, help="least time for each figure")
    to_run("--graph", action="store_true", help="also time our step replayed from a CUDA graph")
    to_run("--profile", action="store_true", help="print the GPU's kernels in one of our steps")
    to_run("--read-rate", type=float, help="bytes a second, for the floor; default: an H100's")
    to_run("--flops", type=float, help="likewise, for the products")
    to_run("--out", type=Path, help="a file for the results, as JSON")
    to_report = command("report", write_report, "print the manual's table, and draw the chart")
    to_report("results", nargs="+", type=Path)
    to_report("--chart", type=Path)
    arguments = parser.parse_args(argv)
    return arguments.function(arguments)


if __name__ == "__main__":
    raise SystemExit(main())
