"""Compile each decoder once. An entry is one library, named by what it is and by its digest."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm

from ropewalk._models.config import DecoderConfig
from ropewalk._models.errors import UserError, read_bytes
from ropewalk._models.target import Target


def digest(path: Path) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()


def has_compiler() -> bool:
    return not tvm.base._RUNTIME_ONLY


def cache_folder() -> Path:
    if chosen := os.environ.get("ROPEWALK_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ropewalk"


@contextmanager
def compiled_library(
    config: DecoderConfig, target: Target, report: Callable[[str], None]
) -> Iterator[Path]:
    """Give the library's path, which holds until the block ends."""
    key = _key(config, target)
    for entry in cache_folder().glob(f"{key}-*.so"):
        if _is_whole(entry):
            yield entry
            return
    if not has_compiler():
        raise UserError(
            "this TVM has no compiler; run `ropewalk compile MODEL -o DIR` where there is one, "
            "and generate from DIR here"
        )
    from ropewalk._models.compiler.build import build_library

    with tempfile.TemporaryDirectory(prefix="ropewalk-") as scratch:
        library = Path(scratch, "model.so")
        start = time.perf_counter()
        report(f"Compiling {config.family} for {target.device} ({target.arch}, {target.dtype})")
        build_library(config, target, library, lambda stage: report(f"  {stage}"))
        report(f"Compiled in {time.perf_counter() - start:.1f} s")
        try:
            _store(library, key)
        except OSError as error:
            report(f"Cannot keep the compiled model in {cache_folder()}: {error.strerror}")
        yield library


def _is_whole(entry: Path) -> bool:
    """Loading a damaged library can crash the process."""
    try:
        return entry.stem.endswith(f"-{digest(entry)}")
    except UserError:  # It cannot be read.
        return False


def _key(config: DecoderConfig, target: Target) -> str:
    key = hashlib.sha256(repr((config, target, tvm.__version__)).encode())
    models = Path(__file__).parent
    for source in sorted([*models.rglob("*.py"), *models.parent.glob("relax/*.py")]):
        key.update(source.read_bytes())
    return f"{config.family}-{key.hexdigest()[:24]}"


def _store(library: Path, key: str) -> None:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        staged = shutil.copy(library, scratch)
        os.replace(staged, folder / f"{key}-{digest(library)}.so")
