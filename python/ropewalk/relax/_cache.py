"""ropewalk's KV cache for models written with ``tvm.relax.frontend.nn``."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import kv_cache

from .. import _library
from .._cache.scale import softmax_scale
from .._cache.settings import encode
from .._functions.qk_norm import QKNorm, norm_arguments
from ._names import RelaxString

# Not super()'s: under use() the base class has our method too.
_stock_attention = inspect.unwrap(kv_cache.PagedKVCache.attention_with_fused_qkv)


class PagedKVCache(kv_cache.PagedKVCache):
    """Stands in for TVM's ``TIRPagedKVCache``, with the same arguments and methods.

    The model holds no attention kernels, so ropewalk must be loaded wherever it runs. Name this
    class in ``nn.spec.Object`` too, so that the model's functions get the methods below.
    `ropewalk.create_paged_kv_cache` describes the keywords that TVM lacks.
    """

    def __new__(cls, *args: Any, **keywords: Any) -> "PagedKVCache":
        # The exporter wraps a function's argument by calling the class with `_expr` and `_name`.
        return super().__new__(_Argument if cls is PagedKVCache and "_expr" in keywords else cls)

    def __init__(
        self,
        attn_kind: str | Sequence[str],
        max_batch_size: tvm.tirx.Var | int,
        max_total_seq_len: tvm.tirx.Var | int,
        prefill_chunk_size: tvm.tirx.Var | int,
        page_size: tvm.tirx.Var | int,
        support_sliding_window: tvm.tirx.Var | int,
        layer_partition: relax.ShapeExpr,
        num_hidden_layers: int,
        num_attention_heads: int,
        num_key_value_heads: int,
        qk_head_dim: int,
        v_head_dim: int,
        mla_original_qk_head_dim: int,
        mla_original_v_head_dim: int,
        rope_mode: kv_cache.RopeMode | int,
        rope_scale: float,
        rope_theta: float,
        rope_scaling: Mapping[str, Any] | None,
        rope_ext_factors: relax.Expr | int | None,
        rotary_dim: int | None,
        enable_disaggregation: bool,
        dtype: str,
        target: tvm.target.Target | str | None,
        name: str = "paged_kv_cache",
        *,
        layer_sliding_window_size: int = 1024,
        sliding_rope_theta: float | None = None,
        sliding_rope_scale: float | None = None,
        soft_cap: float | None = None,
        rope_scaling_length: int | None = None,
        layers: Sequence[Mapping[str, Any]] | None = None,
        window: int | None = None,
        chunk: int | None = None,
        sm_scale: float | None = None,
        attn_score_scaling_factor: float | None = None,
        kv_dtype: str | None = None,
        k_scale: float | Sequence[float] | None = None,
        v_scale: float | Sequence[float] | None = None,
        free_sliding_pages: bool = False,
        manager: str | None = None,
    ) -> None:
        if enable_disaggregation:
            raise ValueError(
                "ropewalk.relax.PagedKVCache: enable_disaggregation is true, expected false: "
                "KV transfer between machines is not supported"
            )
        kind = "llvm" if target is None else tvm.target.Target(target).kind.name
        if kind not in ("llvm", "c", "cuda"):
            raise ValueError(
                f"ropewalk.relax.PagedKVCache: target is {kind}, expected a CPU or CUDA"
            )
        mode = kv_cache.RopeMode(rope_mode)
        rope = {"rope_theta": rope_theta, "rope_scale": rope_scale, "rotary_dim": rotary_dim}
        if mode == kv_cache.RopeMode.NONE:  # such models pass placeholders, such as -1
            rope = {key: x for key, x in rope.items() if layers and x is not None and x > 0}
        settings = encode(
            num_layers=num_hidden_layers,
            num_qo_heads=num_attention_heads,
            num_kv_heads=num_key_value_heads,
            head_dim=qk_head_dim,
            rope_mode=mode.name.lower(),
            **rope,
            rope_scaling=rope_scaling or None,
            rope_scaling_length=rope_scaling_length,
            attn_kind=attn_kind,
            layer_sliding_window_size=layer_sliding_window_size,
            sliding_rope_theta=sliding_rope_theta,
            sliding_rope_scale=sliding_rope_scale,
            soft_cap=soft_cap,
            v_head_dim=v_head_dim,
            mla_original_qk_head_dim=mla_original_qk_head_dim or None,
            mla_original_v_head_dim=mla_original_v_head_dim or None,
            layers=layers and [_with_named_mode(layer) for layer in layers],
            window=window,
            chunk=chunk,
            sm_scale=sm_scale,
            attn_score_scaling_factor=attn_score_scaling_factor,
            kv_dtype=kv_dtype,
            k_scale=k_scale,
            v_scale=v_scale,
            free_sliding_pages=free_sliding_pages,
            manager=manager,
        )
        factors = getattr(rope_ext_factors, "_expr", rope_ext_factors)
        has_factors = isinstance(getattr(factors, "ty", None), relax.TensorType)
        num_factors = (rotary_dim or qk_head_dim) if has_factors else 0
        try:
            _library.function("_check_cache_settings")(settings, num_factors)
        except ValueError as error:
            reason = str(error).partition(": ")[2]
            raise ValueError(f"ropewalk.relax.PagedKVCache: {reason}") from None
        sizes = max_batch_size, max_total_seq_len, prefill_chunk_size, page_size
        # Relax would put a call with only constant arguments into a CUDA graph, where nothing can
        # be allocated. What a builtin returns does not count as constant.
        text = relax.call_pure_packed(
            "vm.builtin.copy", RelaxString(settings), ty_args=relax.AnyType()
        )
        create = relax.call_pure_packed(
            "ropewalk.create_paged_kv_cache",
            relax.ShapeExpr([*sizes, support_sliding_window]),
            layer_partition,
            text,
            relax.op.zeros((), dtype),
            factors if has_factors else relax.prim_value(0),
            ty_args=relax.AnyType(),
        )
        super().__init__(_expr=create, _name=name)

    def attention_with_fused_qkv(
        self,
        layer_id: int,
        qkv: nn.Tensor,
        num_qo_heads: int,
        sm_scale: float | None = None,
        *,
        attn_score_scaling_factor: float | None = None,
        sinks: nn.Tensor | None = None,
        qk_norm: QKNorm | None = None,
    ) -> nn.Tensor:
        """Stores K and V and attends. `attn_score_scaling_factor` multiplies 1/sqrt(head_dim).

        `sinks` holds a logit for each query head, which only adds to the softmax's sum. `qk_norm`,
        whose weights are tensors of the model, comes before RoPE in the same launch.
        """
        # As in TVM, sm_scale may be an expression whose value is known only at run time.
        if attn_score_scaling_factor is not None or not isinstance(sm_scale, tvm.tirx.Expr):
            sm_scale = softmax_scale(
                "ropewalk.relax.PagedKVCache.attention_with_fused_qkv",
                int(qkv.shape[-1]),
                sm_scale,
                attn_score_scaling_factor,
            )
        if sinks is not None or qk_norm is not None:
            name, inputs = "attention_with_fused_qkv", [qkv, _as_type(sinks, "float32")]
            if qk_norm is not None:
                subject = f"relax.PagedKVCache.{name}"
                q_weight, k_weight, eps, offset, with_v = norm_arguments(subject, qk_norm, True)
                inputs += [_as_type(q_weight, qkv.dtype), _as_type(k_weight, qkv.dtype)]
                inputs += [float(eps), float(offset), int(with_v)]
                name = "attention_with_qk_norm"
            return _attend(self, name, layer_id, sm_scale, inputs, (num_qo_heads, qkv.shape[-1]))[0]
        return _stock_attention(self, layer_id, qkv, num_qo_heads, sm_scale)

    def self_attention(
        self, layer_id: int, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, sm_scale: float
    ) -> tuple[nn.Tensor, nn.Tensor]:
        """Attention among the step's own tokens, and its LSE."""
        row = q.shape[2], v.shape[-1]
        out, lse = _attend(self, "self_attention", layer_id, sm_scale, [q, k, v], row, True)
        return out, lse

    def cross_attention(
        self, layer_id: int, q: nn.Tensor, v_head_dim: int, sm_scale: float
    ) -> tuple[nn.Tensor, nn.Tensor]:
        """Attention to the cached tokens, and its LSE."""
        row = q.shape[2], v_head_dim
        out, lse = _attend(self, "cross_attention", layer_id, sm_scale, [q], row, True)
        return out, lse

    def attention_with_shared_kv(
        self,
        source_layer_id: int,
        q: nn.Tensor,
        current_k: nn.Tensor,
        current_v: nn.Tensor,
        sm_scale: float,
    ) -> nn.Tensor:
        """Attention to the K and V of a layer that has already run in this step."""
        inputs, row = [q, current_k, current_v], (q.shape[2], current_v.shape[-1])
        return _attend(self, "attention_with_shared_kv", source_layer_id, sm_scale, inputs, row)[0]

    def append_mla_kv(self, layer_id: int, kv: nn.Tensor) -> "PagedKVCache":
        """Stores the latent K/V. Use the returned cache from here on, which orders the calls."""
        return _Argument(_expr=super().append_mla_kv(layer_id, kv)._expr, _name="paged_kv_cache")


class _Argument(PagedKVCache):
    """A cache that already exists."""

    def __init__(self, *, _expr: relax.Expr, _name: str) -> None:
        kv_cache.PagedKVCache.__init__(self, _expr=_expr, _name=_name)


def _with_named_mode(layer: Any) -> Any:
    if isinstance(layer, Mapping) and isinstance(layer.get("rope_mode"), int):
        return {**layer, "rope_mode": kv_cache.RopeMode(layer["rope_mode"]).name.lower()}
    return layer


def _as_type(x: nn.Tensor | None, dtype: str) -> Any:
    return x if x is None or x.dtype == dtype else x.astype(dtype)


def _attend(
    cache: kv_cache.PagedKVCache,
    function: str,
    layer: int,
    sm_scale: float | None,
    inputs: list[Any],
    row: tuple[int, int],
    with_lse: bool = False,
) -> list[nn.Tensor]:
    """Calls our form of a TVM builtin. `row` is the heads and features of its output."""
    (batch, length, _, _), (heads, width) = inputs[0].shape, row
    tokens = batch * length

    def argument(x: Any) -> relax.Expr:
        if not isinstance(x, nn.Tensor):
            return relax.op.null_value() if x is None else relax.prim_value(x)
        return (x.reshape(tokens, *x.shape[2:]) if x.ndim == 4 else x)._expr

    flat = [argument(x) for x in inputs]
    types = [relax.TensorType((tokens, heads, width), inputs[0].dtype)]
    if with_lse:
        types.append(relax.TensorType((tokens, heads), "float32"))
    arguments = [cache._expr, relax.prim_value(layer), relax.prim_value(sm_scale), *flat]
    builder = relax.BlockBuilder.current()
    result = builder.emit(relax.call_dps_packed(f"ropewalk.{function}", arguments, types))
    parts = [builder.emit(result[i]) for i in range(2)] if with_lse else [result]
    outputs = [nn.Tensor(_expr=part) for part in parts]
    return [x.reshape(batch, length, *x.shape[1:]) for x in outputs]
