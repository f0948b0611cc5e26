"""Attention over ragged or paged keys, with no planning step and no workspace.

Tensors are any DLPack tensors on one device. Index arrays are int32 or int64. Sequence ``b``
owns the query rows ``q_indptr[b]`` to ``q_indptr[b + 1]``; other rows are not written.
"""

from collections.abc import Callable
from typing import Any

from .dispatch import operators_for
from .peer_forms import Scale, as_float32, split_scale, write_scales
from .tensors import Tensor, TorchTensor, as_kind_of, empty_lse

Pages = Tensor | tuple[Tensor, Tensor]


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_indptr: Tensor,
    kv_indptr: Tensor,
    *,
    causal: bool = True,
    sm_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    window_right: int | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
) -> Any:
    """Attention for a batch of sequences that lie end to end.

    Args:
        q: ``[tokens, Hq, D]``.
        k: ``[keys, Hkv, D]``.
        v: ``[keys, Hkv, Dv]``.
        q_indptr: ``[batch + 1]``, into ``q``.
        kv_indptr: ``[batch + 1]``, into ``k`` and ``v``.
        causal: A sequence's rows are its last keys, and none sees a later key.
        sm_scale: Multiplies the scores; by default ``1 / sqrt(D)``.
        window: A row looks back over this many keys, its own included.
        soft_cap: Scores become ``soft_cap * tanh(score / soft_cap)``.
        sinks: ``[Hq]``: a logit that joins the softmax of each head but has no value.
        out: ``[tokens, Hq, Dv]``, to write the result into.
        return_lse: Also return the base-2 log-sum-exp, float32 ``[tokens, Hq]``.
        window_right: Without ``causal``, a row sees only this many keys after its own.
        chunk: A row sees only the run of this many keys that its own lies in.
        spans: ``[batch, n, 2]``, pairs ``(begin, end)`` of keys. Under ``causal``, a row inside a
            span also sees the rest of it. Empty spans are padding.
        alibi_slopes: ``[Hq]`` or ``[batch, Hq]``: a score loses this much for each key of distance.
        bias: Broadcasts to ``[batch, Hq, rows, keys]``, and is added to the capped scores. In a
            boolean one, False hides the key.

    Returns:
        ``out``, or ``(out, lse)``. A row that sees no key is 0, with an LSE of ``-inf``.
    """
    sinks = None if sinks is None else as_float32(sinks)
    inputs = q, k, v, q_indptr, kv_indptr, causal, sm_scale, window, soft_cap, sinks
    more: tuple[Any, ...] = ()
    if not (window_right is chunk is spans is alibi_slopes is bias is None):
        more = window_right, chunk, spans, as_float32(alibi_slopes), bias
    if out is not None:
        return _into(operators_for(q).ragged_attention_out, inputs, out, return_lse, more)
    results = operators_for(q).ragged_attention(*inputs, return_lse, *more)
    return results if return_lse else results[0]


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads_first: bool = True,
    causal: bool = True,
    sm_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    window_right: int | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> Any:
    """Attention for a padded batch, read where it lies.

    The other arguments are those of :func:`ragged_attention`. ``out`` and the LSE have the leading
    dimensions of ``q``, and ``spans`` and ``bias`` count keys from the first slot, padding or not.

    Args:
        q: ``[batch, Hq, rows, D]``, and ``k`` and ``v`` likewise.
        heads_first: If False, the tensors are ``[batch, rows, Hq, D]``.
        q_lens: ``[batch]``: only the first ``q_lens[b]`` rows count, and no other is written.
        kv_starts: ``[batch]``: the slots before this one are padding.
        kv_lens: ``[batch]``: the slots from this one on are padding.
    """
    inputs = q, k, v, bias, heads_first, causal, sm_scale, window, soft_cap, as_float32(sinks)
    masks = window_right, chunk, spans, as_float32(alibi_slopes)
    more = *masks, q_lens, kv_starts, kv_lens
    if out is not None:
        return _into(operators_for(q).dense_attention_out, inputs, out, return_lse, more)
    results = operators_for(q).dense_attention(*inputs, return_lse, *more)
    return results if return_lse else results[0]


def paged_attention(
    q: Tensor,
    q_indptr: Tensor | None,
    pages: Pages,
    page_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    causal: bool = True,
    sm_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    k_scale: Scale = None,
    v_scale: Scale = None,
    window_right: int | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
) -> Any:
    """Decode, prefill or any mix of them over a paged cache that already holds the new tokens.

    The other arguments and the result are those of :func:`ragged_attention`.

    Args:
        q_indptr: None gives each sequence one row.
        pages: ``[P, 2, Hkv, S, D]``, or a pair ``(k, v)`` of ``[P, Hkv, S, D]`` views. They have
            the type of ``q``, or an FP8 type under 16-bit queries.
        page_indptr: ``[batch + 1]``, into ``page_indices``.
        page_indices: The pages of each sequence, in order.
        last_page_len: ``[batch]``: the used slots of each sequence's last page, 1 to ``S``.
        k_scale: Multiplies the stored keys: a number, or a tensor of one or of ``Hkv`` values.
        v_scale: Multiplies the stored values.
        block_table: ``[batch, max_pages]``, padded with anything. With ``kv_lens`` it takes the
            place of the three arrays above.
        kv_lens: ``[batch]``: the slots that each sequence uses.
        kv_starts: ``[batch]``, with ``block_table``: the slots before this one are padding.
    """
    # Each decode step comes through here, so the usual arguments cost no call.
    v_pages = None
    if type(pages) is not TorchTensor:
        pages, v_pages = _split("paged_attention", pages)
    if sinks is not None:
        sinks = as_float32(sinks)
    k_scales = v_scales = None
    if k_scale is not None or v_scale is not None:
        (k_scale, k_scales), (v_scale, v_scales) = split_scale(k_scale), split_scale(v_scale)
    more: tuple[Any, ...] = ()
    if not (
        window_right is chunk is spans is alibi_slopes is bias is None
        and block_table is kv_lens is kv_starts is k_scales is v_scales is None
    ):
        masks = window_right, chunk, spans, as_float32(alibi_slopes), bias
        more = *masks, block_table, kv_lens, kv_starts, k_scales, v_scales
    tensors = q, q_indptr, pages, v_pages, page_indptr, page_indices, last_page_len
    inputs = *tensors, causal, sm_scale, window, soft_cap, sinks, k_scale, v_scale
    if out is not None:
        return _into(operators_for(q).paged_attention_out, inputs, out, return_lse, more)
    results = operators_for(q).paged_attention(*inputs, return_lse, *more)
    return results if return_lse else results[0]


def mla_attention(
    q: Tensor,
    q_indptr: Tensor | None,
    pages: Tensor,
    page_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    v_head_dim: int = 512,
    causal: bool = True,
    sm_scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    kv_scale: Scale = None,
    window_right: int | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> Any:
    """:func:`paged_attention` for multi-head latent attention, in its absorbed form.

    ``q`` is ``[tokens, H, D]`` and ``pages`` is ``[P, S, D]``. All heads share one key, the whole
    row, and one value, its first ``v_head_dim`` features. ``sm_scale`` defaults to ``1 / sqrt(D)``;
    DeepSeek's models need that of their uncompressed head size, so pass it. ``kv_scale``
    multiplies the stored rows: it is the ``k_scale`` that FP8 pages were appended with.
    """
    keys = pages, page_indptr, page_indices, last_page_len
    kv_scale, kv_scales = split_scale(kv_scale)
    sinks = None if sinks is None else as_float32(sinks)
    more: tuple[Any, ...] = ()
    if not (
        window_right is chunk is spans is alibi_slopes is bias is None
        and block_table is kv_lens is kv_scales is None
    ):
        masks = window_right, chunk, spans, as_float32(alibi_slopes), bias
        more = *masks, block_table, kv_lens, kv_scales
    inputs = q, q_indptr, *keys, v_head_dim, causal, sm_scale, window, soft_cap, sinks, kv_scale
    if out is not None:
        return _into(operators_for(q).mla_attention_out, inputs, out, return_lse, more)
    results = operators_for(q).mla_attention(*inputs, return_lse, *more)
    return results if return_lse else results[0]


def append_paged_kv(
    k: Tensor,
    v: Tensor | None,
    append_indptr: Tensor | None,
    pages: Pages,
    page_indptr: Tensor | None = None,
    page_indices: Tensor | None = None,
    last_page_len: Tensor | None = None,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> None:
    """Stores new tokens as the last keys of their sequences. The page table already counts them.

    ``k`` and ``v`` are ``[tokens, Hkv, D]``, and sequence ``b`` owns the rows ``append_indptr[b]``
    to ``append_indptr[b + 1]``, or row ``b`` if that is None. For MLA's pages ``k`` is
    ``[tokens, D]`` and ``v`` is None. FP8 pages get ``x / scale``, saturating. The page table and
    the scales are as in :func:`paged_attention`.
    """
    pages, v_pages = _split("append_paged_kv", pages)
    table = page_indptr, page_indices, last_page_len
    k_scale, v_scale, k_scales, v_scales = write_scales(pages, k_scale, v_scale)
    inputs = k, v, append_indptr, pages, v_pages, *table, k_scale, v_scale
    if block_table is kv_lens is k_scales is v_scales is None:
        operators_for(k).append_paged_kv(*inputs)
    else:
        operators_for(k).append_paged_kv(*inputs, block_table, kv_lens, k_scales, v_scales)


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joins the ``(out, lse)`` of the same queries over two disjoint sets of keys.

    LSE is base 2. A side whose LSE is infinite is empty, and adds nothing. ``out`` may be ``out_a``
    or ``out_b``.
    """
    inputs = out_a, lse_a, out_b, lse_b
    if out is not None:
        return _into(operators_for(out_a).merge_states_out, inputs, out, True)
    return operators_for(out_a).merge_states(*inputs)


def _into(
    run: Callable[..., None],
    inputs: tuple[Any, ...],
    out: Tensor,
    return_lse: bool,
    more: tuple[Any, ...] = (),
) -> Any:
    if not return_lse:
        run(*inputs, out, None, *more)
        return out
    lse = empty_lse(inputs[0])
    run(*inputs, out, lse, *more)
    return out, as_kind_of(inputs[0], lse)


def _split(function: str, pages: Pages) -> tuple[Tensor, Tensor | None]:
    if not isinstance(pages, (tuple, list)):
        return pages, None
    if len(pages) != 2:
        raise ValueError(
            f"ropewalk.{function}: pages has {len(pages)} items, expected a tensor or a (k, v) pair"
        )
    return pages[0], pages[1]
