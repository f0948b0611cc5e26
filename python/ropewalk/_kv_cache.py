"""A checked handle around TVM's paged KV cache."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import tvm_ffi

from . import _library, _scale
from ._builtins import builtin
from ._functions import tensors
from ._functions.tensors import Tensor
from ._paged_kv_cache import create_paged_kv_cache
from ._sequences import Sequences, Step, integer, refusals

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


def _keywords_of(
    function: Callable[Keywords, Any],
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Any, Keywords], Result]]:
    """Lets a type checker hold a method to the keywords of `function`."""
    return lambda method: method


class KVCache(Sequences):
    """TVM's paged KV cache, behind checks that keep it from being corrupted.

    ``KVCache(cache)`` takes an empty cache that `create_paged_kv_cache` or a compiled model made;
    from then on, change its sequences only through the handle. An operation that TVM would get
    wrong raises ValueError and changes nothing. A handle serves one thread at a time.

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
        out: Tensor | None = None,
    ) -> Tensor:
        """Applies RoPE, stores K and V, and attends. The heads of `qkv` are Q, then K, then V.

        `sm_scale` is the whole scale; `attn_score_scaling_factor` multiplies 1/sqrt(head_dim).
        """
        heads, dim = self._settings["num_qo_heads"], self._settings["head_dim"]
        scale = _scale.softmax_scale("KVCache.attention", dim, sm_scale, attn_score_scaling_factor)
        with refusals("attention"):
            layer = self._layer(layer)
            if "mla" in self._kinds:
                raise ValueError("an MLA cache has append_mla, self_attention and cross_attention")
            fused = self._tensor("qkv", qkv, heads + 2 * self._settings["num_kv_heads"], dim)
            result = self._empty(qkv, heads, dim) if out is None else out
            target = self._tensor("out", result, heads, dim, written=True)
        attend = builtin("attention_kv_cache_attention_with_fused_qkv")
        attend(self._raw, layer, scale, fused, target)
        return tensors.as_kind_of(qkv, result) if out is None else out

    def attention_with_shared_kv(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, sm_scale: float | None = None
    ) -> Tensor:
        """Attends to `layer`, which has run in this step with `k` and `v`. Stores nothing.

        With ``rope_mode="normal"``, `q` and `k` must come rotated.
        """
        with refusals("attention_with_shared_kv"):
            layer = self._layer(layer)
            self._require_stored(layer)
            if self._window_has_slid():
                raise ValueError(
                    "a window has slid, so the layer has already overwritten keys that this "
                    "call would read. Do not share K/V under windows on sequences"
                )
            inputs = [self._tensor("q", q), self._tensor("k", k), self._tensor("v", v)]
        return self._attend("attention_with_shared_kv", layer, sm_scale, q, inputs, None)[0]

    def self_attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, *, sm_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attention among the step's own tokens, and its base-2 LSE. Stores nothing."""
        with refusals("self_attention"):
            layer = self._layer(layer)
            self._check_self_attention(layer)
            inputs = [self._tensor("q", q), self._tensor("k", k), self._tensor("v", v)]
        out, lse = self._attend("self_attention", layer, sm_scale, q, inputs, inputs[2].shape[2])
        return out, lse

    def cross_attention(
        self, layer: int, q: Tensor, *, sm_scale: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attention to the pages, and its base-2 LSE.

        The pages hold the past; in a step that adds one token to each sequence, that token too.
        """
        with refusals("cross_attention"):
            layer = self._layer(layer)
            self._check_cross_attention(layer)
            inputs = [self._tensor("q", q)]
        width = self._settings["v_head_dim"]
        out, lse = self._attend("cross_attention", layer, sm_scale, q, inputs, width)
        return out, lse

    def append_mla(self, layer: int, kv: Tensor) -> None:
        """Stores MLA's latent K/V, ``[tokens, head_dim]``."""
        with refusals("append_mla"):
            layer = self._layer(layer)
            if "mla" not in self._kinds:
                raise ValueError('the cache must be created with attn_kind="mla"')
            latent = self._tensor("kv", kv, self._settings["head_dim"])
        builtin("attention_kv_cache_append_mla_kv")(self._raw, layer, latent)

    def _attend(
        self,
        name: str,
        layer: int,
        sm_scale: float | None,
        like: Tensor,
        inputs: list[tvm_ffi.Tensor],
        width: int | None,
    ) -> list[Tensor]:
        """Without `width`, the result is as wide as q and has no LSE."""
        _, heads, dim = inputs[0].shape
        scale = _scale.softmax_scale(f"KVCache.{name}", dim or 1, sm_scale, None)
        results = [self._empty(like, heads, dim if width is None else width)]
        if width is not None:
            results.append(tensors.empty_lse(like))
        outputs = [tensors.borrow(result)[0] for result in results]
        _library.function(name)(self._raw, layer, scale, *inputs, *outputs)
        return [tensors.as_kind_of(like, result) for result in results]

    def _check_self_attention(self, layer: int) -> None:
        if self._trees is None:
            return
        if self._trees.rounds > 1:
            raise ValueError("TVM has no mask for it in a tree's later steps. Use attention")
        if self._settings["attn_kind"][layer] == "mha_sliding" and self._trees.branches():
            raise ValueError('TVM has no trees for it on an "mha_sliding" layer. Use attention')

    def _check_cross_attention(self, layer: int) -> None:
        step = self._open_step()
        if step.appends_first:
            self._require_stored(layer)
        elif step.is_decode and not self._settings["support_sliding_window"]:
            raise ValueError(
                "32 or more of these sequences share the pages between two forks, and TVM would "
                "hide each one's new token. Decode them in batches of 31"
            )
        if self._window_has_slid() and layer not in self._unstored_layers():
            raise ValueError(
                f"a window has slid, and layer {layer} has already overwritten keys that this "
                "call would read. Call it before the layer's attention"
            )

    def _window_has_slid(self) -> bool:
        return any(self._ledger.records[i].has_slid for i in self._open_step().seq_ids)

    def _open_step(self) -> Step:
        if self._step is None:
            raise ValueError("no step is open. Call it inside `with cache.step(...)`")
        return self._step

    def _layer(self, layer: Any) -> int:
        self._open_step()
        return integer("layer", layer, 0, len(self._settings["attn_kind"]) - 1)

    def _require_stored(self, layer: int) -> None:
        if layer in self._unstored_layers():
            raise ValueError(f"layer {layer} has not stored this step's K/V yet. Do that first")

    def _tensor(self, name: str, value: Any, *row: int, written: bool = False) -> tvm_ffi.Tensor:
        """Checks a tensor with a row for each token of the step. Without `row`, of rank 3."""
        try:
            borrowed, writable = tensors.borrow(value)
            torch_tensor = isinstance(borrowed, tensors.TorchTensor)
            tensor = tvm_ffi.from_dlpack(borrowed.detach() if torch_tensor else borrowed)
        except (AttributeError, BufferError) as error:
            raise TypeError(
                f"{name} is a {type(value).__name__} that DLPack cannot pass, expected a tensor"
            ) from error
        shape, tokens = tuple(tensor.shape), self._open_step().tokens
        if shape != (tokens, *row) and (row or len(shape) != 3 or shape[0] != tokens):
            expected = ", ".join(map(str, (tokens, *(row or ("heads", "features")))))
            raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}]")
        if str(tensor.dtype) != self._settings["dtype"]:
            raise TypeError(f"{name} has dtype {tensor.dtype}, expected {self._settings['dtype']}")
        if tensor.device != self._device:
            raise ValueError(f"{name} is on {tensor.device}, expected {self._device}")
        if written and not writable:
            raise ValueError(f"{name} is read-only, expected a tensor that may be written")
        if torch_tensor and value.is_cuda:
            self._require_own_stream(tensors.torch.cuda.current_stream(value.device).cuda_stream)
        return tensor

    def _empty(self, like: Tensor, heads: int, dim: int) -> Tensor:
        shape = self._open_step().tokens, heads, dim
        if isinstance(like, tensors.TorchTensor):
            return like.new_empty(shape)
        if isinstance(like, np.ndarray):
            return np.empty(shape, like.dtype)
        import tvm

        return tvm.runtime.empty(shape, self._settings["dtype"], self._device)
