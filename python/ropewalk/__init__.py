"""Attention and RoPE kernels for Apache TVM, on CUDA and CPU.

Importing this package registers its kernels as the TVM global functions ``ropewalk.*``.
"""

from . import _library
from ._functions.attention import (
    append_paged_kv,
    merge_states,
    mla_attention,
    paged_attention,
    ragged_attention,
)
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

__all__ = [
    "FusedSetKVBufferArg",
    "append_paged_kv",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "cos_sin_cache",
    "merge_states",
    "mla_attention",
    "paged_attention",
    "ragged_attention",
    "rotary_embedding",
]
