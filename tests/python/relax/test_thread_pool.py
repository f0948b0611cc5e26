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


AFFINITY = """
import os, pathlib, sys
sys.modules["torch"] = None
import numpy as np, ropewalk, tvm

def attend():
    x, indptr = np.ones((512, 8, 64), np.float32), np.array([0, 512])
    ropewalk.ragged_attention(x, x, x, indptr, indptr)
    tasks = pathlib.Path("/proc/self/task").iterdir()
    workers = [int(t.name) for t in tasks if (t / "comm").read_text() == "ropewalk\\n"]
    return [os.sched_getaffinity(worker) for worker in workers]

everywhere = os.sched_getaffinity(0)
tvm.runtime.num_threads()  # starts TVM's pool
assert os.sched_getaffinity(0) == everywhere
for allowed in ({max(everywhere)}, everywhere, {min(everywhere)}):
    os.sched_setaffinity(0, allowed)
    while len(masks := attend()) < 2:  # A worker names itself once it runs.
        pass
    assert masks == [allowed] * 2, masks
"""


def test_workers_follow_an_affinity_that_is_set_after_the_import():
    result = subprocess.run(
        [sys.executable, "-c", AFFINITY],
        env=os.environ | {"ROPEWALK_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
