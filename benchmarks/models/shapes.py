"""The models and steps that whole_model.py measures, their weights, and their floor."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ropewalk._models.config import DecoderConfig
from ropewalk._models.parameters import parameter_specs


def _llama(hidden: int, inner: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0 if tied else 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


def _qwen(
    family: str, hidden: int, inner: int, layers: int, heads: int, kv_heads: int
) -> dict[str, Any]:
    return _llama(hidden, inner, layers, heads, tied=True) | {
        "model_type": family,
        "num_key_value_heads": kv_heads,
        "vocab_size": 151936,
        "rope_theta": 1e6,
        "rope_scaling": None,
    }


CONFIGS = {
    "Llama-3.2-1B": _llama(2048, 8192, 16, 32, tied=True),
    "Llama-3.2-3B": _llama(3072, 8192, 28, 24, tied=True),
    "Llama-3.1-8B": _llama(4096, 14336, 32, 32, tied=False),
    "Qwen3-0.6B": _qwen("qwen3", 1024, 3072, 28, 16, 8) | {"head_dim": 128},
    "Qwen2.5-0.5B": _qwen("qwen2", 896, 4864, 24, 14, 2),
    "GPT-2": {"model_type": "gpt2"},
    "SmolLM2-135M": {
        **_llama(576, 1536, 30, 9, tied=True),
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "rope_scaling": None,
    },
}
DEFAULT_MODELS = {"cuda": ["Llama-3.2-1B", "Llama-3.1-8B"], "cpu": ["GPT-2", "SmolLM2-135M"]}
DEFAULT_ROWS = {
    "cuda": ["1x1024", "8x1024", "32x1024", "128x1024", "512", "2048"],
    "cpu": ["1x1024", "8x1024", "128", "512"],
}


@dataclass(frozen=True)
class Step:
    """Each of `batch` sequences holds `past` tokens, and gets `new` ones."""

    batch: int
    past: int
    new: int

    @classmethod
    def parse(cls, text: str) -> "Step":
        """8x1024 is a decode of 8 sequences over 1,024 keys each, and 512 is a prefill."""
        batch, _, keys = text.partition("x")
        return cls(int(batch), int(keys) - 1, 1) if keys else cls(1, 0, int(text))

    def __str__(self) -> str:
        return f"decode {self.batch} x {self.past + 1}" if self.past else f"prefill {self.new}"


def seeded_weights(config: DecoderConfig, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """Normal values that keep the activations near 1."""
    torch.manual_seed(0)
    weights = {}
    for spec in parameter_specs(config):
        mean = 1 - config.norm_offset if spec.name.endswith("norm.weight") else 0.0
        deviation = spec.shape[1] ** -0.5 if spec.is_matrix else 0.1
        values = torch.empty(spec.shape, dtype=dtype, device=device)
        weights[spec.name] = values.normal_(mean, deviation)
    return weights


def floor_seconds(
    config: DecoderConfig, step: Step, item_size: int, read_rate: float, flops: float
) -> float:
    """The longer of reading the matrices and keys once, and of the layers' products."""
    specs = parameter_specs(config)
    layers = sum(math.prod(s.shape) for s in specs if s.is_matrix and s.name.startswith("layers."))
    length = step.past + step.new
    keys = sum(
        min(length, config.window) if layer in config.sliding_layers else length
        for layer in range(config.num_layers)
    )
    cache = 2 * step.batch * keys * config.num_kv_heads * config.head_dim
    read = (layers + config.vocab_size * config.hidden_size + cache) * item_size
    return max(read / read_rate, 2 * layers * step.batch * step.new / flops)
