"""The decoder's parameters: their order, shapes and dtypes."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ropewalk._models.config import DecoderConfig
from ropewalk._models.errors import UserError
from ropewalk._models.target import Target

Array = NDArray[Any]


@dataclass(frozen=True)
class ParameterSpec:
    name: str
    shape: tuple[int, ...]
    is_matrix: bool = False  # [outputs, inputs]

    def stored_dtype(self, target: Target) -> str:
        return target.weight_dtype if self.is_matrix else target.dtype


def parameter_specs(config: DecoderConfig) -> list[ParameterSpec]:
    """What `Decoder` exports, for hosts without the compiler. Every layer norm has a bias."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    specs = []

    def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        specs.append(ParameterSpec(f"{name}.weight", (outputs, inputs), is_matrix=True))
        if bias:
            specs.append(ParameterSpec(f"{name}.bias", (outputs,)))

    def norm(name: str, size: int = hidden) -> None:
        parts = ("weight",) if config.rms_norm else ("weight", "bias")
        specs.extend(ParameterSpec(f"{name}.{part}", (size,)) for part in parts)

    linear("embedding", config.vocab_size, hidden)
    if config.rope is None:
        linear("positions", config.context_length, hidden)
    heads = config.num_heads + config.num_kv_heads  # of queries and keys
    for layer in (f"layers.{index}" for index in range(config.num_layers)):
        norm(f"{layer}.attention_norm")
        linear(f"{layer}.qkv", (heads + config.num_kv_heads) * head_dim, hidden, config.qkv_bias)
        if config.rms_qk_norm:
            norm(f"{layer}.q_norm", head_dim)
            norm(f"{layer}.k_norm", head_dim)
        elif config.qk_norm:
            specs.append(ParameterSpec(f"{layer}.qk_norm.weight", (heads, head_dim)))
        linear(f"{layer}.output", hidden, config.num_heads * head_dim, config.output_bias)
        if not config.shared_norm:
            norm(f"{layer}.mlp_norm")
        linear(f"{layer}.up", 2 * inner if config.gated_mlp else inner, hidden, config.mlp_bias)
        linear(f"{layer}.down", hidden, inner, config.mlp_bias)
        if config.output_norms:
            norm(f"{layer}.output_norm")
            norm(f"{layer}.down_norm")
    norm("final_norm")
    if not config.tied_embeddings:
        linear("head", config.vocab_size, hidden)
    return specs


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def to_stored(spec: ParameterSpec, values: Array, target: Target) -> Array:
    dtype = numpy_dtype(spec.stored_dtype(target))
    if values.dtype != dtype:
        with np.errstate(over="ignore"):
            values = values.astype(dtype)
        if dtype == np.float16 and np.isinf(values).any():
            raise UserError(f"{spec.name} overflows float16; use --dtype bfloat16 or float32")
    return np.ascontiguousarray(values)
