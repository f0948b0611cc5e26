"""Rotary position embeddings, in the forms that FlashInfer, vLLM and SGLang offer.

Tensors are any DLPack tensors on one device: float16, bfloat16 or float32, with any stride between
tokens and between heads. Positions and slots are int32 or int64.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import direct
from .dispatch import is_compiling, operators_for
from .peer_forms import Scale, flat_batch, write_scales
from .qk_norm import QKNorm, norm_arguments
from .scaling import Scaling, scaling_text
from .tensors import Tensor, torch


@dataclass
class FusedSetKVBufferArg:
    """Where :func:`apply_rope_with_cos_sin_cache_inplace` stores the rotated key and the value.

    Token ``i`` goes to row ``cache_loc[i]`` of both buffers, which are ``[slots, Hkv * D]`` or
    ``[slots, Hkv, D]``; -1 skips it. FP8 buffers get ``x / scale``, saturating. A scale is a
    number, or a tensor with one value or one for each KV head.
    """

    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    k_scale: Scale = None
    v_scale: Scale = None
    cache_loc: Tensor = None  # required, but it follows the scales


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
    *,
    rope_scaling: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``q`` and ``k`` with token ``i`` rotated to position ``pos_ids[i]``.

    Args:
        q: ``[tokens, Hq, D]``.
        k: ``[tokens, Hkv, D]``.
        pos_ids: ``[tokens]``, in any order, or ``[3, tokens]`` with an ``mrope_section``.
        rotary_dim: How many leading features turn; by default all.
        interleave: Pairs neighbours, in place of features ``i`` and ``i + rotary_dim / 2``.
        rope_scale: Divides the position. (In the cache it multiplies.)
        rope_theta: The base of the frequencies, unless ``rope_scaling`` has its own.
        rope_scaling: The dict of a Hugging Face config. The types dynamic and longrope go by
            the highest position of this call.
        qk_norm: Norms each head before it turns.
    """
    text = None if rope_scaling is None else scaling_text("apply_rope_pos_ids", rope_scaling)
    norm = () if qk_norm is None else norm_arguments("apply_rope_pos_ids", qk_norm)
    return operators_for(q).apply_rope_pos_ids(
        q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, text, *norm
    )


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
    *,
    rope_scaling: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> None:
    """:func:`apply_rope_pos_ids`, written over ``q`` and ``k``."""
    name = "apply_rope_pos_ids_inplace"
    text = None if rope_scaling is None else scaling_text(name, rope_scaling)
    norm = () if qk_norm is None else norm_arguments(name, qk_norm)
    operators_for(q).apply_rope_pos_ids_inplace(
        q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, text, *norm
    )


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
    *,
    rope_scaling: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`apply_rope_pos_ids` for requests whose positions follow one by one.

    Request ``b`` is tokens ``indptr[b]`` to ``indptr[b + 1]`` and starts at position
    ``offsets[b]``. Tokens outside every request are not rotated.
    """
    text = None if rope_scaling is None else scaling_text("apply_rope", rope_scaling)
    norm = () if qk_norm is None else norm_arguments("apply_rope", qk_norm)
    return operators_for(q).apply_rope(
        q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, text, *norm
    )


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
    *,
    rope_scaling: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> None:
    """:func:`apply_rope`, written over ``q`` and ``k``."""
    text = None if rope_scaling is None else scaling_text("apply_rope_inplace", rope_scaling)
    norm = () if qk_norm is None else norm_arguments("apply_rope_inplace", qk_norm)
    operators_for(q).apply_rope_inplace(
        q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, text, *norm
    )


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """Rotates ``query`` and ``key`` in place by rows of a table, as vLLM's function does.

    Args:
        positions: ``[tokens]``, each a row of the table. Or ``[batch, length]``, which then
            stands for ``tokens`` below.
        query: ``[tokens, heads * head_size]`` or ``[tokens, heads, head_size]``.
        key: Likewise, or None.
        head_size: Features in a head.
        cos_sin_cache: ``[max_position, rotary_dim]``, cosines then sines, in float32 or the type
            of ``query``. Features beyond its width keep their bits.
        is_neox: False pairs neighbours (GPT-J, Cohere).
    """
    if getattr(positions, "ndim", 1) == 2:
        positions, query, key = flat_batch("rotary_embedding", positions, query, key)
    operators_for(query).rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    mrope: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`rotary_embedding` into new tensors.

    ``positions`` may be ``[3, tokens]``, if ``mrope`` is the config's dict with ``mrope_section``.
    ``qk_norm`` norms each head before it turns.
    """
    more = _table_options("apply_rope_with_cos_sin_cache", mrope, qk_norm, False)
    return operators_for(query).apply_rope_with_cos_sin_cache(
        positions, query, key, head_size, cos_sin_cache, is_neox, *more
    )


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    fused_set_kv_buffer_arg: FusedSetKVBufferArg | None = None,
    enable_pdl: bool | None = None,
    *,
    mrope: Scaling | None = None,
    qk_norm: QKNorm | None = None,
) -> None:
    """:func:`apply_rope_with_cos_sin_cache` in place, and a cache write in the same launch.

    ``enable_pdl`` is programmatic dependent launch, by default on where the GPU has it.
    """
    name = "apply_rope_with_cos_sin_cache_inplace"
    to = _NO_CACHE_WRITE if fused_set_kv_buffer_arg is None else fused_set_kv_buffer_arg
    try:
        # SGLang's own class has no scales since its new signature.
        scales = write_scales(
            to.k_buffer, getattr(to, "k_scale", None), getattr(to, "v_scale", None)
        )
        write = to.value, to.k_buffer, to.v_buffer, scales[0], scales[1], to.cache_loc
    except AttributeError:
        raise TypeError(
            f"ropewalk.{name}: fused_set_kv_buffer_arg is a {type(to).__name__}, "
            "expected a FusedSetKVBufferArg or None"
        ) from None
    more = scales[2:] + _table_options(name, mrope, qk_norm, True)
    operators_for(query).apply_rope_with_cos_sin_cache_inplace(
        positions, query, key, head_size, cos_sin_cache, is_neox, *write, enable_pdl, *more
    )


_NO_CACHE_WRITE = FusedSetKVBufferArg(None, None, None)


def _table_options(
    function: str, mrope: Scaling | None, qk_norm: QKNorm | None, has_values: bool
) -> tuple[Any, ...]:
    if mrope is None and qk_norm is None:
        return ()
    text = None if mrope is None else scaling_text(function, mrope)
    return (text,) if qk_norm is None else (text, *norm_arguments(function, qk_norm, has_values))


def cos_sin_cache(
    rotary_dim: int,
    max_position: int,
    rope_theta: float = 1e4,
    rope_scaling: Scaling | None = None,
) -> np.ndarray:
    """A float32 NumPy table ``[max_position, rotary_dim]`` of cosines, then sines.

    The attention factor is folded in. The types dynamic and longrope take ``max_position`` as the
    length of the sequence.
    """
    text = None if rope_scaling is None else scaling_text("cos_sin_cache", rope_scaling)
    if is_compiling():
        return torch.ops.ropewalk.cos_sin_cache(rotary_dim, max_position, rope_theta, text).numpy()
    return direct.cos_sin_cache(rotary_dim, max_position, rope_theta, text)
