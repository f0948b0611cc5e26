"""Registers each function as the PyTorch operator ``torch.ops.ropewalk.<name>``."""

import ast
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import direct
from .tensors import Tensor, TorchTensor, borrow_argument, empty_like, empty_lse, empty_rows, torch

# Each operator, called as its twin in `direct` is.
dispatched = SimpleNamespace()

_NORM = "Tensor? q_weight=None, Tensor? k_weight=None, float? eps=None, float? weight_offset=None"
_ROPE = (
    "int? rotary_dim=None, bool interleave=False, float rope_scale=1.0, float rope_theta=10000.0,"
    f" str? rope_scaling=None, {_NORM}"
)
_TABLE = "int head_size, Tensor cos_sin_cache, bool is_neox=True"
_PAGE_TABLE = "Tensor? page_indptr, Tensor? page_indices, Tensor? last_page_len"
_BLOCK_TABLE = "Tensor? block_table=None, Tensor? kv_lens=None"
_OPTIONS = (
    "bool causal=True, float? sm_scale=None, int? window=None, float? soft_cap=None,"
    " Tensor? sinks=None"
)
_MASKS = "int? window_right=None, int? chunk=None, Tensor? spans=None, Tensor? alibi_slopes=None"
_BIAS = "Tensor? bias=None"
_HEAD_SCALES = "Tensor? k_scales=None, Tensor? v_scales=None"
_SCALES = "float? k_scale=None, float? v_scale=None"
_RAGGED = f"Tensor q, Tensor k, Tensor v, Tensor q_indptr, Tensor kv_indptr, {_OPTIONS}"
_PAGED = (
    f"Tensor q, Tensor? q_indptr, Tensor pages, Tensor? v_pages=None, {_PAGE_TABLE}, {_OPTIONS},"
    f" {_SCALES}"
)
_MLA = (
    f"Tensor q, Tensor? q_indptr, Tensor pages, {_PAGE_TABLE}, int v_head_dim=512, {_OPTIONS},"
    " float? kv_scale=None"
)
_MERGE = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"
_OUTPUTS = "Tensor(a!) out, Tensor(b!)? lse"


def register() -> None:
    """Does nothing without PyTorch."""
    if torch is None:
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
        f"(Tensor positions, Tensor query, Tensor key, {_TABLE}, str? mrope=None, {_NORM})"
        " -> (Tensor, Tensor)",
        lambda _, *rest: rotated(*rest),
    )
    _define(
        "apply_rope_with_cos_sin_cache_inplace",
        f"(Tensor positions, Tensor(a!) query, Tensor(b!) key, {_TABLE}, Tensor? value=None,"
        f" Tensor(c!)? k_buffer=None, Tensor(d!)? v_buffer=None, {_SCALES},"
        f" Tensor? cache_loc=None, bool? enable_pdl=None, {_HEAD_SCALES}, str? mrope=None,"
        f" {_NORM}, bool? normalize_v=None) -> ()",
    )
    _define(
        "cos_sin_cache",
        "(int rotary_dim, int max_position, float rope_theta=10000.0, str? rope_scaling=None)"
        " -> Tensor",
        lambda width, rows, *_: torch.empty(rows, width, dtype=torch.float32, device="cpu"),
        lambda *arguments: torch.from_numpy(direct.cos_sin_cache(*arguments)),
    )


def _register_attention() -> None:
    def define(name: str, inputs: str, more: str, value_width: Callable[..., int]) -> None:
        def fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            lse = empty_lse(q) if rest[inputs.count(",")] else no_lse(q)
            return empty_rows(q, value_width(q, *rest)), lse

        def run(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            out, lse = getattr(direct, name)(q, *rest)
            return out, no_lse(q) if lse is None else lse

        _define(name, f"({inputs}, bool return_lse=False, {more}) -> (Tensor, Tensor)", fake, run)
        _define(f"{name}_out", f"({inputs}, {_OUTPUTS}, {more}) -> ()")

    def no_lse(q: Tensor) -> Tensor:
        return q.new_empty(0, dtype=torch.float32)  # an operator cannot return None

    define("ragged_attention", _RAGGED, f"{_MASKS}, {_BIAS}", lambda q, k, v, *_: v.shape[-1])
    define(
        "dense_attention",
        f"Tensor q, Tensor k, Tensor v, {_BIAS}, bool heads_first=True, {_OPTIONS}",
        f"{_MASKS}, Tensor? q_lens=None, Tensor? kv_starts=None, Tensor? kv_lens=None",
        lambda q, k, v, *_: v.shape[-1],
    )
    paged = f"{_MASKS}, {_BIAS}, {_BLOCK_TABLE}"
    define(
        "paged_attention",
        _PAGED,
        f"{paged}, Tensor? kv_starts=None, {_HEAD_SCALES}",
        lambda q, _, k, v, *__: (k if v is None else v).shape[-1],
    )
    define(
        "mla_attention", _MLA, f"{paged}, Tensor? kv_scales=None", lambda *arguments: arguments[6]
    )
    _define(
        "append_paged_kv",
        "(Tensor k, Tensor? v, Tensor? append_indptr, Tensor(a!) pages, Tensor(b!)? v_pages=None,"
        f" {_PAGE_TABLE}, {_SCALES}, {_BLOCK_TABLE}, {_HEAD_SCALES}) -> ()",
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
    """``schema`` lists the arguments of the eager form; the operator takes the optional ones last.

    ``fake`` makes empty results, where there are any; ``run`` defaults to the eager form.
    """
    listed, results = schema[1:].split(") -> ")
    parameters = listed.split(", ")
    order = sorted(range(len(parameters)), key=lambda i: "=" in parameters[i])
    # Another import of this package may have defined it.
    if not hasattr(torch.ops.ropewalk, name):
        places = [order.index(i) for i in range(len(order))]
        in_order = [parameters[i] for i in order]
        _add_operator(name, in_order, results, places, fake, run or getattr(direct, name))
    operator = getattr(torch.ops.ropewalk, name)

    def call(*arguments: Any) -> Any:
        arguments += (None,) * (len(order) - len(arguments))
        return operator(*[_for_dispatcher(name, parameters[i], arguments[i]) for i in order])

    def call_with_plain_errors(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*arguments)
        try:
            return call(*arguments)
        except RuntimeError as error:
            if "Expected a value of type" not in str(error):
                raise
            raise TypeError(str(error).splitlines()[0].replace("::", ".", 1)) from None

    setattr(dispatched, name, call_with_plain_errors)


def _add_operator(
    name: str,
    parameters: list[str],
    results: str,
    places: list[int],
    fake: Callable[..., Any] | None,
    run: Callable[..., Any],
) -> None:
    """``places`` says where in ``parameters`` each argument of ``fake`` and ``run`` stands."""
    # Older versions fail on a written argument that their dispatcher left out.
    if torch.__version__ < "2.13" and any("!" in p and "=" in p for p in parameters):
        parameters = [parameter.partition("=")[0] for parameter in parameters]
    schema = f"({', '.join(parameters)}) -> {results}"
    defaults = tuple(ast.literal_eval(p.partition("=")[2] or "None") for p in parameters)

    def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
        def implementation(*arguments: Any) -> Any:
            # The dispatcher leaves out trailing arguments that equal their defaults.
            complete = arguments + defaults[len(arguments) :]
            return function(*[complete[place] for place in places])

        return implementation

    written = [_name_of(parameter) for parameter in parameters if "!" in parameter]
    operator = torch.library.custom_op(
        f"ropewalk::{name}", adapted(run), mutates_args=written, schema=schema
    )
    if fake is not None:
        operator.register_fake(adapted(fake))


def _name_of(parameter: str) -> str:
    return parameter.split()[1].partition("=")[0]


def _for_dispatcher(function: str, parameter: str, value: Any) -> Any:
    """It takes only PyTorch's tensors and Python's numbers."""
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        return value.item()
    if torch.compiler.is_compiling():
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    if isinstance(value, TorchTensor) or not hasattr(value, "__dlpack__"):
        return value
    subject = f"ropewalk.{function}: {_name_of(parameter)}"
    return torch.from_dlpack(borrow_argument(subject, value, written="!" in parameter))
