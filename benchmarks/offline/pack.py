"""Pack what a GPU host without network needs to run ropewalk's tests and benchmark.

The host brings Python, PyTorch, NumPy and ml_dtypes. There, run `source BUNDLE/activate`.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from ..gpu import peer_builds

# The compiler is nearly all of TVM's wheel, and a host only runs what was compiled elsewhere.
TVM_LEFT_OUT = ("tvm/lib/libtvm_compiler.so", "tvm/3rdparty/", "tvm/src/", "tvm/web/")


def copy_files(root: Path, files: Iterable[Path], stage: Path) -> None:
    for file in files:
        (stage / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(root / file, stage / file)


def write_archive(stage: Path, archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    partial = archive.with_name("partial")
    subprocess.run(["tar", "-C", stage, "-c", "-I", "xz -1", "-f", partial, "."], check=True)
    partial.replace(archive)
    print(f"{archive.stat().st_size / 2**20:5.1f} MiB  {archive}")


def stage_tvm(stage: Path) -> None:
    tvm = importlib.metadata.distribution("apache-tvm")
    files = [
        Path(file)
        for file in tvm.files or ()
        if not str(file).startswith((*TVM_LEFT_OUT, "..")) and file.suffix != ".pyc"
    ]
    copy_files(Path(str(tvm.locate_file(""))), files, stage)


def stage_ffi(stage: Path, python: str) -> None:
    """tvm-ffi has an extension module, so the host needs the wheel for its own Python."""
    requirement = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (28, 27, 24, 17)]
    flags = ["-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", *flags, "-d", folder, requirement]
        subprocess.run(download, check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(stage)


def pack_runtime(bundle: Path, python: str) -> None:
    peers = peer_builds.default_folder()
    peer_builds.build_all(peers)
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        stage_tvm(stage)
        stage_ffi(stage, python)
        shutil.copytree(peers, stage / "benchmark-peers")
        write_archive(stage, bundle / "runtime.tar.xz")
    shutil.copy(Path(__file__).with_name("activate"), bundle)


def flashinfer_files(root: Path) -> Iterable[Path]:
    """FlashInfer's Python, and the sources that it reads even for a module already built."""
    package = root / "flashinfer"
    yield from root.glob("_flashinfer*.py")
    yield from root.glob("flashinfer_python-*.dist-info/METADATA")
    yield from (package / "data").glob("*.py")
    for pattern in ("batch_*", "*.jinja"):
        yield from (file for file in (package / "data/csrc").glob(pattern) if file.is_file())
    for file in package.rglob("*"):
        wanted = file.suffix in (".py", ".json", ".jinja") and file.stat().st_size < 1200 << 10
        if wanted and not file.is_relative_to(package / "data"):
            yield file


def pack_flashinfer(bundle: Path, modules: Path) -> None:
    root = Path(str(importlib.metadata.distribution("flashinfer-python").locate_file("")))
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        copy_files(root, (file.relative_to(root) for file in flashinfer_files(root)), stage)
        shutil.copytree(modules, stage / "flashinfer/data/aot")
        write_archive(stage, bundle / "flashinfer" / "package.tar.xz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="the folder to write")
    parser.add_argument("--python", default="3.12", help="the host's Python (default: %(default)s)")
    parser.add_argument(
        "--flashinfer",
        type=Path,
        metavar="MODULES",
        help="write only BUNDLE/flashinfer, with the modules that flashinfer_kernels built",
    )
    args = parser.parse_args()
    if args.flashinfer is None:
        pack_runtime(args.bundle, args.python)
    elif args.flashinfer.is_dir():
        pack_flashinfer(args.bundle, args.flashinfer)
    else:
        parser.error(f"--flashinfer: {args.flashinfer} is not a folder")


if __name__ == "__main__":
    main()
