"""A compiler and an engine that have never heard of ropewalk, calling as MLC-LLM's do."""

import logging

import numpy as np
import pytest
import tvm

import checkpoints
import reference
import ropewalk
import stock_models
from ropewalk import _library

pytestmark = pytest.mark.compiler

ENGINE = """
import sys
import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine
from tvm_ffi import Shape

machine = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
cache = machine["create_tir_paged_kv_cache"](*(Shape([size]) for size in (1, 64, 32, 16, 0)))
qkv, out = tvm.runtime.tensor(np.load(sys.argv[2])), tvm.runtime.empty((9, 4, 16), "float32")
for name, *arguments in [
    ("kv_state_add_sequence", 0),
    ("kv_state_begin_forward", Shape([0]), Shape([9])),
    ("attention_kv_cache_attention_with_fused_qkv", 0, 0.25, qkv, out),
    ("kv_state_end_forward",),
]:
    tvm.get_global_func("vm.builtin." + name)(cache, *arguments)
assert "ropewalk" not in sys.modules
np.save(sys.argv[3], out.numpy())
"""


@pytest.fixture
def executable(caplog):
    with caplog.at_level(logging.INFO, "ropewalk"), ropewalk.relax.use():
        result = tvm.compile(stock_models.with_cache_creation(tvm.IRModule()), "llvm")
    assert "TIRPagedKVCache" in caplog.text
    return result


def run_engine(folder, **environment):
    qkv = np.random.default_rng(0).standard_normal((9, 8, 16), np.float32)
    np.save(folder / "qkv.npy", qkv)
    files = (folder / name for name in ("model.so", "qkv.npy", "out.npy"))
    environment |= {"TVM_DEVICE_BACKEND_AUTOLOAD": "0", "TVM_USE_RUNTIME_LIB": "1"}
    checkpoints.run_python("-c", ENGINE, *files, **environment)
    q, k = (reference.rope(x, np.arange(9)) for x in (qkv[:, :4], qkv[:, 4:6]))
    expected = reference.attention(q, k, qkv[:, 6:], causal=True).out
    np.testing.assert_allclose(np.load(folder / "out.npy"), expected, atol=2e-5)


def test_a_linked_model_brings_the_kernels_along(executable, tmp_path):
    library = _library.path()
    options = ["-Wl,--no-as-needed", str(library), f"-Wl,-rpath,{library.parent}"]
    executable.export_library(str(tmp_path / "model.so"), options=options)
    run_engine(tmp_path)


def test_a_plain_model_needs_the_preload(executable, tmp_path):
    executable.export_library(str(tmp_path / "model.so"))
    run_engine(tmp_path, LD_PRELOAD=str(_library.path()))
    with pytest.raises(AssertionError, match=r"ropewalk\.create_paged_kv_cache"):
        run_engine(tmp_path)
