"""The switch: ``ropewalk.relax.use()`` and ``ROPEWALK_USE``.

It changes other packages' modules as they are imported, and imports none of them itself.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from . import compiler, mlc, runtime, settings
from .imports import after_import

_VARIABLE = "ROPEWALK_USE"
_CHANGES = runtime.CHANGES | compiler.CHANGES | mlc.CHANGES
_lock = threading.RLock()
_undo = contextlib.ExitStack()
_changed: set[str] = set()


@contextlib.contextmanager
def use(**given: Any) -> Iterator[None]:
    """Gives ropewalk's cache and kernels to models that were written or compiled for TVM's.

    It holds on every thread, for names imported earlier, for subclasses, and in processes that
    start meanwhile. An inner ``use()`` adds its settings to the outer one's.

    Args:
        config: The model's ``config.json``, as a dict or a path, for what the model leaves out.
            A process with several models takes a list.
        rewrite: False leaves all layers but attention to TVM.
        **given: Keywords of `ropewalk.create_paged_kv_cache`, which override the model's own.
    """
    chosen = settings.checked("ropewalk.relax.use", given)
    settings.current()  # Refuses to add to a bad variable.
    _open(chosen)
    try:
        yield
    finally:
        _close(chosen)


def follow_environment() -> None:
    text = os.environ.get(_VARIABLE, "")
    if text in ("", "0"):
        return
    try:
        _open(settings.checked(_VARIABLE, _parse(text)))
    except (TypeError, ValueError) as error:
        # TVM would make a mere warning of an error in this import, and run its own kernels.
        _open({})
        _export(text)
        settings.PROBLEMS.append(str(error))


def _parse(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(given := {} if text == "1" else json.loads(text), dict):
            return given
    raise ValueError(f"{_VARIABLE} is {text!r}, expected 0, 1 or a JSON object of settings")


def _open(chosen: dict[str, Any]) -> None:
    with _lock:
        if not settings.OPEN:
            _undo.callback(_changed.clear)
            _undo.callback(_export, os.environ.get(_VARIABLE))
            _undo.enter_context(after_import(_CHANGES, _change))
            for name in _CHANGES:
                if module := sys.modules.get(name):
                    _change(module)
        settings.OPEN.append(chosen)
        _export_settings()


def _close(chosen: dict[str, Any]) -> None:
    with _lock:
        settings.OPEN[:] = [other for other in settings.OPEN if other is not chosen]
        if settings.OPEN:
            _export_settings()
        else:
            _undo.close()


def _change(module: ModuleType) -> None:
    with _lock:
        if module.__name__ not in _changed:
            _changed.add(module.__name__)
            for change in _CHANGES[module.__name__](module):
                _undo.enter_context(change)


def _export_settings() -> None:
    current = settings.current()
    _export(json.dumps(current) if current else "1")


def _export(text: str | None) -> None:
    if text is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = text
