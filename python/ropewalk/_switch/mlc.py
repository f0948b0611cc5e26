"""MLC-LLM under the switch: its model's config reaches the cache, and its compile cache forks."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import compiler, settings
from .configs import DICTS, LENGTHS
from .imports import Change, replaced

_SOURCE = "_ropewalk_source"


def _keep_scaling(module: Any) -> Iterator[Change]:
    """MLC forgets the keys that it has no field for.

    What `asdict` gives goes into mlc-chat-config.json, and into the key of the compile cache.
    """
    cls = module.ConfigBase
    from_dict, asdict = cls.from_dict.__func__, cls.asdict

    def read(cls: type, source: dict[str, Any]) -> Any:
        config = from_dict(cls, source)
        setattr(config, _SOURCE, dict(source))
        return config

    def write(config: Any) -> dict[str, Any]:
        fields, source = asdict(config), getattr(config, _SOURCE, {})
        if not any(source.get(key) for key in DICTS):
            return fields
        # A model may also clear a scaling that it does not recognise.
        lost = (key for key in (*DICTS, *LENGTHS) if key in source and not fields.get(key))
        return fields | {key: source[key] for key in lost}

    yield replaced(cls, "from_dict", classmethod(read))
    yield replaced(cls, "asdict", write)


def _share_config(module: Any) -> Iterator[Change]:
    # Not `compile` itself, which callers import by name.
    stock = module._compile

    @functools.wraps(stock)
    def compile_model(args: Any, config: Any) -> Any:
        known = getattr(config, _SOURCE, {}) | config.asdict() | {"model_type": args.model.name}
        token = compiler.MODEL_CONFIG.set(known)
        try:
            return stock(args, config)
        finally:
            compiler.MODEL_CONFIG.reset(token)

    yield replaced(module, "_compile", compile_model)


@dataclasses.dataclass
class _Home:
    """A folder inside MLC's own, for what this ropewalk compiles with the current settings."""

    stock: Path

    def __truediv__(self, name: str) -> Path:
        key = hashlib.sha256(json.dumps(settings.current(), sort_keys=True).encode())
        package = Path(__file__).parents[1]
        for source in sorted([*package.glob("_switch/*.py"), *package.glob("relax/*.py")]):
            key.update(source.read_bytes())
        folder = self.stock / name / f"ropewalk-{key.hexdigest()[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _fork_compile_cache(module: Any) -> Iterator[Change]:
    yield replaced(module, "MLC_LLM_HOME", _Home(module.MLC_LLM_HOME))


def _rotate_each_row(module: Any) -> Iterator[Change]:
    """MLC's DeepSeek gives every sequence of a decoding batch the first one's position."""
    stock = module.DeepseekV2YarnRotaryEmbedding.forward

    def forward(self: Any, q: Any, k: Any, positions: Any) -> tuple[Any, Any]:
        rows = (x.reshape(1, x.shape[0] * x.shape[1], *x.shape[2:]) for x in (q, k))
        turned_q, turned_k = stock(self, *rows, positions)
        return turned_q.reshape(*q.shape), turned_k.reshape(*k.shape)

    yield replaced(module.DeepseekV2YarnRotaryEmbedding, "forward", forward)


CHANGES = {
    "mlc_llm.model.deepseek_v2.deepseek_v2_model": _rotate_each_row,
    "mlc_llm.support.config": _keep_scaling,
    "mlc_llm.interface.compile": _share_config,
    "mlc_llm.interface.jit": _fork_compile_cache,
}
