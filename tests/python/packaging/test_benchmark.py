"""The GPU benchmark's rows, checks and reports, on the CPU."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[3]
sys.path.insert(0, str(ROOT))

from benchmarks.gpu import __main__ as command_line  # noqa: E402
from benchmarks.gpu import contenders, ours, render, sweep, tables, targets, timing  # noqa: E402
from benchmarks.gpu.attention import Attention, Inputs  # noqa: E402
from benchmarks.gpu.rows import Row  # noqa: E402
from benchmarks.gpu.shapes import LLAMA, Heads  # noqa: E402

CPU = torch.device("cpu")


def row(group, times, name="1 x 1k"):
    results = {
        contender: {"status": "ok", "us": us} if isinstance(us, float) else {"status": us}
        for contender, us in times.items()
    }
    for result in results.values():
        result |= {"reason": "a reason", "error": 0.5}
        result.setdefault("us", 0.1)
    return {"group": group, "name": name, "work": {"bytes": 1e6, "flops": 1e9}, "results": results}


def write_run(path, rows, device="H100"):
    path.write_text(json.dumps({"device": device, "versions": {}, "command": "go", "rows": rows}))
    return path


def dry_run(out, *flags):
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run", "--out", out, *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "results.json").read_text())["rows"], done.stdout


def test_every_row_is_right_at_tiny_sizes(tmp_path):
    rows, _ = dry_run(tmp_path)
    groups = set(targets.GROUPS) - {"sweep"}
    assert {row["group"] for row in rows} == groups
    assert all("figure" in row or row["results"]["ropewalk"]["error"] > 0 for row in rows)
    page = (tmp_path / "tables.md").read_text()
    assert all(f"### {targets.GROUPS[group].title}" in page for group in groups)


def test_the_sweep_follows_its_seed_and_is_right_at_tiny_sizes(tmp_path):
    rows, output = dry_run(tmp_path, "--sweep", "30", "--seed", "7")
    assert [row["name"] for row in rows] == [name for name, _ in sweep.problems(7, 40)][:30]
    assert {row["name"].split()[1] for row in rows} == set(sweep.KINDS)
    assert all(row["results"]["ropewalk"]["error"] > 0 for row in rows)
    assert output.partition("The worst rows:")[2].count("\nsweep 7.") == 10
    assert list(dict(sweep.problems(7, 5)).values()) != list(dict(sweep.problems(8, 5)).values())


def test_the_sweeps_worst_rows_are_the_wrong_and_then_the_slowest():
    rows = [row("sweep", {"ropewalk": float(us), "fa3": 9.0}, f"{us} us") for us in range(1, 13)]
    rows.append(row("sweep", {"ropewalk": 99.0, "fa3": "failed"}, "no peer"))
    rows.append(row("sweep", {"ropewalk": "wrong", "fa3": 9.0}, "wrong"))
    worst = [row["name"] for row in targets.worst_of_sweep(rows)]
    assert worst == ["wrong", *(f"{us} us" for us in range(12, 3, -1))]


@pytest.mark.parametrize(
    ("problem", "on_hopper", "elsewhere"),
    [
        (Attention(LLAMA, (512,), (512,), "ragged"), {"fa3", "fa4", "fa4/packed"}, {"fa2"}),
        (Attention(LLAMA, (5, 9), (5, 9), "ragged"), {"fa3"}, set()),
        (Attention(LLAMA, (16,), (4096,)), {"fa3", "fa3/32 splits"}, {"fa2"}),
        (
            Attention(Heads(128, 1, 576), (1,) * 64, (99,) * 64, "mla", page_size=64),
            {"fa3", "flashmla"},
            set(),
        ),
    ],
)
def test_peers_get_only_the_problems_they_serve(problem, on_hopper, elsewhere):
    assert set(contenders.flash_attention(problem, on_hopper=True)) == on_hopper
    assert set(contenders.flash_attention(problem, on_hopper=False)) == elsewhere


@pytest.mark.parametrize("feature", [{"tree": True}, {"soft_cap": 1.0}])
def test_the_check_tells_a_feature_from_plain_attention(feature):
    x = Inputs(Attention(LLAMA, (7,), (20,), **feature), CPU)
    with_feature = ours.attention(x)
    x.problem = Attention(LLAMA, (7,), (20,))
    builders = {"ropewalk": lambda: with_feature, "baseline": lambda: ours.attention(x)}
    results = timing.measure(builders, LLAMA.dtype, CPU)
    assert [result["status"] for result in results.values()] == ["ok", "wrong"]


def test_one_fault_costs_a_row_and_two_cost_the_group():
    faults = [
        {"group": "mla", "row": name, "contender": contender, "reason": "a fault"}
        for name, contender in (("a", "fa3"), ("a", "flashmla"), ("b", "flashmla"))
    ]
    assert set(command_line.faulted(Row("mla", "a"), faults)) == {"fa3", "flashmla"}
    assert set(command_line.faulted(Row("mla", "c"), faults)) == {"flashmla"}
    assert not command_line.faulted(Row("decode", "a"), faults)


def test_listing_needs_no_gpu_and_a_bad_pattern_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--list", "--rows", "^mla 1 .*128"])
    assert command_line.main() == 0
    assert capsys.readouterr().out == "mla 1 x 4k, 128 heads\nmla 1 x 32k, 128 heads\n"
    monkeypatch.setattr(sys, "argv", ["benchmark", "--list", "--rows", "("])
    with pytest.raises(SystemExit):
        command_line.main()
    assert "no regular expression" in capsys.readouterr().err


def test_bad_contenders_are_named_and_the_others_are_timed():
    x = Inputs(Attention(LLAMA, (1, 1), (40, 70)), CPU)
    right = ours.attention(x)

    def drops_a_key(i):
        x.last_page_len[1] -= 1
        right.run(i)
        x.last_page_len[1] += 1

    def raises(error):
        raise error

    builders = {
        "absent": lambda: raises(timing.AbsentError("not installed")),
        "raises": lambda: x.kernel(lambda _: raises(ValueError("no such shape"))),
        "ropewalk": lambda: right,
        "writes nothing": lambda: x.kernel(lambda _: None),
        "drops a key": lambda: x.kernel(drops_a_key),
    }
    results = timing.measure(builders, LLAMA.dtype, CPU)
    statuses = [results[name]["status"] for name in builders]
    assert statuses == ["absent", "failed", "ok", "wrong", "wrong"]
    assert results["raises"]["reason"] == "ValueError: no such shape"
    assert 0 < results["ropewalk"]["us"] < math.inf


@pytest.mark.parametrize(
    ("group", "times", "verdicts"),
    [
        (
            "decode",
            {"floor/2": 101.0, "floor/4": 100.0, "fa3/a": 120.0, "fa3/b": 103.0},
            ["0.995 met", "0.99 short"],
        ),
        ("decode", {"floor/2": 99.0, "fa3": "absent"}, ["1.005 short", "-"]),
        ("prefill", {"fa3": 130.0, "fa4": 100.0, "cudnn": 108.0}, ["0.96 short"]),
        ("prefill", {"fa3": 110.0, "cudnn": 130.0}, ["1.06 met"]),
        ("prefill", {"fa3": "skipped", "cudnn": 130.0}, ["1.25 met so far"]),
        ("prefill", {"fa3": "wrong", "cudnn": 130.0}, ["1.25 met so far"]),
        ("cache", {"baseline": 95.0}, ["+9.0 short"]),
        ("mixed", {"baseline": 90.0}, ["1.16 met"]),
        ("fork", {"baseline": 400.0}, ["3.85 short"]),
    ],
)
def test_verdicts_use_the_fastest_right_peer(group, times, verdicts):
    measured = row(group, {"ropewalk": 104.0, **times})
    assert [target.verdict(measured) for target in targets.GROUPS[group].targets] == verdicts


def test_a_wrong_result_gets_no_time_and_no_verdict():
    text = tables.markdown([], [row("mla", {"ropewalk": "wrong", "fa3/32 splits": 111.0})])
    assert "| 1 x 1k | wrong | 111.0 (32 splits) | - |" in text


def test_tables_replace_only_their_part_of_a_page(tmp_path):
    first = [row("fp8", {"ropewalk": 200.0, "baseline": 300.0}), row("tree", {"ropewalk": 33.0})]
    second = [row("fp8", {"ropewalk": 170.0, "baseline": 340.0})]
    runs = [write_run(tmp_path / "1.json", first), write_run(tmp_path / "2.json", second)]
    page = tmp_path / "page.md"
    page.write_text(f"before\n{render.BEGIN}\nstale\n{render.END}\nafter\n")
    render.render(runs, page, None)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n")
    assert "2.00 met" in text and "33.0" in text
    assert "stale" not in text and "short" not in text

    page.write_text("prose")
    with pytest.raises(ValueError, match="no place for the tables"):
        render.render(runs, page, None)
    assert page.read_text() == "prose"
    with pytest.raises(ValueError, match="different devices: H100, H200"):
        render.render([runs[0], write_run(tmp_path / "3.json", second, "H200")], None, None)


def test_the_chart_names_the_contenders_that_ran(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [
        row("decode", {"ropewalk": 5.0, "floor/2": 3.0, "tvm": "absent"}),
        row("prefill", {"ropewalk": 10.0, "cudnn": 13.0}, "1 x 512"),
    ]
    render.render([write_run(tmp_path / "run.json", rows)], tmp_path / "t.md", tmp_path / "c.svg")
    chart = (tmp_path / "c.svg").read_text()
    assert "Read floor" in chart and "cuDNN" in chart and "TVM stock" not in chart
