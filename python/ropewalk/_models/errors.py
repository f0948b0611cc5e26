"""Failures that the user can mend, and the file reading that reports them."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

INSTALL_EXTRA = "run: pip install huggingface_hub jinja2 safetensors 'tokenizers<1'"


class UserError(Exception):
    """A failure that the command line reports as one line, without a traceback."""


def import_extra(name: str) -> ModuleType:
    """Import a package of the `models` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{name} is not installed; {INSTALL_EXTRA}") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:
                raise UserError(f"{path} gives {key} twice, as {result[key]!r} and {value!r}")
        return result

    try:
        content = json.loads(read_bytes(path), object_pairs_hook=without_conflicts)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated or not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, but holds a {type(content).__name__}")
    return content
