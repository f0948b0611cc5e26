"""One decoder for every family, in TVM's stock modules. Attention and RoPE are the KV cache's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode

from ropewalk import QKNorm
from ropewalk._models.config import DecoderConfig
from ropewalk._models.parameters import parameter_specs
from ropewalk._models.target import Target
from ropewalk.relax import PagedKVCache

_ACTIVATIONS = {
    "gelu": nn.op.gelu,
    "gelu_tanh": partial(nn.op.gelu, approximate="tanh"),
    "relu": nn.op.relu,
    "silu": nn.op.silu,
}


class RMSNorm(nn.Module):
    """Gemma stores its weights less 1."""

    def __init__(self, config: DecoderConfig, size: int) -> None:
        self.weight = nn.Parameter((size,))
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        weight = self.weight + self.offset if self.offset else self.weight
        return nn.op.rms_norm(x, weight, -1, self.epsilon)


def _norm(config: DecoderConfig) -> nn.Module:
    if config.rms_norm:
        return RMSNorm(config, config.hidden_size)
    return nn.LayerNorm(config.hidden_size, config.norm_epsilon)


class Linear(nn.Linear):
    """Its matrix may be narrower than its input."""

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        y = nn.op.matmul(x, nn.op.permute_dims(self.weight.astype(x.dtype)))
        return y if self.bias is None else y + self.bias


class HeadNorm(nn.Module):
    """A layer norm on each query and key head, with weights of its own. Values pass."""

    def __init__(self, config: DecoderConfig) -> None:
        self.weight = nn.Parameter((config.num_heads + config.num_kv_heads, config.head_dim))
        self.epsilon = config.norm_epsilon

    def forward(self, qkv: nn.Tensor) -> nn.Tensor:
        heads, head_dim = self.weight.shape
        qk, v = nn.op.split(qkv, [heads], axis=2)
        return nn.op.concat([nn.op.layer_norm(qk, head_dim, eps=self.epsilon) * self.weight, v], 2)


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        self.config, self.index = config, index
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads = config.num_heads + 2 * config.num_kv_heads
        self.attention_norm = _norm(config)
        self.qkv = Linear(hidden, heads * head_dim, config.qkv_bias)
        self.q_norm = self.k_norm = self.qk_norm = None
        if config.rms_qk_norm:
            self.q_norm, self.k_norm = RMSNorm(config, head_dim), RMSNorm(config, head_dim)
        elif config.qk_norm:
            self.qk_norm = HeadNorm(config)
        self.output = Linear(config.num_heads * head_dim, hidden, config.output_bias)
        self.mlp_norm = None if config.shared_norm else _norm(config)
        self.up = Linear(hidden, 2 * inner if config.gated_mlp else inner, config.mlp_bias)
        self.down = Linear(inner, hidden, config.mlp_bias)
        self.output_norm = _norm(config) if config.output_norms else lambda x: x
        self.down_norm = _norm(config) if config.output_norms else lambda x: x

    def forward(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        normed = self.attention_norm(x)
        attended = x + self.output_norm(self.attention(normed, cache))
        if self.mlp_norm:
            normed = self.mlp_norm(x if self.config.parallel_residual else attended)
        return attended + self.down_norm(self.mlp(normed))

    def attention(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        config, tokens = self.config, x.shape[0]
        qkv = self.qkv(x).reshape(
            1, tokens, config.num_heads + 2 * config.num_kv_heads, config.head_dim
        )
        if self.qk_norm:
            qkv = self.qk_norm(qkv)
        options: dict[str, Any] = {"sm_scale": config.sm_scale(self.index)}
        if self.q_norm and self.k_norm:  # The cache applies these in its RoPE kernel.
            weights = self.q_norm.weight, self.k_norm.weight
            options["qk_norm"] = QKNorm(*weights, config.norm_epsilon, config.norm_offset)
        out = cache.attention_with_fused_qkv(self.index, qkv, config.num_heads, **options)
        return self.output(out.reshape(tokens, config.num_heads * config.head_dim))

    def mlp(self, x: nn.Tensor) -> nn.Tensor:
        activation = _ACTIVATIONS[self.config.activation]
        if not self.config.gated_mlp:
            return self.down(activation(self.up(x)))
        gate, up = nn.op.split(self.up(x), 2, axis=-1)
        return self.down(activation(gate) * up)


class Decoder(nn.Module):
    def __init__(
        self, config: DecoderConfig, target: Target, make_cache: Callable[..., Any] = PagedKVCache
    ) -> None:
        self.config, self.dtype, self.make_cache = config, target.dtype, make_cache
        hidden = config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, hidden)
        self.positions = None if config.rope else nn.Embedding(config.context_length, hidden)
        self.layers = nn.ModuleList([Layer(config, index) for index in range(config.num_layers)])
        self.final_norm = _norm(config)
        self.head = None if config.tied_embeddings else nn.Linear(hidden, config.vocab_size, False)
        for spec, parameter in zip(parameter_specs(config), self.parameters(), strict=True):
            parameter.to(spec.stored_dtype(target))

    def forward(self, tokens: nn.Tensor, rows: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Runs one step's tokens, sequence after sequence, and gives the logits of `rows`."""
        config = self.config
        x = self.embedding(tokens).astype(self.dtype)
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        if self.positions:
            x += self.positions(cache.get_query_positions(tokens.shape[0])).astype(self.dtype)
        for layer in self.layers:
            x = layer(x, cache)
        x = self.final_norm(nn.op.take(x, rows, axis=0))
        matrix = (self.head or self.embedding).weight.astype(self.dtype)
        logits = nn.op.matmul(x, nn.op.permute_dims(matrix), out_dtype="float32")
        if config.logit_cap:
            logits = nn.op.tanh(logits / config.logit_cap) * config.logit_cap
        return logits if config.logit_scale == 1 else logits * config.logit_scale

    def create_kv_cache(
        self,
        max_batch_size: Any,
        max_total_seq_len: Any,
        prefill_chunk_size: Any,
        page_size: Any,
        support_sliding_window: Any,
    ) -> PagedKVCache:
        config, rope = self.config, self.config.rope
        options = {}
        if local := config.sliding_rope:
            own = {"rope_theta": local.theta, "rope_scaling": local.scaling or None}
            layers = range(config.num_layers)
            options["layers"] = [own if layer in config.sliding_layers else {} for layer in layers]
        return self.make_cache(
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
            dtype=self.dtype,
            target=tvm.target.Target.current(allow_none=True),
            layer_sliding_window_size=config.window or 1024,
            **options,
        )

    def export(self) -> tvm.IRModule:
        sizes = ("max_batch_size", "max_total_seq_len", "prefill_chunk_size", "page_size")
        spec = {
            "forward": {
                "tokens": nn.spec.Tensor(["num_tokens"], "int32"),
                "rows": nn.spec.Tensor(["num_rows"], "int32"),
                "cache": nn.spec.Object(object_type=PagedKVCache),
                "$": {"param_mode": "packed", "effect_mode": "none"},
            },
            "create_kv_cache": {
                **dict.fromkeys((*sizes, "support_sliding_window"), int),
                "$": {"param_mode": "none", "effect_mode": "none"},
            },
        }
        return self.export_tvm(spec)[0]
