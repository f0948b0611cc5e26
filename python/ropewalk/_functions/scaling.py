"""Turns a ``rope_scaling`` dict into the JSON text that the kernels read."""

import json
from collections.abc import Mapping
from typing import Any

from .._dynamic_scaling import within_context
from .dispatch import is_compiling

Scaling = Mapping[str, Any]

# Encoding takes longer than a launch. The copy shows when a dict has changed or its id is reused.
_recent: dict[int, tuple[Any, str]] = {}
_MAX_RECENT = 64


def scaling_text(function: str, scaling: Scaling) -> str:
    if is_compiling():
        return _traceable_json(within_context(None, scaling))
    try:
        copy, text = _recent[id(scaling)]
        if copy == scaling:
            return text
    except (KeyError, ValueError):  # the latter from comparing with an array
        pass
    if not isinstance(scaling, Mapping):
        raise TypeError(
            f"ropewalk.{function}: rope_scaling is a {type(scaling).__name__}, expected a dict"
        )
    try:
        copy = json.loads(json.dumps(dict(scaling), default=_as_list_or_number))
    except (TypeError, ValueError) as error:
        raise TypeError(f"ropewalk.{function}: rope_scaling is not JSON data: {error}") from error
    if len(_recent) >= _MAX_RECENT:
        _recent.clear()
    text = json.dumps(within_context(function, copy))
    _recent[id(scaling)] = copy, text
    return text


def _as_list_or_number(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _traceable_json(value: Any) -> str:
    """torch.compile cannot follow the json module, and may have made the numbers symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, dict):
        items = [f'"{key}":' + _traceable_json(item) for key, item in value.items()]
        return "{" + ",".join(items) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_traceable_json(item) for item in value]) + "]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    return f'"{value}"' if isinstance(value, str) else f"{guard_scalar(value)}"
