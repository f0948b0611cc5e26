"""What a model's config, transformers' or MLC's, says and its cache does not."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Config = Mapping[str, Any]
Settings = dict[str, Any]

_DICTS = "rope_parameters", "rope_scaling"
_LENGTHS = "original_max_position_embeddings", "max_position_embeddings"
_ROPE_KEY = re.compile("rope|rotary|position_embedding|^(model_type|layer_types)$")
_DEFAULT_THETA = 1e4


def of_this_cache(configs: Sequence[Config], cache: Settings) -> Config:
    """A process may hold several models, as with a draft. Their depths tell them apart."""
    layers = cache["num_layers"]
    depths = [_text_part(config).get("num_hidden_layers", layers) for config in configs]
    if depths.count(layers) != 1:
        raise ValueError(
            f"ropewalk: the config has {' or '.join(map(str, depths))} layers and the cache "
            f"{layers}, expected one config of this model; list one for each model"
        )
    return configs[depths.index(layers)]


def in_config(config: Config, cache: Settings, theta: float | None) -> Settings:
    """`theta` is the user's, which overrides the config's."""
    config = _text_part(config)
    found = _rope(config, cache, theta)
    if config["model_type"].startswith("gemma3"):
        found |= _gemma_3(config, cache["num_layers"])
    elif config["model_type"] == "gemma2":
        found["soft_cap"] = config.get("attn_logit_softcapping")
        # MLC scales by the head size instead.
        if scalar := config.get("query_pre_attn_scalar"):
            found |= {"sm_scale": scalar**-0.5, "attn_score_scaling_factor": None}
    return found


def longest_short_text(scaling: Any) -> int | None:
    """Up to this length, a RoPE whose frequencies follow the length keeps its first ones."""
    dicts = list(_nested(scaling))
    if not any(_follows_length(each) for each in dicts):
        return None
    lengths = (each.get(key) for each in dicts for key in _LENGTHS)
    return min((int(n) for n in lengths if isinstance(n, int | float) and n >= 1), default=None)


def _text_part(config: Config) -> Config:
    text = config.get("text_config") or {}
    family = config.get("model_type") or ""
    return {**config, **text.get("kwargs", {}), **text, "model_type": family}


def _rope(config: Config, cache: Settings, asked_theta: float | None) -> Settings:
    """Hands the config to the library's reader, unless the model has scaled its RoPE itself."""
    own = cache.get("rope_scaling") or {}
    pairs_neighbours = _type_of(own) == "gptj"
    is_scaled = (own and not pairs_neighbours) or cache.get("rope_scale", 1) != 1
    dicts = {name: config[name] for name in _DICTS if config.get(name)}
    if cache["rope_mode"] == "none" or is_scaled or not dicts:
        return {}
    # transformers 5 keeps the base and width in these dicts. MLC misses them, and takes defaults.
    theta = asked_theta or cache.get("rope_theta", _DEFAULT_THETA)
    for name, values in dicts.items():
        if not isinstance(values, Mapping):
            raise TypeError(f"ropewalk: the config's {name} is {values!r}, expected a dict")
        if asked_theta or theta != _DEFAULT_THETA:
            dicts[name] = {**values, "rope_theta": theta}
        if asked_theta and values.get("full_attention"):
            dicts[name]["full_attention"] = {**values["full_attention"], "rope_theta": theta}
    keys = {key: x for key, x in config.items() if _ROPE_KEY.search(key) and x is not None}
    has_width = any(each.get("partial_rotary_factor") for each in _nested(dicts))
    return {
        # The pairing depends on how the model has laid out its weights.
        "rope_scaling": {"rope_theta": theta, **keys, **dicts, "rope_interleave": pairs_neighbours},
        "rotary_dim": None if has_width else cache.get("rotary_dim") or cache["head_dim"],
    }


def _gemma_3(config: Config, layers: int) -> Settings:
    period = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern") or 6
    slides = [(layer + 1) % period > 0 for layer in range(layers)]
    if types := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in types]
    found = {"attn_kind": ["mha_sliding" if each else "mha" for each in slides]}
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = (scaling.get("sliding_attention") or {}).get("rope_theta")
    window = config.get("sliding_window_size") or config.get("sliding_window")
    local = {"sliding_rope_theta": theta or config.get("rope_local_base_freq") or _DEFAULT_THETA}
    return found | local | ({"layer_sliding_window_size": window} if window else {})


def _nested(value: Any) -> Iterator[Config]:
    if isinstance(value, Mapping):
        yield value
        for key, inner in value.items():
            if key == "text_config" or not str(key).endswith("_config"):
                yield from _nested(inner)


def _follows_length(scaling: Config) -> bool:
    is_dynamic = _type_of(scaling) == "dynamic" and not scaling.get("alpha")
    return is_dynamic or _type_of(scaling) in ("longrope", "su") or "long_factor" in scaling


def _type_of(scaling: Config) -> str:
    return scaling.get("rope_type") or scaling.get("type") or "default"
