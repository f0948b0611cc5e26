"""A Python handle around a paged KV cache."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from .. import _library
from .._functions import tensors
from .._functions.peer_forms import as_float32
from .._functions.qk_norm import QKNorm, norm_arguments
from .._functions.tensors import Tensor
from .create import create_paged_kv_cache
from .scale import softmax_scale
from .sequences import Sequences, builtin, integer

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


def _keywords_of(
    function: Callable[Keywords, Any],
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Any, Keywords], Result]]:
    """Lets a type checker hold a method to the keywords of `function`."""
    return lambda method: method


class KVCache(Sequences):
    """A paged KV cache that `create_paged_kv_cache` or a compiled model made.

    An operation that fails or is interrupted changes nothing. A cache serves one thread at a time.
    Tensors are any DLPack tensors, ``[tokens, heads, features]``; results are of the same kind.
    """

    @classmethod
    @_keywords_of(create_paged_kv_cache)
    def create(cls, **settings: Any) -> "KVCache":
        """Takes the keywords of `create_paged_kv_cache`."""
        return cls(create_paged_kv_cache(**settings))

    def attention(
        self,
        layer: int,
        qkv: Tensor,
        *,
        sm_scale: float | None = None,
        attn_score_scaling_factor: float | None = None,
        sinks: Tensor | None = None,
        qk_norm: QKNorm | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Applies RoPE, stores K and V, and attends. The heads of `qkv` are Q, then K, then V.

        `sm_scale` replaces 1/sqrt(head_dim); `attn_score_scaling_factor` multiplies it. `sinks`
        holds a logit for each query head, which only adds to the softmax's sum.
        `qk_norm` comes before RoPE, in the same launch.
        """
        layer, (heads, dim) = self._layer("attention", layer)
        scale = softmax_scale("KVCache.attention", dim, sm_scale, attn_score_scaling_factor)
        fused = self._rows("attention", "qkv", qkv)
        result = self._empty(qkv, fused, heads, dim) if out is None else out
        target = self._rows("attention", "out", result, written=True)
        logits = None if sinks is None else _borrow("attention", "sinks", as_float32(sinks))
        if qk_norm is not None:
            q_weight, k_weight, *numbers = norm_arguments("KVCache.attention", qk_norm, True)
            weights = [
                None if weight is None else _borrow("attention", name, weight)
                for name, weight in (("q_weight", q_weight), ("k_weight", k_weight))
            ]
            attend = _library.function("attention_with_qk_norm")
            attend(self._raw, layer, scale, fused, logits, *weights, *numbers, target)
        elif sinks is None:
            attend = builtin("attention_kv_cache_attention_with_fused_qkv")
            attend(self._raw, layer, scale, fused, target)
        else:
            attend = _library.function("attention_with_fused_qkv")
            attend(self._raw, layer, scale, fused, logits, target)
        return tensors.as_kind_of(qkv, result) if out is None else out

    def attention_with_shared_kv(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, sm_scale: float | None = None
    ) -> Tensor:
        """Attends to `layer`, which has run in this step with `k` and `v`. Stores nothing.

        With ``rope_mode="normal"``, `q` and `k` must come rotated.
        """
        return self._attend("attention_with_shared_kv", layer, sm_scale, False, q=q, k=k, v=v)[0]

    def self_attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, sm_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attention among the step's own tokens, and its base-2 LSE. Stores nothing."""
        out, lse = self._attend("self_attention", layer, sm_scale, True, q=q, k=k, v=v)
        return out, lse

    def cross_attention(
        self, layer: int, q: Tensor, *, sm_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attention to the past, and its base-2 LSE.

        In a step that adds one token to each sequence, it covers that token too, unless
        `self_attention` has run on this layer.
        """
        out, lse = self._attend("cross_attention", layer, sm_scale, True, q=q)
        return out, lse

    def append_mla(self, layer: int, kv: Tensor) -> None:
        """Stores MLA's latent K/V, ``[tokens, head_dim]``."""
        layer, _ = self._layer("append_mla", layer)
        latent = self._rows("append_mla", "kv", kv, rank=2)
        builtin("attention_kv_cache_append_mla_kv")(self._raw, layer, latent)

    def _attend(
        self, method: str, layer: int, sm_scale: float | None, with_lse: bool, **given: Tensor
    ) -> list[Tensor]:
        layer, (_, width) = self._layer(method, layer)
        inputs = {name: self._rows(method, name, value) for name, value in given.items()}
        _, heads, dim = inputs["q"].shape
        scale = softmax_scale(f"KVCache.{method}", dim or 1, sm_scale, None)
        width = inputs["v"].shape[2] if "v" in inputs else width
        results = [self._empty(given["q"], inputs["q"], heads, width)]
        if with_lse:
            results.append(tensors.empty_lse(given["q"]))
        outputs = [tensors.borrow(result)[0] for result in results]
        _library.function(method)(self._raw, layer, scale, *inputs.values(), *outputs)
        return [tensors.as_kind_of(given["q"], result) for result in results]

    def _layer(self, method: str, layer: Any) -> tuple[int, tuple[int, int]]:
        """The layer's number, and the heads and features of its output."""
        if not self._in_step():
            raise ValueError(
                f"ropewalk.KVCache.{method}: no step is open. Call it inside `with cache.step(...)`"
            )
        outputs = self._opened["outputs"]
        layer = integer(method, "layer", layer, 0, len(outputs) - 1)
        return layer, outputs[layer]

    def _rows(
        self, method: str, name: str, value: Any, rank: int = 3, written: bool = False
    ) -> Any:
        tensor = _borrow(method, name, value, written)
        # The cache checks the rest, but would take further rows for padding.
        if len(shape := tensor.shape) != rank or shape[0] > self._tokens:
            raise ValueError(
                f"ropewalk.KVCache.{method}: {name} has shape {list(shape)}, "
                f"expected {rank} dimensions, the first of {self._tokens} tokens"
            )
        return tensor

    def _empty(self, like: Tensor, borrowed: Any, heads: int, dim: int) -> Tensor:
        shape = borrowed.shape[0], heads, dim
        if isinstance(like, tensors.TorchTensor):
            return like.new_empty(shape)
        if isinstance(like, np.ndarray):
            return np.empty(shape, like.dtype)
        import tvm

        return tvm.runtime.empty(shape, borrowed.dtype, borrowed.device)


def _borrow(method: str, name: str, value: Any, written: bool = False) -> Any:
    subject = f"ropewalk.KVCache.{method}: {name}"
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{subject} is a {type(value).__name__}, expected a tensor")
    return tensors.borrow_argument(subject, value, written)
