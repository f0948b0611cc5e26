"""One Relax decoder for every family. Attention and RoPE happen inside the paged KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode

from ropewalk._models.compiler import layers, matmul
from ropewalk._models.config import DecoderConfig
from ropewalk._models.parameters import parameter_specs
from ropewalk._models.target import Target

PER_TOKEN = "ropewalk.per_token"  # Marks a kernel whose first loop is over independent tokens.


def _apply(function: Callable[..., Any], *tensors: nn.Tensor, **constants: Any) -> nn.Tensor:
    # Equal calls give equal kernels, which the module keeps once: depth adds nothing to compile.
    return nn.tensor_expr_op(
        partial(function, **constants), function.__name__, list(tensors), attrs={PER_TOKEN: True}
    )


class Decoder(nn.Module):
    """The residual stream is float32 throughout; so is everything else on the CPU but the cache."""

    def __init__(
        self,
        config: DecoderConfig,
        target: Target,
        tvm_target: tvm.target.Target,
        cache_class: type[PagedKVCache],
    ) -> None:
        self.config = config
        self.target = target
        self.tvm_target = tvm_target
        self.cache_class = cache_class
        self.operand_dtype = "float32" if target.device == "cpu" else target.dtype
        self.specs = {spec.name: spec for spec in parameter_specs(config)}
        for spec in self.specs.values():
            setattr(
                self, spec.name, nn.Parameter(spec.stored_shape(target), spec.stored_dtype(target))
            )

    def create_kv_cache(
        self,
        max_batch_size: Any,
        max_total_seq_len: Any,
        prefill_chunk_size: Any,
        page_size: Any,
        support_sliding_window: Any,
    ) -> PagedKVCache:
        config, rope = self.config, self.config.rope
        return self.cache_class(
            attn_kind=[
                "mha_sliding" if layer in config.sliding_layers else "mha"
                for layer in range(config.num_layers)
            ],
            max_batch_size=max_batch_size,
            max_total_seq_len=max_total_seq_len,
            prefill_chunk_size=prefill_chunk_size,
            page_size=page_size,
            support_sliding_window=support_sliding_window,
            layer_partition=relax.ShapeExpr([0, config.num_layers]),
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.num_heads,
            num_key_value_heads=config.num_kv_heads,
            qk_head_dim=config.head_dim,
            v_head_dim=config.head_dim,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL if rope else RopeMode.NONE,
            rope_scale=1,
            rope_theta=rope.theta if rope else 10000,
            rope_scaling=rope.scaling if rope else {},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=rope.rotary_dim if rope else config.head_dim,
            enable_disaggregation=False,
            dtype=self.target.dtype,
            target=self.tvm_target,
            layer_sliding_window_size=config.window or 1024,
        )

    def forward(self, tokens: nn.Tensor, rows: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Run one step's tokens, sequence after sequence, and give the logits of `rows`."""
        return self._forward(tokens, rows, cache, few_rows=False)

    def forward_short(self, tokens: nn.Tensor, rows: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """The same for a GPU, faster when there are only a few tokens."""
        return self._forward(tokens, rows, cache, few_rows=True)

    def export(self) -> tvm.IRModule:
        step = {
            "tokens": nn.spec.Tensor(["num_tokens"], "int32"),
            "rows": nn.spec.Tensor(["num_rows"], "int32"),
            "cache": nn.spec.Object(object_type=self.cache_class),
            "$": {"param_mode": "packed", "effect_mode": "none"},
        }
        spec = {
            "forward": dict(step),  # The exporter takes "$" out of the dict that it gets.
            "create_kv_cache": {
                "max_batch_size": int,
                "max_total_seq_len": int,
                "prefill_chunk_size": int,
                "page_size": int,
                "support_sliding_window": int,
                "$": {"param_mode": "none", "effect_mode": "none"},
            },
        }
        if self.target.device == "cuda":
            spec["forward_short"] = dict(step)
        return self.export_tvm(spec)[0]

    def _forward(
        self, tokens: nn.Tensor, rows: nn.Tensor, cache: PagedKVCache, few_rows: bool
    ) -> nn.Tensor:
        config = self.config
        x = _apply(layers.lookup, self._parameter("embedding.weight"), tokens)
        if config.rope is None:
            positions = cache.get_query_positions(tokens.shape[0])
            learned = _apply(layers.lookup, self._parameter("positions.weight"), positions)
            x = _apply(layers.add, x, learned)
        for layer in range(config.num_layers):
            normed = self._norm(f"layers.{layer}.attention_norm", x)
            attended = _apply(layers.add, x, self._attention(layer, normed, cache, few_rows))
            if not config.shared_norm:
                normed = self._norm(
                    f"layers.{layer}.mlp_norm", x if config.parallel_residual else attended
                )
            x = _apply(layers.add, attended, self._mlp(layer, normed, few_rows))
        x = self._norm("final_norm", _apply(layers.lookup, x, rows))
        matrix = "embedding" if config.tied_embeddings else "head"
        logits = self._linear("head", x, few_rows=True, matrix=matrix)
        if config.logit_scale != 1:
            logits = _apply(layers.scale, logits, factor=config.logit_scale, dtype="float32")
        return logits

    def _attention(
        self, layer: int, x: nn.Tensor, cache: PagedKVCache, few_rows: bool
    ) -> nn.Tensor:
        config, dtype, tokens = self.config, self.target.dtype, x.shape[0]
        heads = (config.num_heads + 2 * config.num_kv_heads, config.head_dim)
        if config.qk_norm:
            qkv = self._linear(f"layers.{layer}.qkv", x, few_rows).reshape(tokens, *heads)
            weight = self._parameter(f"layers.{layer}.qk_norm.weight")
            qkv = _apply(layers.qk_norm, qkv, weight, epsilon=config.norm_epsilon, dtype=dtype)
        else:
            qkv = self._linear(f"layers.{layer}.qkv", x, few_rows, out_dtype=dtype)
        out = cache.attention_with_fused_qkv(
            layer, qkv.reshape(1, tokens, *heads), config.num_heads, sm_scale=config.sm_scale(layer)
        ).reshape(tokens, config.num_heads * config.head_dim)
        if dtype != self.operand_dtype:
            out = _apply(layers.scale, out, factor=1.0, dtype=self.operand_dtype)
        return self._linear(f"layers.{layer}.output", out, few_rows)

    def _mlp(self, layer: int, x: nn.Tensor, few_rows: bool) -> nn.Tensor:
        hidden = _apply(
            layers.activate,
            self._linear(f"layers.{layer}.up", x, few_rows),
            name=self.config.activation,
            gated=self.config.gated_mlp,
            dtype=self.operand_dtype,
        )
        return self._linear(f"layers.{layer}.down", hidden, few_rows)

    def _norm(self, name: str, x: nn.Tensor) -> nn.Tensor:
        return _apply(
            layers.norm,
            x,
            self._parameter(f"{name}.weight"),
            self._parameter(f"{name}.bias"),
            epsilon=self.config.norm_epsilon,
            rms=self.config.rms_norm,
            dtype=self.operand_dtype,
        )

    def _linear(
        self, name: str, x: nn.Tensor, few_rows: bool, out_dtype: str = "float32", matrix: str = ""
    ) -> nn.Tensor:
        target, weight_name = self.target, f"{matrix or name}.weight"
        outputs, inputs = self.specs[weight_name].shape
        operands = [x, self._parameter(weight_name), self._parameter(f"{name}.bias")]
        if target.device == "cpu":
            kernel = matmul.cpu_panels(
                outputs, inputs, target.panel, target.weight_dtype, out_dtype
            )
        elif few_rows:
            kernel = matmul.cuda_few_rows(
                outputs, inputs, target.dtype, target.weight_dtype, out_dtype
            )
        else:
            return _apply(matmul.cuda_many_rows, *operands, out_dtype=out_dtype)
        out = nn.Tensor.placeholder([x.shape[0], outputs], out_dtype)
        return nn.tensor_ir_op(kernel, "matmul", operands, out)

    def _parameter(self, name: str) -> nn.Parameter:
        return getattr(self, name)
