"""Every program in examples/, and the whole-model benchmark."""

import importlib.metadata
import json
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi

import checkpoints
import reference
from ropewalk import _library
from ropewalk._cli import main

pytestmark = pytest.mark.compiler

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, compile_cache):
    folder = tmp_path_factory.mktemp("gpt2")
    assert main(["compile", str(checkpoints.real("openai-community/gpt2")), "-o", str(folder)]) == 0
    return folder


def rotated_attention(q, k, v, **options):
    q, k = (reference.rope(x, np.arange(len(x))) for x in (q, k))
    return reference.attention(q, k, v, causal=True, **options).out


def test_relax_model():
    example = runpy.run_path(str(EXAMPLES / "relax_model.py"))
    weights, x = example["sample"]()
    expected = x.astype(np.float64)
    for layer, weight in enumerate(weights):
        q, k, v = np.split((expected @ weight.T).reshape(len(x), 8, 16), [4, 6], axis=1)
        expected = expected + rotated_attention(q, k, v, sm_scale=0.25 / (layer + 1)).reshape(
            x.shape
        )
    np.testing.assert_allclose(example["run"](example["build"](), weights, x), expected, atol=2e-5)


def test_speculative_tree_gives_the_greedy_tokens(gpt2):
    output = checkpoints.run_python(EXAMPLES / "speculative_tree.py", gpt2, "A ropewalk is").stdout
    steps = re.search(r"The same 64 tokens as greedy decoding, in (\d+) steps", output)[1]
    assert int(steps) < 64


def test_two_disco_workers_equal_one(tmp_path):
    script = (
        "import runpy, sys, numpy; example = runpy.run_path(sys.argv[1]); x = example['sample']();"
        "numpy.savez(sys.argv[2], *x, *(example['attend'](workers, *x) for workers in (1, 2)))"
    )
    installed = importlib.metadata.entry_points(group="tvm.backends", name="ropewalk")
    preload = {} if installed else {"LD_PRELOAD": str(_library.path())}
    files = (EXAMPLES / "disco_workers.py", tmp_path / "result.npz")
    checkpoints.run_python("-c", script, *files, **preload)
    q, k, v, one, two = np.load(tmp_path / "result.npz").values()
    np.testing.assert_array_equal(two, one)
    np.testing.assert_allclose(two, rotated_attention(q, k, v), atol=2e-5)


def test_cpp_program(gpt2, tmp_path):
    prefixes = [_library.path().parent / "cmake"]
    prefixes += [Path(package.__file__).parent for package in (tvm, tvm_ffi)]
    build, search = tmp_path / "build", f"-DCMAKE_PREFIX_PATH={';'.join(map(str, prefixes))}"
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", build, search], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    assert "python" not in " ".join(
        line.split()[0]
        for line in subprocess.check_output(["ldd", build / "generate"], text=True).splitlines()
    )

    prompt = [32, 17182, 11152, 318]
    command = [build / "generate", gpt2, "16", *map(str, prompt)]
    output = subprocess.check_output(command, text=True, env={})
    model = checkpoints.reference_model(checkpoints.real("openai-community/gpt2"))
    assert list(map(int, output.split())) == checkpoints.reference_greedy(model, prompt, 16)


@pytest.mark.parametrize(
    "name", ["qwen2-yarn", "qwen3", "gemma3", "command-r-plus", "gpt2-inverse-layer"]
)
def test_whole_model_benchmark_agrees_with_its_pytorch_baseline(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.whole_model import main

    folder, results = str(tmp_path), tmp_path / "results.json"
    model = str(checkpoints.save_seeded(name, tmp_path / name))
    contenders = ["ropewalk", "tvm"] if name.startswith("gpt2") else ["ropewalk"]
    main(["compile", folder, "--models", model, "--contenders", *contenders])
    floor = ("--read-rate", "1e10", "--flops", "1e11")
    main(["run", folder, "--out", str(results), "--seconds", "0", "--rows", "3x40", "30", *floor])
    rows = json.loads(results.read_text())
    assert [row["agree"] for row in rows] == [True, True]
    assert rows[0]["ms"].keys() == {"floor", "pytorch", *contenders}
    main(["report", str(results), "--chart", str(tmp_path / "chart.svg")])
    assert "decode 3 x 40" in (tmp_path / "chart.svg").read_text()
