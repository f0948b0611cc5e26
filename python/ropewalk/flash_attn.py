"""FlashAttention-2's three functions for inference, with its arguments and conventions."""

import math
import re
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
# What flash_attn_with_kvcache calls the arguments that the kernels' errors name.
_OWN_NAMES = {
    "pages": "k_cache",
    "v_pages": "v_cache",
    "kv_lens": "cache_seqlens",
    "kv_starts": "cache_leftpad",
    "sm_scale": "softmax_scale",
    "soft_cap": "softcap",
    "cos_sin_cache": "rotary_cos with rotary_sin",
}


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
    _check(name, 2, rotary_cos=rotary_cos, rotary_sin=rotary_sin, block_table=block_table)
    _check(name, 1, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    given: dict[str, Any] = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    given |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "block_table": block_table}
    given |= {"cache_seqlens": cache_seqlens, "cache_batch_idx": cache_batch_idx}
    _check_agreement(f"ropewalk.{name}", given | {"cache_leftpad": cache_leftpad})
    options = _options(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"kv_starts": cache_leftpad, "with_lse": return_softmax_lse}
    q, batch = aligned(q), len(q)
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

    def attend(q: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        if table is None:
            own = k_cache[:batch], v_cache[:batch]
            return _attend(dense_attention, q, *own, heads_first=False, kv_lens=lengths, **options)
        sizes = batch, q.shape[1]
        paged: dict[str, Any] = options | {"block_table": table, "kv_lens": lengths}
        out, lse = _attend(paged_attention, q.flatten(0, 1), even_indptr(sizes[1]), pages, **paged)
        lse = None if lse is None else lse.unflatten(1, sizes).transpose(0, 1).contiguous()
        return out.unflatten(0, sizes), lse

    try:
        if k is not None and v is not None:
            if rotary_cos is not None and rotary_sin is not None:
                advances = causal or tuple(window_size) != (-1, -1)
                q, k = _rotated(q, k, advances, lengths, rotary_cos, rotary_sin, rotary_interleaved)
            lengths = lengths + k.shape[1]
            k, v = aligned(k), aligned(v)
            # A call without rows checks the other arguments before the cache is written.
            if block_table is not None and _lacks_a_page(block_table, lengths, k_cache):
                attend(q, lengths)  # Only the rows tell whether that page is read.
            elif table is None or q.is_cpu:
                attend(q[:, :0], lengths)
            else:  # A paged one would launch kernels for its indptr.
                checked: dict[str, Any] = options | {"kv_starts": None}
                _attend(dense_attention, q[:, :0], k, v, heads_first=False, **checked)
            new = k.flatten(0, 1), v.flatten(0, 1), even_indptr(k.shape[1])
            own = torch.arange(batch, **indices)[:, None] if table is None else table
            append_paged_kv(*new, pages, block_table=own, kv_lens=lengths)
        out, lse = attend(q, lengths)
    except (TypeError, ValueError) as error:
        names = _OWN_NAMES | ({} if cache_batch_idx is None else {"block_table": "cache_batch_idx"})
        if k is not None:
            names["kv_lens"] = f"(cache_seqlens + {k.shape[1]})"
        text = re.sub(r"^ropewalk\.\w+: ", "", str(error))
        text = re.sub(r"(?<!the )(?<!FP8 )\b\w+", lambda word: names.get(word[0], word[0]), text)
        raise type(error)(f"ropewalk.{name}: {text}") from None
    return (out, lse) if return_softmax_lse else out


def _check_agreement(subject: str, given: dict[str, Any]) -> None:
    """Checks the arguments of flash_attn_with_kvcache against each other, reading no element."""
    for name, needed in _NEEDS:
        if given[name] is not None and given[needed] is None:
            raise ValueError(f"{subject}: {needed} is None, but {name} needs it")
    tables = (given["block_table"] is not None) + (given["cache_batch_idx"] is not None)
    if tables == 2:
        raise ValueError(f"{subject}: block_table and cache_batch_idx exclude each other")
    q, k_cache, v_cache = given["q"], given["k_cache"], given["v_cache"]
    batch, (rows, slots, heads, _) = len(q), k_cache.shape
    new = 0 if given["k"] is None else given["k"].shape[1]
    # Only pages may be FP8, and only beside 16 bits.
    stored = k_cache.dtype if tables and (k_cache.itemsize, q.itemsize) == (1, 2) else q.dtype
    integers = torch.int32, torch.int64
    expected: dict[str, tuple[Any, tuple[torch.dtype, ...]]] = {
        "k_cache": ((rows if tables else max(rows, batch), slots, heads, q.shape[3]), (stored,)),
        "v_cache": ((rows, slots, heads, v_cache.shape[3]), (stored,)),
        "k": ((batch, new, heads, q.shape[3]), (q.dtype,)),
        "v": ((batch, new, heads, v_cache.shape[3]), (q.dtype,)),
        "cache_seqlens": ((batch,), integers),
        "cache_batch_idx": ((batch,), integers),
        "cache_leftpad": ((batch,), integers),
    }
    if (table := given["block_table"]) is not None:
        expected["block_table"] = (batch, table.shape[1]), integers
    if (cos := given["rotary_cos"]) is not None:
        expected["rotary_cos"] = expected["rotary_sin"] = cos.shape, ()
    for name, (shape, dtypes) in expected.items():
        if not isinstance(x := given[name], Tensor):
            continue
        if x.shape != shape:
            raise ValueError(f"{subject}: {name} has shape {list(x.shape)}, expected {list(shape)}")
        if dtypes and x.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise TypeError(f"{subject}: {name} has dtype {x.dtype}, expected {allowed}")
        if x.device != q.device:
            raise ValueError(f"{subject}: {name} is on {x.device}, expected {q.device} (as q)")


def _lacks_a_page(table: Tensor, lengths: Tensor, cache: Tensor) -> bool:
    """Looks only where that needs no wait for a device."""
    if not table.is_cpu or torch.compiler.is_compiling():
        return False
    used = torch.arange(table.shape[1], device="cpu") * cache.shape[1] < lengths[:, None]
    return bool((used & ((table < 0) | (table >= len(cache)))).any())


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
    q: Tensor,
    k: Tensor,
    advances: bool,
    starts: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Unless it `advances`, all of a sequence's rows of `q` have the position of its first."""
    steps = max(k.shape[1], q.shape[1] if advances else 1)
    positions = (starts[:, None] + torch.arange(steps, device=q.device)).flatten()
    try:
        table = torch.cat([cos[positions], sin[positions]], dim=1).float()
    except IndexError:
        raise ValueError(f"rotary_cos has {len(cos)} rows, too few for cache_seqlens") from None
    order = torch.arange(len(table), device=q.device).view(len(q), steps)

    def rotate(x: Tensor, order: Tensor) -> Tensor:
        rows = x.clone(memory_format=torch.contiguous_format).flatten(0, 1)
        order = order.expand(x.shape[:2]).contiguous().flatten()
        rotary_embedding(order, rows, None, x.shape[-1], table, is_neox=not interleaved)
        return rows.view(x.shape)

    return rotate(q, order[:, : q.shape[1] if advances else 1]), rotate(k, order[:, : k.shape[1]])
