"""Seeded outputs keep their bits, so that a change to the numerics is always a deliberate one.

After such a change, run this file with ROPEWALK_WRITE_DIGESTS=1 on each back end, and name the
change in CHANGELOG.md.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import digests
import ropewalk

FILE = Path(__file__).with_name("digests.json")
INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]


def assert_as_stored(computed):
    stored = json.loads(FILE.read_text())
    if os.environ.get("ROPEWALK_WRITE_DIGESTS") == "1":
        stored |= computed
        FILE.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
    [(back_end, values)] = computed.items()
    if back_end not in stored:
        pytest.skip(f"no digests are stored for {back_end}; ROPEWALK_WRITE_DIGESTS=1 adds them")
    changed = [name for name in values if stored[back_end].get(name) != values[name]]
    if changed:
        pytest.fail(f"missing or changed: {changed}\nDIGESTS {json.dumps(computed)}", False)


def compute_in_new_process(**environment):
    result = subprocess.run(
        [sys.executable, digests.__file__],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_this_back_end(device):
    assert_as_stored(digests.compute(device))


@pytest.mark.parametrize("name", INSTRUCTION_SETS[:-1])
def test_narrower_instruction_sets(name):
    in_use = ropewalk._library.info()["cpu"]["instruction_set"]
    if INSTRUCTION_SETS.index(name) >= INSTRUCTION_SETS.index(in_use):
        pytest.skip(f"the CPU kernels in use are {in_use}")
    assert_as_stored(compute_in_new_process(ROPEWALK_CPU_ISA=name))


@pytest.mark.parametrize("threads", ["1", "7"])
def test_any_thread_count(threads):
    assert compute_in_new_process(ROPEWALK_NUM_THREADS=threads) == digests.compute("cpu")
