"""TVM's generated loops on ropewalk's threads."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.compiler

# Two functions, since each brings a copy of the LLVM code.
PROGRAM = """
import pathlib, sys
import numpy as np, tvm
from tvm import te
from ropewalk.relax._thread_pool import share_thread_pool

def scale(name, factor):
    x = te.placeholder((te.var("rows", "int64"), 8), "float32")
    y = te.compute(x.shape, lambda i, j: x[i, j] * factor, name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]).with_attr("global_symbol", name))
    schedule.parallel(schedule.get_loops(schedule.get_sblock("y"))[0])
    return schedule.mod["main"]

def threads():
    return [task.read_text().strip() for task in pathlib.Path("/proc/self/task").glob("*/comm")]

module = tvm.IRModule({"twice": scale("twice", 2), "thrice": scale("thrice", 3)})
built = tvm.compile(share_thread_pool()(module), "llvm")
built.export_library(sys.argv[1])
before = len(threads())
for library in (tvm.runtime.load_module(sys.argv[1]), built.jit()):
    for name, factor, rows in [("twice", 2, 1), ("thrice", 3, 0), ("thrice", 3, 100_003)]:
        x = np.arange(8.0 * rows, dtype=np.float32).reshape(rows, 8)
        y = tvm.runtime.tensor(np.zeros_like(x))
        library[name](tvm.runtime.tensor(x), y)
        assert (y.numpy() == x * factor).all()
assert len(threads()) == before + 2 and "ropewalk" in threads(), threads()
"""


def test_parallel_loops_start_only_our_threads(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "loops.so"],
        env=os.environ | {"ROPEWALK_NUM_THREADS": "3", "TVM_NUM_THREADS": "6"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
