"""The folder that `ropewalk compile` writes. docs/models.md describes the format."""

import fcntl
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from ropewalk._models.compile_cache import digest
from ropewalk._models.errors import UserError, read_json_object
from ropewalk._models.parameters import Array, numpy_dtype
from ropewalk._models.settings import Settings
from ropewalk._models.target import DTYPES, missing_cpu_features

FORMAT_VERSION = 1
MANIFEST = "ropewalk-model.json"
LIBRARY = "model.so"
WEIGHT_INDEX = "tensor-cache.json"

_SHARD_BYTES = 256 << 20  # TVM's own loader holds a whole shard in host memory.
_STAGING_PREFIX = ".ropewalk-partial-"


@dataclass(frozen=True)
class Manifest:
    device: str
    arch: str
    dtype: str
    vocab_size: int
    context_length: int
    eos_token_ids: tuple[int, ...]


def is_artifact(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (
        (folder / LIBRARY).exists() and not (folder / "config.json").exists()
    )


def check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} exists and is not a folder")
    names = os.listdir(folder) if folder.exists() else []
    if names and not any(name == MANIFEST or name.startswith(_STAGING_PREFIX) for name in names):
        raise UserError(f"{folder} is not empty and holds no compiled model; choose another folder")


@contextmanager
def locked_destination(folder: Path) -> Iterator[None]:
    """Keeps other processes from compiling into `folder`. A failure leaves no new folder behind."""
    check_destination(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another `ropewalk compile` is writing {folder}; wait, or choose another folder"
            ) from None
        try:
            yield
        except BaseException:
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            raise


def write_artifact(
    folder: Path,
    manifest: Manifest,
    library: Path,
    parameters: Iterable[tuple[str, Array]],
    texts: dict[str, str],
) -> None:
    """An earlier model in the locked `folder` stays whole until the new one's files are written."""
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as scratch:
        staging = Path(scratch)
        shutil.copyfile(library, staging / LIBRARY)
        for name, text in texts.items():
            (staging / name).write_text(text, "utf-8")
        record = {
            "format_version": FORMAT_VERSION,
            **asdict(manifest),
            "machine": platform.machine(),
            "tvm_version": tvm.__version__,
            "library_sha256": digest(library),
            "parameters": _write_weights(staging, parameters),
        }
        (staging / MANIFEST).write_text(json.dumps(record, indent=1) + "\n")
        for stale in [folder / MANIFEST, *folder.glob("weights-[0-9][0-9][0-9][0-9].bin")]:
            stale.unlink(missing_ok=True)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(folder / path.name)
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):  # Of a run that was killed.
        shutil.rmtree(leftover, ignore_errors=True)


def _write_weights(folder: Path, parameters: Iterable[tuple[str, Array]]) -> list[str]:
    """Write TVM's tensor cache, which its runtime can load with no code of ours."""
    shards: list[dict[str, Any]] = []
    names = []
    for name, values in parameters:
        if not shards or shards[-1]["nbytes"] + values.nbytes > _SHARD_BYTES:
            path = f"weights-{len(shards):04}.bin"
            shards.append({"dataPath": path, "format": "raw-shard", "nbytes": 0, "records": []})
        shard = shards[-1]
        with open(folder / shard["dataPath"], "ab") as file:
            file.write(values.view(np.uint8).data)
        shard["records"].append(
            {
                "name": name,
                "shape": values.shape,
                "dtype": values.dtype.name,
                "format": "raw",
                "nbytes": values.nbytes,
                "byteOffset": shard["nbytes"],
            }
        )
        shard["nbytes"] += values.nbytes
        names.append(name)
    (folder / WEIGHT_INDEX).write_text(json.dumps({"records": shards}))
    return names


class Artifact:
    """Opening one checks that it is whole, and that this machine can run its host code."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.library = folder / LIBRARY
        record = Settings(read_json_object(folder / MANIFEST), str(folder / MANIFEST))
        version = record.size("format_version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {version}, newer than this ropewalk reads "
                f"({FORMAT_VERSION}); upgrade ropewalk, or compile the model again"
            )
        for key in ("device", "arch", "dtype", "machine", "tvm_version", "library_sha256"):
            if not isinstance(record.get(key), str):
                raise record.error(f"{key} is missing")
        self.manifest = Manifest(
            device=record.choice("device", ("cpu", "cuda"), ""),
            arch=record.get("arch"),
            dtype=record.choice("dtype", DTYPES, ""),
            vocab_size=record.size("vocab_size"),
            context_length=record.size("context_length"),
            eos_token_ids=record.token_ids("eos_token_ids"),
        )
        self._check_host(record.get("machine"), record.get("tvm_version"))
        if digest(self.library) != record.get("library_sha256"):
            raise UserError(f"{self.library} is truncated or damaged")
        if not isinstance(names := record.get("parameters"), list):
            raise record.error("parameters must be a list of names")
        try:
            self._tensors = self._map_weights(names)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{folder / WEIGHT_INDEX} is damaged or belongs to another model: {error!r}"
            ) from error

    def parameters(self) -> Iterator[tuple[str, Array]]:
        return iter(self._tensors)

    def _check_host(self, machine: str, tvm_version: str) -> None:
        if machine != platform.machine():
            raise UserError(f"{self.folder} is for {machine}, and this is {platform.machine()}")
        if tvm_version.split(".")[:2] != tvm.__version__.split(".")[:2]:
            raise UserError(
                f"{self.folder} was compiled with TVM {tvm_version}, and this is {tvm.__version__}"
            )
        if missing := missing_cpu_features(self.manifest.arch):
            raise UserError(
                f"{self.folder} is for {self.manifest.arch}, and this CPU lacks "
                f"{', '.join(missing)}; compile it again with a lower --arch"
            )

    def _map_weights(self, names: list[str]) -> list[tuple[str, Array]]:
        tensors = {}
        for shard in read_json_object(self.folder / WEIGHT_INDEX)["records"]:
            if not shard["records"]:
                continue
            path = self.folder / shard["dataPath"]
            if not path.exists():
                raise UserError(f"{path} is missing")
            if (size := path.stat().st_size) != shard["nbytes"]:
                raise UserError(f"{path} is truncated: {size} bytes instead of {shard['nbytes']}")
            data = np.memmap(path, np.uint8, "r")
            for item in shard["records"]:
                raw = data[item["byteOffset"] : item["byteOffset"] + item["nbytes"]]
                tensors[item["name"]] = raw.view(numpy_dtype(item["dtype"])).reshape(item["shape"])
        if unused := tensors.keys() - names:
            raise ValueError(f"the model takes no {min(unused)}")
        return [(name, tensors[name]) for name in names]
