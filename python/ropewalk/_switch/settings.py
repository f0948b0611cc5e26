"""The switch's settings, and those of a cache that engines leave out.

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

Settings = dict[str, Any]

# Of each use() that is open, the outermost first.
OPEN: list[Settings] = []

_OWN = "config", "rewrite"
# The model's tensors and the engine fix these.
_FIXED = """
    num_layers num_qo_heads num_kv_heads head_dim v_head_dim mla_original_qk_head_dim
    mla_original_v_head_dim dtype device rope_mode max_batch_size max_total_seq_len
    prefill_chunk_size page_size support_sliding_window
"""


def current() -> Settings:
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
    if isinstance(path := given.get("config"), str | os.PathLike):
        file = Path(path, "config.json") if Path(path).is_dir() else Path(path)
        try:
            given["config"] = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"{source}: cannot read the config {file}: {error}") from None
    for name, kind, words in ("config", Mapping, "a dict or a path"), ("rewrite", bool, "a bool"):
        if name in given and not isinstance(given[name], kind):
            raise TypeError(f"{source}: {name} is {given[name]!r}, expected {words}")
    try:
        return json.loads(_to_json(given))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source}: expected plain, finite data, but got {error}") from None


def chosen_for(cache: Settings) -> Settings:
    """The changes to a cache that the user asked for."""
    chosen = current()
    found = in_config(chosen["config"], cache) if "config" in chosen else {}
    return found | {name: value for name, value in chosen.items() if name not in _OWN}


def in_place_of_tvms(cache: Settings, config: Mapping[str, Any] | None = None) -> Settings:
    """All changes to a cache that was described to TVM."""
    changes = in_config(config, cache) if config else {}
    changes |= chosen_for(cache)
    implied: Settings = {}
    # MLC leaves Gemma 3's second theta to a constant in TVM, which is wrong for other families.
    pattern = ["mha_sliding" if (layer + 1) % 6 else "mha" for layer in range(cache["num_layers"])]
    if cache["rope_theta"] == 1e6 and list(cache["attn_kind"]) == pattern:
        implied["sliding_rope_theta"] = 1e4
    # By default the pool's size would pick the frequencies, where TVM's are those of a short text.
    scaling = (cache | changes).get("rope_scaling") or {}
    if isinstance(scaling, Mapping) and _type_of(scaling) in ("longrope", "su", "dynamic"):
        trained = scaling.get("original_max_position_embeddings")
        implied["rope_scaling_length"] = trained or scaling.get("max_position_embeddings")
    return {name: x for name, x in implied.items() if cache.get(name) is None} | changes


def in_config(config: Mapping[str, Any], cache: Settings) -> Settings:
    """What a config says and the cache does not. It is transformers' or MLC's."""
    text = config.get("text_config") or {}
    config = {**config, **text.get("kwargs", {}), **text, "model_type": config.get("model_type")}
    layers = config.get("num_hidden_layers", cache["num_layers"])
    if layers != cache["num_layers"]:
        raise ValueError(
            f"ropewalk: the config has {layers} layers and the cache {cache['num_layers']}, "
            "expected the config of this model"
        )
    family = config["model_type"] or ""
    found: Settings = {}
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if family.startswith("gemma3"):
        found = _gemma_3(config, scaling, layers)
        scaling = scaling.get("full_attention", scaling)
    elif family == "gemma2":
        found["soft_cap"] = config.get("attn_logit_softcapping")
        # MLC scales by the head size instead.
        if scalar := config.get("query_pre_attn_scalar"):
            found["attn_score_scaling_factor"] = (cache["head_dim"] / scalar) ** 0.5
    plain = cache["rope_mode"] != "none" and not cache.get("rope_scaling")
    # transformers 5 keeps the base and width in this dict. MLC misses them, and takes its defaults.
    if plain and cache.get("rope_theta", 1e4) == 1e4 and scaling.get("rope_theta"):
        found["rope_theta"] = scaling["rope_theta"]
    if plain and _type_of(scaling) == "default" and (part := scaling.get("partial_rotary_factor")):
        found["rotary_dim"] = int(cache["head_dim"] * part)
    if plain and cache.get("rope_scale", 1) == 1 and _type_of(scaling) != "default":
        lengths = "max_position_embeddings", "original_max_position_embeddings"
        found["rope_scaling"] = {key: config[key] for key in lengths if config.get(key)} | scaling
    return found


def _gemma_3(config: Mapping[str, Any], scaling: Mapping[str, Any], layers: int) -> Settings:
    period = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern") or 6
    slides = [(layer + 1) % period > 0 for layer in range(layers)]
    if types := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in types]
    theta = scaling.get("sliding_attention", {}).get("rope_theta")
    found = {
        "attn_kind": ["mha_sliding" if each else "mha" for each in slides],
        "layer_sliding_window_size": config.get("sliding_window_size")
        or config.get("sliding_window"),
        "sliding_rope_theta": theta or config.get("rope_local_base_freq") or 1e4,
        "rope_theta": scaling.get("full_attention", {}).get("rope_theta"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _type_of(scaling: Mapping[str, Any]) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"
