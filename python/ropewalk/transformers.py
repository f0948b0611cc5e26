"""Importing this module gives transformers `attn_implementation="ropewalk"`."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from . import dense_attention
from ._functions.padding import padded_heads

__all__: list[str] = []

_REFUSED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "the weights are never stored",
    "block_indices": "sparse attention is not implemented",
}
_COMPARED_AT_ONCE = 1 << 24  # elements of a mask


class _RangeMask(Tensor):
    """Eager attention's mask, where keywords of `dense_attention` can say the same.

    Its elements are computed only if they are read, as by a model with attention of its own.
    """

    keywords: dict[str, Any]
    build: Callable[[], Tensor]

    # PyTorch has no public name for this, which sends every operator to __torch_dispatch__.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @cached_property
    def elements(self) -> Tensor:
        self.keywords = {}  # The reader may change them.
        return self.build()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.elements, (args, kwargs or {}))
        return function(*args, **kwargs)


def _mask(**arguments: Any) -> Tensor | None:
    build = partial(eager_mask, **arguments)
    causal = bool(arguments.get("allow_is_causal_skip"))
    # A model forbids both skips if it adds to the pattern, or will compile with the mask.
    is_plain = causal or arguments.get("allow_is_bidirectional_skip")
    padding = arguments.get("attention_mask")
    if not is_plain or is_tracing(padding):
        return build()
    # This hides the slots beyond the mask, which a static cache has not written.
    padding = prepare_padding_mask(padding, arguments["kv_length"], arguments.get("kv_offset", 0))
    if not (causal or arguments.get("local_size")) and (padding is None or padding.all()):
        return None  # as for eager attention
    if not (keywords := _as_ranges(arguments, padding, causal)):
        return build()
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    mask = Tensor._make_wrapper_subclass(
        _RangeMask, shape, dtype=arguments["dtype"], device=arguments["device"]
    )
    mask.keywords, mask.build = keywords, partial(build, allow_is_bidirectional_skip=False)
    return mask


def _as_ranges(
    arguments: dict[str, Any], padding: Tensor | None, causal: bool
) -> dict[str, Any] | None:
    """Guesses the keywords from the padding and the window, and compares them with the mask."""
    batch, rows, keys = (arguments[key] for key in ("batch_size", "q_length", "kv_length"))
    first_row, first_key = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    device, size = arguments["device"], arguments.get("local_size")
    slots = torch.arange(keys, device=device)
    # A static cache has slots beyond the last row.
    used = (slots + first_key < first_row + rows) | (not causal)
    if padding is not None:
        used = used & padding[:, first_key : first_key + keys]
    used = used.expand(batch, keys).bool()
    starts = (used.cumsum(1) == 0).sum(1)
    ends = starts + used.sum(1)
    left, right = (size - 1, 0) if size and causal else (size, 0 if causal else size)

    step = max(_COMPARED_AT_ONCE // max(batch * keys, 1), 1)
    for start in range(0, rows, step):
        part = {"q_length": min(step, rows - start), "q_offset": first_row + start}
        part |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        own = (
            ends[:, None, None]
            - rows
            + start
            + torch.arange(part["q_length"], device=device)[:, None]
        )
        low, high = starts[:, None, None], ends[:, None, None] - 1
        low = low if left is None else low.maximum(own - left)
        high = high if right is None else high.minimum(own + right)
        seen: Any = sdpa_mask(**arguments | part)
        if (seen[:, 0] != (low <= slots) & (slots <= high)).any():
            return None
    return {
        "causal": causal,
        "window": None if left is None else left + 1,
        "window_right": None if causal else right,
        "kv_starts": starts.int(),
        "kv_lens": ends.int(),
    }


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, length, features]`, and gives `[batch, length, heads, features]`."""
    subject = 'attn_implementation="ropewalk"'
    if dropout:
        raise ValueError(f"{subject}: dropout is {dropout}, expected 0; call model.eval()")
    for name, reason in _REFUSED.items():
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{subject}: {name} is set, but {reason}; use "eager"')

    keywords: dict[str, Any] = {"causal": False}
    if isinstance(attention_mask, _RangeMask):
        fits = attention_mask.shape == (len(query), 1, query.shape[2], key.shape[2])
        if fits and attention_mask.keywords:
            keywords, attention_mask = attention_mask.keywords, None
        else:
            attention_mask = attention_mask.elements
    elif attention_mask is None and (
        getattr(module, "is_causal", False) if is_causal is None else is_causal
    ):
        keywords = {"causal": True, "window": sliding_window}

    dtype = query.dtype
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
    batch = max(len(query), len(key))  # Learned queries have a batch of 1.
    q, k, v = (
        padded_heads(x.to(dtype).expand(batch, -1, -1, -1).transpose(1, 2))
        for x in (query, key, value)
    )
    result = dense_attention(
        q,
        k,
        v,
        heads_first=False,
        sm_scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        soft_cap=softcap,
        sinks=None if s_aux is None else s_aux.flatten(),
        bias=_bias(attention_mask, position_bias, key.shape[2], dtype),
        return_lse=sinks is not None,
        **keywords,
    )
    if sinks is not None:  # One for each row, where the kernels take one for each head.
        out, lse = result
        result = (out * torch.sigmoid(lse[..., None] * math.log(2) - sinks.transpose(1, 2))).to(
            dtype
        )
    return result[..., : value.shape[-1]].contiguous(), None


def _bias(mask: Tensor | None, bias: Tensor | None, keys: int, dtype: torch.dtype) -> Tensor | None:
    if mask is not None:
        mask = mask[..., :keys]
        if bias is None:
            bias = mask
        else:
            bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    if bias is None:
        return None
    if bias.dtype not in (dtype, torch.bool):
        bias = bias.float()
    bias = bias.expand(*bias.shape[:-1], keys)
    return bias if bias.stride(-1) == 1 else bias.contiguous()


AttentionInterface.register("ropewalk", _attention)
AttentionMaskInterface.register("ropewalk", _mask)
