"""FlashAttention-2's three functions for inference, with its arguments and conventions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import (
    append_paged_kv,
    dense_attention,
    paged_attention,
    ragged_attention,
    rotary_embedding,
)
from ._functions.padding import aligned, padded_heads

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_NEEDS = (
    ("k", "v"),
    ("v", "k"),
    ("k", "cache_seqlens"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_cos", "k"),
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, length, heads, features]`."""
    _check("flash_attn_func", 4, dropout_p, q=q, k=k, v=v)
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = _attend(
        dense_attention,
        *map(padded_heads, (q, k, v)),
        heads_first=False,
        with_lse=return_attn_probs,
        **options,
    )
    out = out[..., : v.shape[-1]]
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over sequences laid end to end. With `block_table`, `k` and `v` are pages."""
    _check("flash_attn_varlen_func", 3, dropout_p, q=q)
    _check("flash_attn_varlen_func", 3 if block_table is None else 4, k=k, v=v)
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["with_lse"] = return_attn_probs
    width = v.shape[-1]
    q, k, v = map(padded_heads, (q, k, v))
    if block_table is None:
        out, lse = _attend(ragged_attention, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        options |= {"block_table": block_table, "kv_lens": cu_seqlens_k.diff()}
        out, lse = _attend(paged_attention, q, cu_seqlens_q, _pages(k, v), **options)
    out = out[..., :width]
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores `k` and `v`, if given, after the first `cache_seqlens` keys, and attends to all."""
    name = "flash_attn_with_kvcache"
    _check(name, 4, q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    given: dict[str, Any] = {"k": k, "v": v, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    given |= {"cache_seqlens": cache_seqlens}
    for argument, needed in _NEEDS:
        if given[argument] is not None and given[needed] is None:
            raise ValueError(f"ropewalk.{name}: {needed} is None, but {argument} needs it")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError(f"ropewalk.{name}: block_table and cache_batch_idx exclude each other")
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"kv_starts": cache_leftpad, "with_lse": return_softmax_lse}
    q, (batch, rows) = aligned(q), q.shape[:2]
    indices: dict[str, Any] = {"dtype": torch.int32, "device": q.device}

    def even_indptr(length: int) -> Tensor | None:
        return None if length == 1 else torch.arange(batch + 1, **indices) * length

    # Without a block table, each row of the cache is one large page.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    lengths = cache_seqlens
    if lengths is None:
        lengths = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, **indices)
    pages = _pages(k_cache, v_cache)

    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            rotary = lengths, rotary_cos, rotary_sin, rotary_interleaved
            q = _rotated(q, causal or tuple(window_size) != (-1, -1), *rotary)
            k = _rotated(k, True, *rotary)
        lengths = lengths + k.shape[1]
        k, v = aligned(k), aligned(v)
        # A call without rows checks the other arguments before the cache is written.
        checked: dict[str, Any] = options | {"kv_starts": None}
        _attend(dense_attention, q[:, :0], k, v, heads_first=False, **checked)
        new = k.flatten(0, 1), v.flatten(0, 1)
        own = torch.arange(batch, **indices)[:, None] if table is None else table
        append_paged_kv(*new, even_indptr(k.shape[1]), pages, block_table=own, kv_lens=lengths)

    if table is None:
        out, lse = _attend(
            dense_attention, q, k_cache, v_cache, heads_first=False, kv_lens=lengths, **options
        )
    else:
        options |= {"block_table": table, "kv_lens": lengths}
        out, lse = _attend(paged_attention, q.flatten(0, 1), even_indptr(rows), pages, **options)
        out = out.unflatten(0, (batch, rows))
        lse = None if lse is None else lse.unflatten(1, (batch, rows)).transpose(0, 1).contiguous()
    return (out, lse) if return_softmax_lse else out


def _check(function: str, rank: int, dropout_p: float = 0.0, **tensors: Tensor | None) -> None:
    if dropout_p:
        raise ValueError(
            f"ropewalk.{function}: dropout_p is {dropout_p}, expected 0: it is for inference"
        )
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"ropewalk.{function}: {name} is no PyTorch tensor")
        if tensor is not None and tensor.ndim != rank:
            raise ValueError(
                f"ropewalk.{function}: {name} has shape {list(tensor.shape)}, "
                f"expected {rank} dimensions"
            )


def _options(
    q: Tensor,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """FlashAttention's window leaves out the token itself, and `causal` closes its right side."""
    left, right = window_size
    causal = bool(causal or right == 0)
    return {
        "sm_scale": q.shape[-1] ** -0.5 if scale is None else scale,
        "causal": causal,
        "window": left + 1 if left >= 0 else None,
        "window_right": None if causal or right < 0 else right,
        "soft_cap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def _attend(
    function: Callable[..., Any], *arguments: Any, with_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """FlashAttention's LSE is natural, has heads before rows, and is +inf without keys."""
    if not with_lse:
        return function(*arguments, **options), None
    out, lse = function(*arguments, return_lse=True, **options)
    lse = lse.masked_fill(lse.isneginf(), math.inf) * math.log(2)
    return out, lse.transpose(-1, -2).contiguous()


def _pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return k.transpose(1, 2), v.transpose(1, 2)


def _rotated(
    x: Tensor, advances: bool, starts: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """Unless it `advances`, all of a sequence's rows have the position of its first."""
    steps = torch.arange(x.shape[1], device=x.device)
    positions = (starts[:, None] + steps * advances).flatten()
    table = torch.cat([cos[positions], sin[positions]], dim=1).float()
    rows = x.clone(memory_format=torch.contiguous_format).flatten(0, 1)
    order = torch.arange(len(rows), device=x.device)
    rotary_embedding(order, rows, None, x.shape[-1], table, is_neox=not interleaved)
    return rows.view(x.shape)
