"""Find the folder that MODEL names, downloading it from the Hugging Face Hub if need be."""

import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path

from ropewalk._models.chat import CHAT_FILES, has_chat_template
from ropewalk._models.checkpoint import (
    ADAPTER_CONFIG,
    INDEX_FILE,
    SINGLE_FILE,
    unmerged_adapter,
    weight_files,
)
from ropewalk._models.config import read_config
from ropewalk._models.errors import UserError, import_extra
from ropewalk._models.tokenizer_files import GPT2_FILES, has_tokenizer
from ropewalk._models.tokenizer_settings import SETTINGS_FILES, TOKENIZER

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = ["config.json", "generation_config.json", INDEX_FILE, TOKENIZER]


def find_model(name: str, report: Callable[[str], None], chat: bool = False) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name and path.exists():
        raise UserError(f"{name} is a file; name the folder that holds the model")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"{name!r} is neither a folder nor a Hugging Face model name")
    import_extra("huggingface_hub")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():  # snapshot_download would draw its bar into a log too
        import_extra("huggingface_hub.utils").disable_progress_bars()
    try:
        folder = _finished_download(name)
        # Earlier releases did not download the template.
        if folder and (not chat or has_chat_template(folder)):
            return folder
        return _download(name, report)
    except UserError:
        raise
    except Exception as error:  # Which HTTP library raises depends on the hub's version.
        raise UserError(_explain(name, error)) from error


def _finished_download(name: str) -> Path | None:
    """A model that was downloaded before needs no network."""
    download = import_extra("huggingface_hub").snapshot_download
    try:
        folder = Path(download(name, allow_patterns=_SMALL_FILES, local_files_only=True))
        needed = [folder / "config.json", *weight_files(folder)]
    except (FileNotFoundError, UserError):
        return None
    return folder if has_tokenizer(folder) and all(path.exists() for path in needed) else None


def _download(name: str, report: Callable[[str], None]) -> Path:
    """In two stages, so that a model which cannot run is refused before its weights come."""
    hub = import_extra("huggingface_hub")
    # Asked first, since snapshot_download answers a network failure with any unfinished copy.
    files = {file.rfilename for file in hub.model_info(name, timeout=10).siblings}
    has_weights = not files.isdisjoint([SINGLE_FILE, INDEX_FILE])
    if ADAPTER_CONFIG in files and not has_weights:
        raise UserError(unmerged_adapter(name))
    if "config.json" not in files:
        raise UserError(f"{name} is neither a folder nor a Hugging Face model with a config.json")
    small = _SMALL_FILES if TOKENIZER in files else [*_SMALL_FILES, *GPT2_FILES]
    patterns = [*small, *SETTINGS_FILES, *CHAT_FILES, ADAPTER_CONFIG]
    folder = Path(hub.snapshot_download(name, allow_patterns=patterns))
    read_config(folder / "config.json")
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no {TOKENIZER}")
    if not has_weights:
        raise UserError(f"{name} has no weights in safetensors format")
    weights = [SINGLE_FILE] if SINGLE_FILE in files else [p.name for p in weight_files(folder)]
    if not all((folder / file).exists() for file in weights):
        report(f"Downloading the weights of {name}")
    return Path(hub.snapshot_download(name, allow_patterns=weights, revision=folder.name))


def _explain(name: str, error: Exception) -> str:
    errors = import_extra("huggingface_hub.errors")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms, then run: hf auth login"
    if status == 404 or isinstance(
        error, errors.RepositoryNotFoundError | errors.HFValidationError
    ):
        return f"{name} is neither a folder nor a Hugging Face model"
    if status:
        return f"cannot download {name}: the server answers {status}; check the name and HF_TOKEN"
    if isinstance(error, OSError) and error.errno:  # such as a full disk
        return f"cannot download {name}: {error}"
    return (
        f"{name} is neither a folder nor a finished download, and Hugging Face cannot be reached: "
        f"check the network and HF_HUB_OFFLINE ({type(error).__name__})"
    )
