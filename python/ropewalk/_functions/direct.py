"""The eager form of each operator: allocates what it returns and runs the global function.

``*rest`` is handed on unchanged.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .kernel import Kernel
from .tensors import MAX_COUNT, Tensor, as_kind_of, empty_like, empty_lse, empty_rows, width_of

_MAX_ROTARY_DIM = 1024
_MAX_LATENT_VALUE_DIM = 512

apply_rope_pos_ids_inplace = Kernel("apply_rope_pos_ids_inplace").run
apply_rope_inplace = Kernel("apply_rope_inplace").run
rotary_embedding = Kernel("rotary_embedding").run
apply_rope_with_cos_sin_cache_inplace = Kernel("apply_rope_with_cos_sin_cache_inplace").run
append_paged_kv = Kernel("append_paged_kv").run
ragged_attention_out = Kernel("ragged_attention").run
paged_attention_out = Kernel("paged_attention").run
dense_attention_out = Kernel("dense_attention").run
merge_states_out = Kernel("merge_states").run
_mla_attention_out = Kernel("mla_attention").run

_ragged_attention = Kernel("ragged_attention", new_outputs=True).run
_paged_attention = Kernel("paged_attention", new_outputs=True).run
_dense_attention = Kernel("dense_attention", new_outputs=True).run
_mla_attention = Kernel("mla_attention", new_outputs=True).run
_apply_rope_pos_ids = Kernel("apply_rope_pos_ids", new_outputs=True).run
_apply_rope = Kernel("apply_rope", new_outputs=True).run
_apply_rope_with_cos_sin_cache = Kernel("apply_rope_with_cos_sin_cache", new_outputs=True).run
_cos_sin_cache = Kernel("cos_sin_cache", new_outputs=True).run


def apply_rope_pos_ids(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out = empty_like(q), empty_like(k)
    _apply_rope_pos_ids(q, k, *rest[:6], q_out, k_out, *rest[6:])
    return as_kind_of(q, q_out), as_kind_of(k, k_out)


def apply_rope(q: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out = empty_like(q), empty_like(k)
    _apply_rope(q, k, *rest[:7], q_out, k_out, *rest[7:])
    return as_kind_of(q, q_out), as_kind_of(k, k_out)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    query_out, key_out = empty_like(query), empty_like(key)
    _apply_rope_with_cos_sin_cache(positions, query, key, *rest[:3], query_out, key_out, *rest[3:])
    return as_kind_of(query, query_out), as_kind_of(key, key_out)


def cos_sin_cache(rotary_dim: int, max_position: int, *rest: Any) -> np.ndarray:
    _check_size("cos_sin_cache", "rotary_dim", rotary_dim, 2, _MAX_ROTARY_DIM)
    _check_size("cos_sin_cache", "max_position", max_position, 0, MAX_COUNT)
    table = np.empty((max_position, rotary_dim), np.float32)
    _cos_sin_cache(*rest, table)
    return table


def ragged_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _attend(_ragged_attention, width_of(arguments[2]), arguments, 10)


def dense_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _attend(_dense_attention, width_of(arguments[2]), arguments, 10)


def paged_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    values = arguments[2] if arguments[3] is None else arguments[3]
    return _attend(_paged_attention, width_of(values), arguments, 14)


def mla_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    v_head_dim = arguments[6]
    _check_size("mla_attention", "v_head_dim", v_head_dim, 8, _MAX_LATENT_VALUE_DIM)
    return _attend(_mla_attention, v_head_dim, arguments[:6] + arguments[7:], 12)


def mla_attention_out(*arguments: Any) -> None:
    v_head_dim, out = arguments[6], arguments[13]
    if getattr(out, "ndim", 3) == 3 and width_of(out) not in (0, v_head_dim):
        raise ValueError(
            f"ropewalk.mla_attention: out is {width_of(out)} wide, "
            f"expected v_head_dim, {v_head_dim!r}"
        )
    _mla_attention_out(*arguments[:6], *arguments[7:])


def merge_states(out_a: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = empty_like(out_a), empty_lse(out_a)
    merge_states_out(out_a, *rest, out, lse)
    return as_kind_of(out_a, out), as_kind_of(out_a, lse)


def _attend(
    run: Callable[..., None], width: int, arguments: tuple[Any, ...], outputs_at: int
) -> tuple[Tensor, Tensor]:
    """The first of ``arguments`` is q, and that at ``outputs_at`` is ``return_lse``."""
    q = arguments[0]
    out = empty_rows(q, width)
    lse = empty_lse(q) if arguments[outputs_at] else None
    run(*arguments[:outputs_at], out, lse, *arguments[outputs_at + 1 :])
    if type(out) is type(q):
        return out, lse
    return as_kind_of(q, out), None if lse is None else as_kind_of(q, lse)


def _check_size(function: str, name: str, size: Any, low: int, high: int) -> None:
    """For the sizes that we allocate by before the kernel can check them."""
    if isinstance(size, bool) or not isinstance(size, int | np.integer):
        raise TypeError(f"ropewalk.{function}: {name} is {size!r}, expected an int")
    if not low <= size <= high:
        raise ValueError(f"ropewalk.{function}: {name} is {size}, expected {low} to {high}")
