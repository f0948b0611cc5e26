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

# The compiler is nearly all of TVM's wheel, and only the tests that compile a model need it.
TVM_COMPILER = "tvm/lib/libtvm_compiler.so"
TVM_LEFT_OUT = (TVM_COMPILER, "tvm/3rdparty/", "tvm/src/", "tvm/web/")


def copy_files(root: Path, files: Iterable[Path], stage: Path) -> None:
    for file in files:
        (stage / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(root / file, stage / file)


def write_archive(stage: Path, archive: Path, options: str) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    partial = archive.with_name("partial")
    subprocess.run(["tar", "-C", stage, "-cI", f"xz {options}", "-f", partial, "."], check=True)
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
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        stage_tvm(stage)
        stage_ffi(stage, python)
        write_archive(stage, bundle / "runtime.tar.xz", "-1")


def pack_compiler(bundle: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(
            str(importlib.metadata.distribution("apache-tvm").locate_file(TVM_COMPILER)), folder
        )
        # In blocks, so that the host unpacks it on all its cores.
        write_archive(Path(folder), bundle / "compiler.tar.xz", "-T0 --x86 --lzma2")


def pack_peers(bundle: Path) -> None:
    peers = peer_builds.default_folder()
    peer_builds.build_all(peers)
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(shutil.copytree(peers, Path(folder, "peers")))
        subprocess.run(["strip", "--strip-unneeded", *stage.glob("*.so")], check=True)
        write_archive(stage, bundle / "peers.tar.xz", "-9")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="the folder to write")
    parser.add_argument("--python", default="3.12", help="the host's Python (default: %(default)s)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--peers", action="store_true", help="pack the peers, not the runtime")
    instead.add_argument("--compiler", action="store_true", help="pack TVM's compiler instead")
    args = parser.parse_args()
    if args.peers:
        pack_peers(args.bundle)
    elif args.compiler:
        pack_compiler(args.bundle)
    else:
        pack_runtime(args.bundle, args.python)
    shutil.copy(Path(__file__).with_name("activate"), args.bundle)


if __name__ == "__main__":
    main()
