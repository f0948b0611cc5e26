"""TVM's runtime under the switch: whichever cache a compiled library asks for, it gets ours."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi

from .. import _library
from .._cache.settings import encode
from . import settings
from .imports import Change
from .rotation import rotation_of

_logger = logging.getLogger("ropewalk")
_KINDS = {0: "mha", 1: "mla", 3: "mha_sliding"}
_MODES = "none", "normal", "inline"


def _replace_creators(module: Any) -> Iterator[Change]:
    _library.function("create_paged_kv_cache")  # Python's own callers keep this one.
    yield _wrapped("ropewalk.create_paged_kv_cache", _create_ours)
    yield _wrapped("vm.builtin.paged_attention_kv_cache_create", _create_in_place_of_tvms)


@contextlib.contextmanager
def _wrapped(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    replace, stock = _library.function("_replace_global"), tvm_ffi.get_global_func(name)
    metadata = json.dumps(tvm_ffi.get_global_func_metadata(name))
    replace(name, functools.partial(wrapper, stock), metadata)
    try:
        yield
    finally:
        replace(name, stock, metadata)


def _create_ours(
    create: tvm_ffi.Function, sizes: Any, stages: Any, text: str, example: Any, factors: Any
) -> Any:
    cache = json.loads(text)
    if changes := settings.changes_to({"rope_mode": "none"} | cache):
        text = encode(**cache | changes)
    result = create(sizes, stages, text, example, factors)
    _announce(cache | changes, sizes[1], example, "")
    return result


def _create_in_place_of_tvms(stock: tvm_ffi.Function, *args: Any) -> Any:
    # A VM keeps this function after use() has ended. With manager="tvm" the slots are ours already.
    if not settings.OPEN or _library.function("append").same_as(args[min(13, len(args) - 1)]):
        return stock(*args)
    try:
        cache = _describe(args)
        cache |= settings.in_place_of_tvms(cache)
        text = encode(**cache)
        sizes = tvm_ffi.Shape(args[0][:5])
        result = _library.function("create_paged_kv_cache")(sizes, args[1], text, args[12], None)
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error).strip().removeprefix("ropewalk.create_paged_kv_cache: ")
        if settings.current().keys() - {"rewrite"}:
            raise ValueError(
                f"ropewalk cannot serve this KV cache with the given settings: {reason}"
            ) from None
        _logger.warning("ropewalk leaves this KV cache on the library's own kernels: %s", reason)
        return stock(*args)
    note = ", in place of the library's own kernels"
    if theta := cache.get("sliding_rope_theta"):  # It may be a guess.
        note += f"; its sliding layers have a base of {theta:g} (sliding_rope_theta)"
    _announce(cache, sizes[1], args[12], note)
    return result


def _describe(args: tuple[Any, ...]) -> settings.Settings:
    if len(args) not in (28, 29):
        raise ValueError(f"it is created with {len(args)} arguments, expected those of TVM 0.27")
    sizes, _, qo_heads, kv_heads, head_dim, v_head_dim, kinds, transfers, mode = args[:9]
    scale, theta, factors, example = args[9:13]
    if transfers:
        raise ValueError("KV transfer between machines is not supported")
    cache = {
        "num_layers": len(kinds),
        "num_qo_heads": qo_heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "v_head_dim": v_head_dim,
        "attn_kind": [_KINDS.get(kind, f"kind {kind}") for kind in kinds],
        "layer_sliding_window_size": sizes[5] if len(sizes) > 5 else None,
        "rope_mode": _MODES[mode],
        "rope_theta": None,
    }
    if _MODES[mode] == "none":
        return cache
    if isinstance(factors, tvm_ffi.Tensor):
        raise ValueError(
            "its longrope picks the factors by the size of each step, which ours does not; "
            "compile it again under the switch"
        )
    return cache | rotation_of(args[24], example, qo_heads, kv_heads, head_dim, theta, scale)


def _announce(cache: settings.Settings, capacity: int, example: Any, note: str) -> None:
    # Nothing stops a sequence from outgrowing the frequencies that were chosen for it.
    if (length := cache.get("rope_scaling_length") or capacity) < capacity:
        note += f"; its RoPE suits texts of up to {length} tokens (rope_scaling_length)"
    # A warning, because that level shows without any setup.
    _logger.warning(
        "ropewalk serves this KV cache (%s layers, %s/%s heads of %s, %s on %s)%s",
        *(cache[name] for name in ("num_layers", "num_qo_heads", "num_kv_heads", "head_dim")),
        example.dtype,
        example.device,
        note,
    )


CHANGES = {"tvm": _replace_creators}
