"""Writes the settings text that the global function ``ropewalk.create_paged_kv_cache`` reads.

The library checks the values, so that Python and compiled models get the same errors.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._dynamic_scaling import within_context

VERSION = 1


def encode(*, num_layers: int, attn_kind: str | Sequence[str], **others: Any) -> str:
    settings = {"version": VERSION, "num_layers": num_layers, "attn_kind": attn_kind, **others}
    settings["free_sliding_pages"] = settings.get("free_sliding_pages") or None
    if settings.get("kv_dtype") is not None:
        settings["kv_dtype"] = dtype_name(settings["kv_dtype"])
    if isinstance(layers := settings.get("layers"), Sequence):
        settings["layers"] = layers = [dict(x) if isinstance(x, Mapping) else x for x in layers]
    for level in [settings, *(layers if isinstance(layers, list) else [])]:
        if not isinstance(level, dict) or level.get("rope_scaling") is None:
            continue
        rotates = level.get("rope_mode", settings["rope_mode"]) != "none"
        if rotates and settings.get("rope_scaling_length") is None:
            level["rope_scaling"] = within_context("create_paged_kv_cache", level["rope_scaling"])
    for name, value in settings.items():
        try:
            _to_json(value)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"ropewalk.create_paged_kv_cache: {name} is {value!r}, expected plain, finite data"
            ) from error
    # What is not used stays out, so that the text also suits a release that does not know it.
    return _to_json({name: value for name, value in settings.items() if value is not None})


def dtype_name(dtype: Any) -> str:
    """Of a dtype as NumPy, PyTorch or TVM spells it."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _to_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, default=_to_plain)


def _to_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    raise TypeError(type(value).__name__)
