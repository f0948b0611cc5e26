"""What MODEL names, a checkpoint or a compiled folder, on its way to becoming a `Model`."""

import json
from collections.abc import Callable
from pathlib import Path

from ropewalk._models.artifact import (
    Artifact,
    Manifest,
    is_artifact,
    locked_destination,
    write_artifact,
)
from ropewalk._models.chat import read_template
from ropewalk._models.checkpoint import Checkpoint
from ropewalk._models.compile_cache import compiled_library
from ropewalk._models.devices import native_arch
from ropewalk._models.errors import UserError
from ropewalk._models.model import Model
from ropewalk._models.target import default_dtype
from ropewalk._models.tokenizer_files import read_tokenizer
from ropewalk._models.tokenizer_settings import TOKENIZER, TOKENIZER_CONFIG, TokenizerSettings

Report = Callable[[str], None]


class CheckpointSource:
    def __init__(
        self, folder: Path, device: str, dtype: str | None = None, arch: str | None = None
    ) -> None:
        checkpoint = self._checkpoint = Checkpoint(folder)
        target = self._target = checkpoint.target(
            device, arch or native_arch(device), dtype or default_dtype(device)
        )
        self.manifest = Manifest(
            device=target.device,
            arch=target.arch,
            dtype=target.dtype,
            vocab_size=checkpoint.config.vocab_size,
            context_length=checkpoint.config.context_length,
            eos_token_ids=checkpoint.eos_token_ids,
        )

    def load(self, report: Report) -> Model:
        with compiled_library(self._checkpoint.config, self._target, report) as library:
            return Model(self.manifest, library, self._checkpoint.parameters(self._target))

    def export(self, folder: Path, report: Report) -> None:
        checkpoint = self._checkpoint
        settings = TokenizerSettings(checkpoint.folder)
        template = read_template(checkpoint.folder, settings)
        kept = settings.beyond_tokenizer_json() | ({"chat_template": template} if template else {})
        texts = {
            TOKENIZER: read_tokenizer(checkpoint.folder).to_str(),
            TOKENIZER_CONFIG: json.dumps(kept),
        }
        with (
            locked_destination(folder),
            compiled_library(checkpoint.config, self._target, report) as library,
        ):
            parameters = checkpoint.parameters(self._target)
            write_artifact(folder, self.manifest, library, parameters, texts)


class ArtifactSource:
    def __init__(self, folder: Path, device: str | None = None, dtype: str | None = None) -> None:
        self._artifact = Artifact(folder)
        manifest = self.manifest = self._artifact.manifest
        for flag, asked, actual in (
            ("--device", device, manifest.device),
            ("--dtype", dtype, manifest.dtype),
        ):
            if asked not in (None, actual):
                raise UserError(f"{folder} was compiled with {flag} {actual}, not {asked}")
        if manifest.device == "cuda":
            # The library has PTX beside its machine code, so a later GPU can run it.
            present = native_arch("cuda")
            if (len(present), present) < (len(manifest.arch), manifest.arch):
                raise UserError(
                    f"{folder} is for {manifest.arch}, and this GPU is {present}; "
                    f"compile it again with --arch {present}"
                )

    def load(self, report: Report) -> Model:
        return Model(self.manifest, self._artifact.library, self._artifact.parameters())


def open_source(
    folder: Path, device: str | None, dtype: str | None
) -> ArtifactSource | CheckpointSource:
    if is_artifact(folder):
        return ArtifactSource(folder, device, dtype)
    return CheckpointSource(folder, device or "cpu", dtype)
