"""The `device` fixture and the marks that every test module shares."""

import functools
import importlib
import os
import re
from importlib import metadata
from pathlib import Path

import pytest

pytest.register_assert_rewrite("arrays", "reference")

MARKS = {
    "cuda": "needs a GPU",
    "compiler": "needs TVM's compiler library",
    "sanitize": "a tiny case that is worth running under compute-sanitizer",
}


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@functools.cache
def has_gpu():
    # Asks PyTorch and not ropewalk, so that a library which misses the GPU fails, not skips.
    import torch

    return torch.cuda.is_available()


@functools.cache
def has_compiler():
    try:
        importlib.import_module("tvm.relax")
    except Exception:  # which one depends on how TVM was cut down
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_gpu():
        pytest.skip("no GPU that PyTorch can use")
    if item.get_closest_marker("compiler") and not has_compiler():
        pytest.skip("TVM's compiler library is absent")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """A bad access breaks CUDA for the whole process, so pytest-xdist is made to start another."""
    if item.get_closest_marker("cuda") and has_gpu() and "PYTEST_XDIST_WORKER" in os.environ:
        import torch

        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    """Keeps compiled models out of the user's cache, and shares them among the tests."""
    folder = tmp_path_factory.mktemp("compile-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROPEWALK_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture
def site(tmp_path):
    """A folder that declares our entry point, for checkouts that are not installed."""
    if not metadata.entry_points(group="tvm.backends", name="ropewalk"):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
        declared = re.search(r'"tvm.backends"\]\n(.*)', project)[1]
        info = tmp_path / "ropewalk-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: ropewalk\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[tvm.backends]\n" + declared.replace('"', ""))
    return tmp_path
