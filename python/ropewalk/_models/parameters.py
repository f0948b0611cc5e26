"""The decoder's parameters: their order, and the layout in which the compiled code reads them."""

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
    is_matrix: bool = False  # [outputs, inputs]; all else is a small float32 tensor

    def stored_dtype(self, target: Target) -> str:
        return target.weight_dtype if self.is_matrix else "float32"

    def stored_shape(self, target: Target) -> tuple[int, ...]:
        if not self.is_matrix or target.device != "cpu":
            return self.shape
        outputs, inputs = self.shape
        return (-(-outputs // target.panel), inputs, target.panel)


def parameter_specs(config: DecoderConfig) -> list[ParameterSpec]:
    """Every linear layer and norm has a bias here, of zeros if the family has none."""
    hidden, inner = config.hidden_size, config.intermediate_size
    specs = [ParameterSpec("embedding.weight", (config.vocab_size, hidden), is_matrix=True)]

    def linear(name: str, outputs: int, inputs: int) -> None:
        specs.append(ParameterSpec(f"{name}.weight", (outputs, inputs), is_matrix=True))
        specs.append(ParameterSpec(f"{name}.bias", (outputs,)))

    def norm(name: str) -> None:
        specs.extend(ParameterSpec(f"{name}.{part}", (hidden,)) for part in ("weight", "bias"))

    if config.rope is None:
        specs.append(ParameterSpec("positions.weight", (config.context_length, hidden), True))
    for layer in range(config.num_layers):
        norm(f"layers.{layer}.attention_norm")
        linear(
            f"layers.{layer}.qkv",
            (config.num_heads + 2 * config.num_kv_heads) * config.head_dim,
            hidden,
        )
        if config.qk_norm:
            shape = (config.num_heads + config.num_kv_heads, config.head_dim)
            specs.append(ParameterSpec(f"layers.{layer}.qk_norm.weight", shape))
        linear(f"layers.{layer}.output", hidden, config.num_heads * config.head_dim)
        if not config.shared_norm:
            norm(f"layers.{layer}.mlp_norm")
        linear(f"layers.{layer}.up", 2 * inner if config.gated_mlp else inner, hidden)
        linear(f"layers.{layer}.down", hidden, inner)
    norm("final_norm")
    if config.tied_embeddings:
        specs.append(ParameterSpec("head.bias", (config.vocab_size,)))
    else:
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
    shape = spec.stored_shape(target)
    if shape != spec.shape:
        panels, inputs, panel = shape
        if padding := panels * panel - len(values):
            values = np.concatenate([values, np.zeros((padding, inputs), dtype)])
        values = values.reshape(panels, panel, inputs).transpose(0, 2, 1)
    return np.ascontiguousarray(values)
