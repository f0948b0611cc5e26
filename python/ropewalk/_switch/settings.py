"""The switch's settings, and the changes that they make to a cache.

A cache is described by the keywords of `ropewalk.create_paged_kv_cache`.
"""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._cache.create import create_paged_kv_cache
from .._cache.settings import _to_json, dtype_name
from .configs import Config, Settings, in_config, longest_short_text, of_this_cache, with_theta

# Of each use() that is open, the outermost first.
OPEN: list[Settings] = []
# Why the variable's settings could not be read, if so.
PROBLEMS: list[str] = []

_OWN = "config", "rewrite"
# The model's tensors and the engine fix these.
_FIXED = """
    num_layers num_qo_heads num_kv_heads head_dim v_head_dim mla_original_qk_head_dim
    mla_original_v_head_dim dtype device rope_mode max_batch_size max_total_seq_len
    prefill_chunk_size page_size support_sliding_window
"""


def current() -> Settings:
    if PROBLEMS:
        raise ValueError(PROBLEMS[0])
    return {name: value for chosen in OPEN for name, value in chosen.items()}


def checked(source: str, given: Settings) -> Settings:
    """As plain data, with the config read. The library checks a cache's values when it has one."""
    known = inspect.signature(create_paged_kv_cache).parameters.keys() - _FIXED.split() | {*_OWN}
    if unknown := sorted(given.keys() - known):
        raise TypeError(
            f"{source}: {unknown[0]} is no setting, expected {', '.join(sorted(known))}"
        )
    given = dict(given)
    if given.get("kv_dtype") is not None:
        given["kv_dtype"] = dtype_name(given["kv_dtype"])
    if "config" in given:
        listed = given["config"] if isinstance(given["config"], list | tuple) else [given["config"]]
        given["config"] = [_read(source, config) for config in listed]
    if not isinstance(given.get("rewrite", True), bool):
        raise TypeError(f"{source}: rewrite is {given['rewrite']!r}, expected a bool")
    try:
        return json.loads(_to_json(given))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source}: expected plain, finite data, but got {error}") from None


def _read(source: str, config: Any) -> Config:
    if isinstance(config, str | os.PathLike):
        file = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        try:
            config = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{source}: cannot read the config {file}: {error}") from None
    if not isinstance(config, Mapping):
        raise TypeError(f"{source}: config is {config!r}, expected a dict or a path")
    return config


def changes_to(cache: Settings, model_config: Config | None = None) -> Settings:
    """What the settings change in a cache. An engine may know the model's config itself."""
    chosen = current()
    given = chosen.get("config")
    changes: Settings = {}
    for config in filter(None, (model_config, given and of_this_cache(given, cache))):
        changes |= in_config(config, cache)
    changes |= {name: value for name, value in chosen.items() if name not in _OWN}
    scaling = changes.get("rope_scaling", cache.get("rope_scaling"))
    if scaling and chosen.get("rope_theta") and "rope_scaling" not in chosen:
        changes["rope_scaling"] = with_theta(scaling, chosen["rope_theta"])
    return _trained_length(cache, changes.get("rope_scaling")) | changes


def in_place_of_tvms(cache: Settings, model_config: Config | None = None) -> Settings:
    """All changes to a cache that was described to TVM."""
    changes = changes_to(cache, model_config)
    if "rope_scaling" not in changes:
        changes = _trained_length(cache, cache.get("rope_scaling")) | changes
    # MLC leaves Gemma 3's second theta to a constant in TVM, which is wrong for other families.
    pattern = ["mha_sliding" if (layer + 1) % 6 else "mha" for layer in range(cache["num_layers"])]
    is_unknown = not (model_config or current().get("config") or cache.get("sliding_rope_theta"))
    if is_unknown and cache["rope_theta"] == 1e6 and list(cache["attn_kind"]) == pattern:
        changes.setdefault("sliding_rope_theta", 1e4)
    return changes


def _trained_length(cache: Settings, scaling: Any) -> Settings:
    """By default the pool's size picks the frequencies, where TVM's are those of a short text."""
    length = None if cache.get("rope_scaling_length") else longest_short_text(scaling)
    return {"rope_scaling_length": length} if length else {}
