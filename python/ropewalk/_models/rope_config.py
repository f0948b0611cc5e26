"""Gather the RoPE settings of a config.json, whether in the old keys or in `rope_parameters`."""

from dataclasses import dataclass
from typing import Any

from ropewalk._models.settings import Settings

# For each type: the numbers that it needs, and those that it may have.
_SCALINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "longrope": ((), ("factor", "attention_factor")),
    "yarn": (
        (),
        ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
}
# Where these appear, transformers takes the settings from inside them.
_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})


@dataclass(frozen=True)
class Rope:
    theta: float
    rotary_dim: int
    scaling: dict[str, Any]  # as the cache takes it; empty for plain RoPE
    # The cache pairs neighbours only when it does not scale. Otherwise the checkpoint's query and
    # key features are put in the order that it pairs: the even ones, then the odd ones.
    reorder_features: bool = False


def read_rope(
    settings: Settings,
    head_dim: int,
    context: int,
    *,
    default_theta: float = 10000.0,
    neox: bool = False,
    interleaved: bool = False,
    layer_type: str | None = None,
) -> tuple[Rope, int]:
    """Return the rotation and the context length, which depends on the scaling.

    `layer_type` is for a family whose sliding layers have a RoPE of their own.
    """
    inner = _nested(settings, layer_type)
    # As in transformers, the nested spelling wins over the flat one.
    flat_theta = ("rotary_emb_base", "rope_theta") if neox else ("rope_theta",)
    if layer_type == "sliding_attention":
        flat_theta = ("rope_local_base_freq",)
    theta = inner.positive(
        "rope_theta", default=settings.positive(*flat_theta, default=default_theta)
    )
    flat_part = ("rotary_pct", "partial_rotary_factor") if neox else ("partial_rotary_factor",)
    part = 1.0
    # In transformers only NeoX's plain RoPE reads this, but every scaling does.
    if neox or inner.peek("rope_type") not in (None, "default"):
        part = settings.positive(*flat_part, default=0.25 if neox else 1.0)
        part = inner.positive("partial_rotary_factor", default=part)
    settings.accept("partial_rotary_factor", part)
    inner.accept("partial_rotary_factor", part)
    if part != 1.0 and not neox:
        raise settings.error(f"partial_rotary_factor = {part} is implemented only for gpt_neox")
    rotary_dim = int(head_dim * min(part, 2.0))
    if neox and (rotary_dim % 2 or not 0 < rotary_dim <= head_dim):
        raise settings.error(
            f"{' or '.join(flat_part)} = {part} must turn an even number of the "
            f"{head_dim} features of a head"
        )

    original = inner.size("original_max_position_embeddings", default=context)
    original = settings.size("original_max_position_embeddings", default=original)
    scaling = _scaling(inner, rotary_dim, original, context)
    inner.finish(_LAYER_TYPES)
    if scaling.get("rope_type") == "yarn":
        context = max(context, min(int(original * min(scaling["factor"], 2**31)), 2**31 - 1))
    if scaling.get("rope_type") == "longrope":
        context = min(context, original)
    if interleaved and not scaling:
        return Rope(theta, rotary_dim, {"rope_type": "gptj"}), context
    return Rope(theta, rotary_dim, scaling, reorder_features=interleaved), context


def _nested(settings: Settings, layer_type: str | None) -> Settings:
    merged: dict[str, Any] = {}
    names = []
    for name in ("rope_parameters", "rope_scaling"):
        values = settings.get(name)
        if layer_type and isinstance(values, dict):
            by_type = values.keys() <= _LAYER_TYPES
            values = (values if by_type else {"full_attention": values}).get(layer_type)
        if values is None:
            continue
        if not isinstance(values, dict):
            raise settings.error(f"{name} must be an object or null, not {values!r}")
        names.append(name)
        for key, value in values.items():
            key = "rope_type" if key == "type" else key
            if key == "truncate" and value is None:
                value = False  # as in transformers
            # Users add `rope_scaling` to a file whose `rope_parameters` still say "default".
            replaces_default = key == "rope_type" and merged.get(key) == "default"
            if value is not None and merged.get(key, value) != value and not replaces_default:
                raise settings.error(
                    f"{name} sets {key} to {value!r}, but it is {merged[key]!r} too"
                )
            if value is not None:
                merged[key] = value
    return settings.nested(merged, " and ".join(names))


def _scaling(inner: Settings, rotary_dim: int, original: int, context: int) -> dict[str, Any]:
    kind = inner.choice("rope_type", _SCALINGS, "default")
    required, optional = _SCALINGS[kind]
    scaling: dict[str, Any] = {"rope_type": kind}
    for key in required + optional:
        if key.startswith("mscale") and inner.get(key) == 0:
            continue  # As in transformers, 0 means that it is not set.
        if inner.get(key) is not None:
            scaling[key] = inner.positive(key, default=1.0)
        elif key in required:
            raise inner.error(f"rope_type {kind} needs {key}")
    if kind in ("llama3", "yarn", "longrope"):
        scaling["original_max_position_embeddings"] = original
    if kind in ("yarn", "longrope"):
        scaling.setdefault("factor", context / original)
    if kind == "longrope":
        # The long factors take over beyond the original length, which stored keys cannot follow.
        # So the context ends there, and the short ones serve a pool of any size.
        inner.positives("long_factor", rotary_dim // 2)
        factors = inner.positives("short_factor", rotary_dim // 2)
        scaling.update(short_factor=factors, long_factor=factors)
    if kind == "llama3" and scaling["high_freq_factor"] < scaling["low_freq_factor"]:
        raise inner.error("high_freq_factor must be at least low_freq_factor")
    if kind == "yarn":
        scaling["truncate"] = inner.flag("truncate", True)
    # Dynamic scaling starts beyond max_position_embeddings, where our context ends.
    return {} if kind in ("default", "dynamic") else scaling
