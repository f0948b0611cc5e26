"""Find the folder that MODEL names, downloading it from the Hugging Face Hub if need be."""

import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from ropewalk._models.checkpoint import INDEX_FILE, SINGLE_FILE, weight_files
from ropewalk._models.config import read_config
from ropewalk._models.errors import UserError, import_extra
from ropewalk._models.tokenizer_files import GPT2_FILES, GPT2_SETTINGS, TOKENIZER, has_tokenizer

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def find_model(name: str, report: Callable[[str], None]) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if name and path.exists():
        raise UserError(f"{name} is a file; name the folder that holds the model")
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"{name!r} is neither a folder nor a Hugging Face model name")
    return _complete_copy(name) or _download(name, report)


def _complete_copy(name: str) -> Path | None:
    """A model that was downloaded before needs no network."""
    cached = import_extra("huggingface_hub").try_to_load_from_cache
    try:
        config = cached(name, "config.json")
    except ValueError:
        return None
    # None means never asked for. A file that the Hub is known to lack gives a marker.
    if not isinstance(config, str) or cached(name, TOKENIZER) is None:
        return None
    folder = Path(config).parent
    try:
        needed = weight_files(folder)
    except UserError:
        return None
    return folder if has_tokenizer(folder) and all(path.exists() for path in needed) else None


def _download(name: str, report: Callable[[str], None]) -> Path:
    hub = import_extra("huggingface_hub")
    errors = import_extra("huggingface_hub.errors")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    revision = None

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))
        except errors.GatedRepoError as error:
            raise UserError(
                f"{name} is gated: accept its terms, then run: hf auth login"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(f"{name} is neither a folder nor a Hugging Face model") from error
        except errors.LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, errors.HfHubHTTPError):
                raise _unreachable(name) from error
            # A mirror may answer without the headers that tell the library what is missing.
            status = error.__cause__.response.status_code
            if status == HTTPStatus.NOT_FOUND:
                return None
            raise UserError(
                f"cannot download {file} of {name}: the server answers {status}; "
                "check the name and HF_TOKEN"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Which HTTP library raises depends on the hub's version.
            raise UserError(f"cannot download {file} of {name}: {error}") from error

    try:
        # One plain request, since a download would retry in silence for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)
    except (errors.HfHubHTTPError, errors.HFValidationError):
        pass  # The download will tell what the answer means.
    except Exception as error:
        raise _unreachable(name) from error
    config = fetch("config.json")
    if config is None:
        raise UserError(f"{name} is neither a folder nor a Hugging Face model with a config.json")
    read_config(config)  # Refuse a model that cannot run before downloading its weights.
    folder = config.parent
    revision = folder.name
    if fetch(TOKENIZER) is None:
        for file in (*GPT2_SETTINGS, *GPT2_FILES):
            fetch(file)
    if not has_tokenizer(folder):
        raise UserError(f"{name} has no {TOKENIZER}")
    fetch("generation_config.json")
    report(f"Downloading the weights of {name}")
    if fetch(SINGLE_FILE) is None and fetch(INDEX_FILE) is None:
        raise UserError(f"{name} has no weights in safetensors format")
    for path in weight_files(folder):
        fetch(path.name)
    return folder


def _unreachable(name: str) -> UserError:
    return UserError(
        f"{name} is neither a folder nor a finished download, and Hugging Face cannot be reached: "
        "check the network and HF_HUB_OFFLINE"
    )
