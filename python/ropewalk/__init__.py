"""Attention and RoPE kernels for Apache TVM, on CUDA and CPU.

Importing this package registers its kernels as the TVM global functions ``ropewalk.*``.
"""

import importlib
from types import ModuleType

from . import _library, _switch
from ._cache.create import create_paged_kv_cache
from ._cache.handle import KVCache
from ._cache.sequences import CacheFullError
from ._functions.attention import (
    append_paged_kv,
    dense_attention,
    merge_states,
    mla_attention,
    paged_attention,
    ragged_attention,
)
from ._functions.qk_norm import QKNorm
from ._functions.rope import (
    FusedSetKVBufferArg,
    apply_rope,
    apply_rope_inplace,
    apply_rope_pos_ids,
    apply_rope_pos_ids_inplace,
    apply_rope_with_cos_sin_cache,
    apply_rope_with_cos_sin_cache_inplace,
    cos_sin_cache,
    rotary_embedding,
)

_library.load()
_switch.follow_environment()

__all__ = [
    "CacheFullError",
    "FusedSetKVBufferArg",
    "KVCache",
    "QKNorm",
    "append_paged_kv",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "cos_sin_cache",
    "create_paged_kv_cache",
    "dense_attention",
    "merge_states",
    "mla_attention",
    "paged_attention",
    "ragged_attention",
    "rotary_embedding",
]


def __getattr__(name: str) -> ModuleType:
    # These import TVM or PyTorch, which the kernels do not need.
    if name in ("flash_attn", "models", "relax"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
