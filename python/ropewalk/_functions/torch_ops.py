"""Registers each function as the PyTorch operator ``torch.ops.ropewalk.<name>``."""

from collections.abc import Callable
from typing import Any

from . import direct
from .tensors import Tensor, empty_like, empty_lse, empty_rows, torch

_ROPE = (
    "int? rotary_dim=None, bool interleave=False, float rope_scale=1.0, float rope_theta=10000.0,"
    " str? rope_scaling=None"
)
_TABLE = "int head_size, Tensor cos_sin_cache, bool is_neox=True"
_PAGE_TABLE = "Tensor page_indptr, Tensor page_indices, Tensor last_page_len"
_OPTIONS = "bool causal, float? sm_scale, int? window, float? soft_cap, Tensor? sinks"
_SCALES = "float? k_scale, float? v_scale"
_RAGGED = f"Tensor q, Tensor k, Tensor v, Tensor q_indptr, Tensor kv_indptr, {_OPTIONS}"
_PAGED = (
    f"Tensor q, Tensor q_indptr, Tensor pages, Tensor? v_pages, {_PAGE_TABLE}, {_OPTIONS},"
    f" {_SCALES}"
)
_MLA = (
    f"Tensor q, Tensor q_indptr, Tensor pages, {_PAGE_TABLE}, int v_head_dim, bool causal,"
    " float? sm_scale, float? kv_scale"
)
_MERGE = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"
_OUTPUTS = "Tensor(a!) out, Tensor(b!)? lse"


def register() -> None:
    """Does nothing without PyTorch, or when another import of this package has done it."""
    if torch is None or hasattr(torch.ops.ropewalk, "merge_states"):
        return
    _register_rope()
    _register_attention()


def _register_rope() -> None:
    def rotated(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return empty_like(q), empty_like(k)

    for name, positions in [
        ("apply_rope_pos_ids", "Tensor pos_ids"),
        ("apply_rope", "Tensor indptr, Tensor offsets"),
    ]:
        _define(name, f"(Tensor q, Tensor k, {positions}, {_ROPE}) -> (Tensor, Tensor)", rotated)
        _define(f"{name}_inplace", f"(Tensor(a!) q, Tensor(b!) k, {positions}, {_ROPE}) -> ()")
    _define(
        "rotary_embedding", f"(Tensor positions, Tensor(a!) query, Tensor(b!)? key, {_TABLE}) -> ()"
    )
    _define(
        "apply_rope_with_cos_sin_cache",
        f"(Tensor positions, Tensor query, Tensor key, {_TABLE}) -> (Tensor, Tensor)",
        lambda _, *rest: rotated(*rest),
    )
    _define(
        "apply_rope_with_cos_sin_cache_inplace",
        # No defaults: PyTorch 2.11 fails on a written argument that its dispatcher left out.
        "(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache,"
        " bool is_neox, Tensor? value, Tensor(c!)? k_buffer, Tensor(d!)? v_buffer,"
        f" {_SCALES}, Tensor? cache_loc, bool? enable_pdl) -> ()",
    )
    _define(
        "cos_sin_cache",
        "(int rotary_dim, int max_position, float rope_theta=10000.0, str? rope_scaling=None)"
        " -> Tensor",
        lambda width, rows, *_: torch.empty(rows, width, dtype=torch.float32, device="cpu"),
        lambda *arguments: torch.from_numpy(direct.cos_sin_cache(*arguments)),
    )


def _register_attention() -> None:
    def define(name: str, inputs: str, value_width: Callable[..., int]) -> None:
        def fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            return empty_rows(q, value_width(q, *rest)), empty_lse(q) if rest[-1] else no_lse(q)

        def run(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            out, lse = getattr(direct, name)(q, *rest)
            return out, no_lse(q) if lse is None else lse

        _define(name, f"({inputs}, bool return_lse) -> (Tensor, Tensor)", fake, run)
        _define(f"{name}_out", f"({inputs}, {_OUTPUTS}) -> ()")

    def no_lse(q: Tensor) -> Tensor:
        return q.new_empty(0, dtype=torch.float32)  # an operator cannot return None

    define("ragged_attention", _RAGGED, lambda q, k, v, *_: v.shape[-1])
    define("paged_attention", _PAGED, lambda q, _, k, v, *__: (k if v is None else v).shape[-1])
    define("mla_attention", _MLA, lambda *arguments: arguments[6])
    _define(
        "append_paged_kv",
        "(Tensor k, Tensor? v, Tensor append_indptr, Tensor(a!) pages, Tensor(b!)? v_pages,"
        f" {_PAGE_TABLE}, {_SCALES}) -> ()",
    )
    _define("merge_states_out", f"({_MERGE}, {_OUTPUTS}) -> ()")
    _define(
        "merge_states",
        f"({_MERGE}) -> (Tensor, Tensor)",
        lambda out_a, *_: (empty_like(out_a), empty_lse(out_a)),
    )


def _define(
    name: str,
    schema: str,
    fake: Callable[..., Any] | None = None,
    run: Callable[..., Any] | None = None,
) -> None:
    """``fake`` makes empty results, where there are any; ``run`` defaults to the eager form."""
    parameters = torch._C.parse_schema(name + schema).arguments
    defaults = tuple(parameter.default_value for parameter in parameters)
    eager = run or getattr(direct, name)

    def implementation(*arguments: Any) -> Any:
        # The dispatcher leaves out trailing arguments that equal their defaults.
        return eager(*arguments, *defaults[len(arguments) :])

    written = [p.name for p in parameters if p.alias_info is not None]
    operator = torch.library.custom_op(
        f"ropewalk::{name}", implementation, mutates_args=written, schema=schema
    )
    if fake is not None:
        operator.register_fake(fake)
