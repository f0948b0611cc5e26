"""What a model's config, transformers' or MLC's, says and its cache does not."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Config = Mapping[str, Any]
Settings = dict[str, Any]

DICTS = "rope_parameters", "rope_scaling"
LENGTHS = "original_max_position_embeddings", "max_position_embeddings"
_ROPE_KEY = re.compile(
    "rope|rotary|position_embedding|^(model_type|layer_types|attn_temperature_tuning|(attn|floor)_scale)$"
)
_PLAIN_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor"}
_BY_LAYER = "no_rope_layers", "no_rope_layer_interval", "layer_rope_theta"
_DEFAULT_THETA = 1e4


def of_this_cache(configs: Sequence[Config], cache: Settings) -> Config:
    """A process may hold several models, as with a draft. Their depths tell them apart."""
    layers = cache["num_layers"]
    parts = map(_text_part, configs)
    depths = [part.get("num_hidden_layers") or part.get("n_layer") for part in parts]
    depth = layers if layers in depths else None  # A config may leave it out.
    if depth not in depths:
        raise ValueError(
            f"ropewalk: the config has {' or '.join(map(str, depths))} layers and the cache "
            f"{layers}, expected the config of this model; list one for each model"
        )
    if depths.count(depth) > 1:
        raise ValueError(f"ropewalk: several configs fit a cache of {layers} layers, expected one")
    return configs[depths.index(depth)]


def in_config(config: Config, cache: Settings) -> Settings:
    config = _text_part(config)
    found = {} if cache["rope_mode"] == "none" else _rope(config, cache)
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
    lengths = (each.get(key) for each in dicts for key in LENGTHS)
    return min((int(n) for n in lengths if isinstance(n, int | float) and n >= 1), default=None)


def with_theta(scaling: Config, theta: float) -> Config:
    """A dict's base would win over the keyword. Sliding layers keep a base of their own."""
    places = *DICTS, "text_config", "full_attention"
    inner = {k: with_theta(scaling[k], theta) for k in places if isinstance(scaling.get(k), dict)}
    return {**scaling, **inner, "rope_theta": theta}


def _text_part(config: Config) -> Config:
    text = config.get("text_config") or {}
    family = config.get("model_type") or ""
    return {**config, **text.get("kwargs", {}), **text, "model_type": family}


def _rope(config: Config, cache: Settings) -> Settings:
    merged: Settings = {}
    for name in DICTS:
        if not isinstance(values := config.get(name) or {}, Mapping):
            raise TypeError(f"ropewalk: the config's {name} is {values!r}, expected a dict")
        merged |= {"rope_type" if key == "type" else key: x for key, x in values.items()}
    # transformers 5 keeps the base and width in these dicts. MLC misses them, and takes defaults.
    theta = cache.get("rope_theta", _DEFAULT_THETA)
    if theta == _DEFAULT_THETA:
        theta = merged.get("rope_theta") or config.get("rope_theta") or theta
    theta = (merged.get("full_attention") or {}).get("rope_theta") or theta
    found = {"rope_theta": theta, "rotary_dim": cache.get("rotary_dim") or cache["head_dim"]}
    if (part := merged.get("partial_rotary_factor")) and _type_of(merged) != "proportional":
        found["rotary_dim"] = int(cache["head_dim"] * part)

    own = cache.get("rope_scaling") or {}
    pairs_neighbours = _type_of(own) == "gptj"
    is_scaled = (own and not pairs_neighbours) or cache.get("rope_scale", 1) != 1
    is_plain = merged.keys() <= _PLAIN_KEYS and _type_of(merged) == "default"
    if is_scaled or (is_plain and not any(map(config.get, _BY_LAYER))):
        return found
    keys = {key: x for key, x in config.items() if _ROPE_KEY.search(key) and x is not None}
    # The pairing depends on how the model has laid out its weights.
    keys |= {"rope_parameters": merged, "rope_scaling": None, "rope_interleave": pairs_neighbours}
    if not part and any(each.get("partial_rotary_factor") for each in _nested(merged)):
        found["rotary_dim"] = None  # Each type of layer has its own.
    return found | {"rope_scaling": with_theta(keys, theta)}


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
