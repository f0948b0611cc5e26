"""The decoder in PyTorch, built as serving engines build theirs.

It has cuBLAS and the best SDPA back end over unpaged keys. On a GPU, torch.compile fuses the
arithmetic between them and a step is one CUDA graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ropewalk
from ropewalk._models.config import DecoderConfig
from ropewalk._models.rope_config import Rope

from .shapes import Step

_ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def _add_and_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    x = x if update is None else x + update
    if bias is None:
        return x, F.rms_norm(x, weight.shape, weight, eps)
    return x, F.layer_norm(x, weight.shape, weight, bias, eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    part = x[..., :width]
    if interleaved:
        partner = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    else:
        partner = part.roll(width // 2, -1)
    rotated = part * cos + partner * sin
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def _norm_heads(qk: Tensor, weight: Tensor, rms: bool, eps: float) -> Tensor:
    return (F.rms_norm if rms else F.layer_norm)(qk, qk.shape[-1:], eps=eps) * weight


def _angles(rope: Rope, length: int, like: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The arguments of `_rotate` for each position."""
    interleaved = rope.scaling.get("rope_type") == "gptj"
    scaling = None if interleaved else rope.scaling or None
    table = ropewalk.cos_sin_cache(rope.rotary_dim, length, rope.theta, scaling)
    cos, sin = torch.from_numpy(table).to(like)[:, None].chunk(2, -1)
    join = partial(torch.stack, dim=-1 if interleaved else -2)
    return join([cos, cos]).flatten(2), join([-sin, sin]).flatten(2), interleaved


def _activate(x: Tensor, name: str, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[name](x)
    gate, up = x.chunk(2, -1)
    return _ACTIVATIONS[name](gate) * up


class Decoder:
    """One step. Every sequence and layer has seen `history`, a fused QKV of the past tokens."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: dict[str, Tensor],
        step: Step,
        tokens: list[list[int]],
        history: Tensor,
        compiled: bool,
    ) -> None:
        weights = {
            name: weight + config.norm_offset if name.endswith("norm.weight") else weight
            for name, weight in weights.items()
        }
        self.config, self.weights, self.step = config, weights, step
        self.tokens = torch.tensor(tokens, device=history.device)
        torch._dynamo.config.recompile_limit = 1024
        self.add_and_norm, self.norm_heads, self.fused_rotate, self.activate = (
            torch.compile(function, dynamic=False) if compiled else function
            for function in (_add_and_norm, _norm_heads, _rotate, _activate)
        )
        length, heads, kv_heads = step.past + step.new, config.num_heads, config.num_kv_heads
        shape = (config.num_layers, 2, step.batch, kv_heads, length, config.head_dim)
        self.caches = history.new_empty(shape)
        tables = [
            rope and _angles(rope, length, history) for rope in (config.rope, config.sliding_rope)
        ]
        self.angles = []
        for index, cache in enumerate(self.caches):
            keys, values = history[:, heads:].chunk(2, 1)
            if table := tables[index in config.sliding_layers] or tables[0]:
                cos, sin, interleaved = table
                keys = _rotate(keys, cos[: step.past], sin[: step.past], interleaved)
                self.angles.append((cos[step.past :], sin[step.past :], interleaved))
            cache[..., : step.past, :] = torch.stack([keys, values]).transpose(1, 2)[:, None]
            if config.rms_qk_norm:
                q, k = (weights[f"layers.{index}.{x}_norm.weight"] for x in "qk")
                both = torch.cat([q.expand(heads, -1), k.expand(kv_heads, -1)])
                weights[f"layers.{index}.qk_norm.weight"] = both
        self.window = None
        if config.sliding_layers and 1 < step.new > config.window:
            band = torch.ones(length, length, dtype=torch.bool, device=history.device)
            self.window = band.tril().triu(1 - config.window)

    def logits(self) -> Tensor:
        config, weights = self.config, self.weights
        x, update = weights["embedding.weight"][self.tokens], None
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if not config.rope:
            x = x + weights["positions.weight"][self.step.past :][: self.step.new]
        for index in range(config.num_layers):
            layer = f"layers.{index}"
            x, normed = self._norm(f"{layer}.attention_norm", x, update)
            attended = self._linear(f"{layer}.output", self._attention(index, normed))
            if config.output_norms:
                _, attended = self._norm(f"{layer}.output_norm", attended, None)
            if not config.parallel_residual:
                x, normed = self._norm(f"{layer}.mlp_norm", x, attended)
            elif not config.shared_norm:
                _, normed = self._norm(f"{layer}.mlp_norm", x, None)
            up = self._linear(f"{layer}.up", normed)
            hidden = self.activate(up, config.activation, config.gated_mlp)
            update = self._linear(f"{layer}.down", hidden)
            if config.output_norms:
                _, update = self._norm(f"{layer}.down_norm", update, None)
            if config.parallel_residual:
                update = update + attended
        _, last = self._norm("final_norm", x[:, -1], update[:, -1])
        logits = self._linear("embedding" if config.tied_embeddings else "head", last)
        if config.logit_cap:
            logits = (logits / config.logit_cap).tanh() * config.logit_cap
        return logits if config.logit_scale == 1 else logits * config.logit_scale

    def _attention(self, index: int, x: Tensor) -> Tensor:
        config, past = self.config, self.step.past
        heads, both = config.num_heads, config.num_heads + config.num_kv_heads
        qkv = self._linear(f"layers.{index}.qkv", x).unflatten(-1, (-1, config.head_dim))
        qk = qkv[:, :, :both]
        if config.qk_norm:
            weight = self.weights[f"layers.{index}.qk_norm.weight"]
            qk = self.norm_heads(qk, weight, config.rms_norm, config.norm_epsilon)
        if config.rope:
            qk = self.fused_rotate(qk, *self.angles[index])
        qk, (keys, values) = qk.transpose(1, 2), self.caches[index]
        keys[:, :, past:], values[:, :, past:] = qk[:, heads:], qkv[:, :, both:].transpose(1, 2)
        mask = None
        if index in config.sliding_layers and past:
            keys, values = keys[:, :, -config.window :], values[:, :, -config.window :]
        elif index in config.sliding_layers:
            mask = self.window
        out = F.scaled_dot_product_attention(
            *(qk[:, :heads], keys, values, mask),
            is_causal=not past and mask is None,
            scale=config.sm_scale(index),
            enable_gqa=True,
        )
        return out.transpose(1, 2).flatten(2)

    def _norm(self, name: str, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        parameters = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return self.add_and_norm(x, update, *parameters, self.config.norm_epsilon)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def runner(self) -> Callable[[], Any]:
        """A function that runs the step and gives its tokens on the host."""
        if not self.tokens.is_cuda:
            return lambda: self.logits().argmax(-1).tolist()
        self.logits()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chosen = self.logits().argmax(-1)
        return lambda: (graph.replay(), chosen.tolist())
