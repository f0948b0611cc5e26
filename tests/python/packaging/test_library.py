"""How the library is linked, loaded and found. Each test of loading has a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib import util
from pathlib import Path

import pytest

import ropewalk
from ropewalk import _library

ROOT = Path(__file__).parents[3]
TVM = Path(util.find_spec("tvm").origin).parent
TVM_FFI = Path(util.find_spec("tvm_ffi").origin).parent

# tvm_ffi imports PyTorch if it can, which takes seconds; this also shows that we do not need it.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"
ROTATE = """
import numpy as np, tvm_ffi
q = np.array([[[1, 0]]], np.float32)
rotate = tvm_ffi.get_global_func("ropewalk.apply_rope_pos_ids_inplace")
rotate(q, q.copy(), np.array([1]), None, False, 1.0, 1e4, None)
np.testing.assert_allclose(q.ravel(), [np.cos(1), np.sin(1)], atol=1e-6)
"""


def run_python(*parts, first_on_path=None, check=True, **settings):
    environment = {**os.environ, **settings}
    if first_on_path:
        paths = [str(first_on_path), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    code = WITHOUT_TORCH + "\n".join(map(textwrap.dedent, parts))
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert not check or result.returncode == 0, result.stderr
    return result


def output_of(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def site_without_compiler(site):
    # TVM looks for its libraries beside the real place of its top-level modules.
    (site / "tvm").mkdir()
    for entry in TVM.iterdir():
        if entry.name == "lib":
            skip = shutil.ignore_patterns("libtvm_compiler.so")
            shutil.copytree(entry, site / "tvm/lib", ignore=skip, copy_function=os.symlink)
        elif entry.name != "__pycache__":
            (shutil.copy if entry.is_file() else os.symlink)(entry, site / "tvm" / entry.name)
    return site


def test_links_only_tvm_ffi_and_the_system():
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", output_of("readelf", "-d", _library.path()))
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s"}
    others = {name for name in needed if name not in system and not name.startswith("ld-linux")}
    assert others == {"libtvm_ffi"}


def test_exports_no_symbol_of_ours_or_of_the_cuda_runtime():
    symbols = output_of("nm", "-D", "--defined-only", _library.path())
    assert not re.findall(r" (_ZN8ropewalk\w+|_*cuda\w+)", symbols)


def test_needs_no_cpp_symbol_that_differs_between_releases_of_tvm_ffi():
    symbols = output_of("nm", "-D", "--undefined-only", "--demangle", _library.path())
    assert re.findall(r" U (tvm::[\w:]+)", symbols) == ["tvm::ffi::json::Parse"]


def test_without_tvm_the_plain_functions_work_and_info_names_what_is_missing():
    script = f"""
    exec(open({str(ROOT / "tests/install/plain_functions.py")!r}).read())
    sys.modules["tvm"] = sys.modules["tokenizers"] = None
    from ropewalk._cli import main
    assert main(["info"]) == 0
    """
    missing = re.findall(r"^missing: +(\w+)", run_python(script).stdout, re.M)
    assert {"TVM", "tokenizers"} <= set(missing)


def test_importing_ropewalk_registers_the_kernels_and_leaves_tvm_and_the_driver_alone():
    run_python(
        "import ropewalk",
        ROTATE,
        "assert 'tvm' not in sys.modules",
        "assert 'libcuda.so' not in open('/proc/self/maps').read()",
    )


@pytest.mark.parametrize("runtime_only", ["0", "1"])
@pytest.mark.parametrize("imports", ["tvm", "ropewalk, tvm"])
def test_tvm_finds_the_kernels(site, imports, runtime_only):
    check = "assert tvm.get_global_func('ropewalk.decode')"
    run_python(
        f"import {imports}", check, ROTATE, first_on_path=site, TVM_USE_RUNTIME_LIB=runtime_only
    )


def test_works_without_the_compiler_library(site_without_compiler):
    script = """
    import tvm
    assert tvm._RUNTIME_ONLY and "libtvm_compiler" not in open("/proc/self/maps").read()
    assert tvm.get_global_func("ropewalk.decode")
    import ropewalk
    ropewalk.create_paged_kv_cache(
        num_layers=1, num_qo_heads=1, num_kv_heads=1, head_dim=8, device="cpu",
        max_batch_size=1, max_total_seq_len=16, prefill_chunk_size=16,
    )
    """
    run_python(script, ROTATE, first_on_path=site_without_compiler)


@pytest.mark.cuda
def test_gives_tvm_its_cuda_device_without_the_compiler():
    script = """
    import ropewalk, tvm
    ropewalk._library.load_tvm_cuda_runtime()
    assert tvm.cuda().exist
    """
    run_python(script, TVM_USE_RUNTIME_LIB="1")


def test_a_second_copy_of_the_library_is_harmless(tmp_path):
    copy = shutil.copy(_library.path(), tmp_path / "libsecond.so")
    run_python(f"import ctypes, ropewalk; ctypes.CDLL({str(copy)!r})", ROTATE)


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        (ROOT / "absent.so", "which is not a file"),
        (ROOT / "LICENSE", "cannot load ropewalk's library"),
        (TVM_FFI / "lib/libtvm_ffi.so", "is not ropewalk's library"),
    ],
    ids=["absent", "text", "another library"],
)
def test_a_wrong_library_path_is_named(file, complaint):
    last_line = run_python("import ropewalk", check=False, ROPEWALK_LIBRARY=str(file)).stderr
    last_line = last_line.splitlines()[-1]
    assert last_line.startswith("ImportError") and complaint in last_line
    assert file.name in last_line


def test_without_a_device_it_says_why_and_never_falls_back():
    script = """
    import json, numpy as np, ropewalk
    from raw_tensors import Memory, RawTensor
    pages = RawTensor("float32", [2, 1, 8], [8, 8, 1], "cuda", Memory(np.arange(64), "cpu"))
    try:
        ropewalk._library.function("copy_page")(pages.lend(), 0, 1, 1)
    except RuntimeError as error:
        assert pages.memory.changed().size == 0
        print(json.dumps([str(error), ropewalk._library.info()["cuda"]]))
    """
    result = run_python(
        script, first_on_path=ROOT / "tests/python/support", CUDA_VISIBLE_DEVICES=""
    )
    error, cuda = json.loads(result.stdout)
    assert error.startswith("ropewalk.copy_page: ")
    assert cuda["devices"] == [] and cuda["problem"]


def test_reports_the_package_version():
    declared = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert ropewalk._library.info()["version"] == declared


@pytest.mark.compiler
def test_the_pinned_tvm_ffi_lets_tvm_compile_an_fp16_matmul_for_sm_90():
    # Later releases of tvm-ffi crash the process here.
    script = """
    from unittest import mock
    import tvm
    from tvm import relax

    with mock.patch("inspect.getmodule", lambda *args: None):  # saves 20 s of stack walking
        import tvm.s_tir.tensor_intrin.cuda
    a, b = (relax.Var(name, relax.TensorType((128, 128), "float16")) for name in "ab")
    builder = relax.BlockBuilder()
    with builder.function("main", [a, b]):
        builder.emit_func_output(builder.emit(relax.op.matmul(a, b)))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    executable = tvm.compile(builder.get(), target=target)
    print(executable.mod.imports[0].imports[0].inspect_source("cuda"))
    """
    assert "mma_sync" in run_python(script).stdout


def test_a_cmake_project_links_the_package(tmp_path):
    output_of(
        "cmake",
        *("-S", ROOT / "tests/install/consumer", "-B", tmp_path),
        f"-Dropewalk_DIR={_library.path().parent / 'cmake/ropewalk'}",
        f"-DTVM_FFI_DIR={TVM_FFI}",
    )
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "consumer") == "found ropewalk.paged_attention\n"
