"""Turn the config.json of each supported family into one description of a decoder."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ropewalk._models.errors import read_json_object
from ropewalk._models.rope_config import Rope, read_rope
from ropewalk._models.settings import Settings, is_number

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# What transformers acts on whatever the family, when it loads weights or builds masks and caches.
COMMON_KEYS = frozenset(
    {
        "attention_chunk_size",
        "fusion_config",
        "is_causal",
        "is_encoder_decoder",
        "kv_sharing_modes",
        "layer_types",
        "num_kv_shared_layers",
        "per_layer_config",
        "quantization_config",
        "sliding_window",
        "transformers_weights",
    }
)


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocab_size: int
    context_length: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    activation: str
    norm_epsilon: float
    tied_embeddings: bool
    rope: Rope | None = None  # None: learned positions
    sliding_rope: Rope | None = None  # None: as in the other layers
    rms_norm: bool = False  # else layer norm
    norm_offset: float = 0.0  # added to the weights of each RMS norm
    output_norms: bool = False  # on the results of attention and of the MLP
    norm_bias: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = False
    qk_norm: bool = False  # an RMS norm that heads share, or a layer norm for each head
    parallel_residual: bool = False  # attention and MLP both read the layer's input
    shared_norm: bool = False  # ... through the same norm
    embedding_scale: float = 1.0
    score_scale: float | None = None  # None: 1 / sqrt(head_dim)
    scale_by_layer: bool = False
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    window: int = 0
    sliding_layers: tuple[int, ...] = ()
    ignored_keys: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def rms_qk_norm(self) -> bool:
        """The kind of `qk_norm` that the cache applies in its RoPE kernel."""
        return self.qk_norm and self.rms_norm

    def sm_scale(self, layer: int) -> float:
        scale = self.score_scale or self.head_dim**-0.5
        return scale / (layer + 1) if self.scale_by_layer else scale


def read_config(path: Path) -> DecoderConfig:
    return parse_config(read_json_object(path), str(path))


def parse_config(values: dict[str, Any], source: str = "config.json") -> DecoderConfig:
    settings = Settings(values, source)
    family = _family(settings)
    if family == "gemma3":
        settings = _text_part(settings)
    config = _FAMILIES[family][1](settings)
    _accept_restatements(settings, config)
    settings.finish(COMMON_KEYS)
    if config.num_heads % config.num_kv_heads:
        raise settings.error(
            f"num_attention_heads ({config.num_heads}) must be a multiple of "
            f"num_key_value_heads ({config.num_kv_heads})"
        )
    if config.head_dim % 8 or config.head_dim > 512:
        raise settings.error(
            f"the head size (head_dim) is {config.head_dim}, but must be a multiple of 8 up to 512"
        )
    return replace(config, ignored_keys=tuple(settings.ignored))


def _accept_restatements(settings: Settings, config: DecoderConfig) -> None:
    """Converters leave the keys of other families behind. They are harmless where they agree."""
    for key, value in {
        "is_causal": True,
        "head_dim": config.head_dim,
        "num_key_value_heads": config.num_kv_heads,
        "intermediate_size": config.intermediate_size,
        "attention_bias": config.qkv_bias,
        "qkv_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "layer_norm_eps": config.norm_epsilon,
        "rms_norm_eps": config.norm_epsilon if config.rms_norm else None,
        "layer_types": ["full_attention"] * config.num_layers,
    }.items():
        settings.accept(key, value)
    window = settings.peek("sliding_window")
    if is_number(window) and window >= config.context_length:
        settings.accept("sliding_window", window)


def _family(settings: Settings) -> str:
    classes = {name: family for family, (name, _) in _FAMILIES.items()}
    architectures = settings.get("architectures") or []
    if not isinstance(architectures, list) or not all(isinstance(a, str) for a in architectures):
        raise settings.error(f"architectures must be a list of names, not {architectures!r}")
    family = settings.get("model_type")
    if family is None and not architectures:
        raise settings.error("model_type is missing")
    if family is None:
        family = classes.get(architectures[0].removeprefix("FSDP"), architectures[0])
    if not isinstance(family, str) or family not in _FAMILIES:
        named = f" ({', '.join(architectures)})" if architectures not in ([], [family]) else ""
        raise settings.error(
            f"unknown architecture {family!r}{named}; model_type must be one of "
            f"{', '.join(_FAMILIES)}"
        )
    expected = _FAMILIES[family][0]
    # transformers goes by model_type, so only another kind of head is refused. Wrappers such as
    # FSDP prefix the name, and a bare model has all the weights if its head is tied.
    stem = re.sub("For.*|LMHeadModel", "", expected)
    runnable = f".*(ForCausalLM|LMHeadModel|{expected}|{stem}(Text|DoubleHeads)?Model)"
    if architectures and not any(re.fullmatch(runnable, name, re.I) for name in architectures):
        raise settings.error(
            f"unknown architecture {', '.join(architectures)}; of {family}, only {expected} runs"
        )
    return family


def _text_part(settings: Settings) -> Settings:
    """Of a model that also sees images, whose other settings concern only those."""
    values = settings.get("text_config") or {}
    if not isinstance(values, dict):
        raise settings.error(f"text_config must be an object, not {values!r}")
    if (kind := values.get("model_type")) not in (None, "gemma3_text"):
        raise settings.error(f"text_config has model_type {kind!r}, expected gemma3_text")
    tied = settings.flag("tie_word_embeddings", True)
    for key in ("vision_config", "mm_tokens_per_image"):
        settings.get(key)
    settings.finish(COMMON_KEYS)
    # The head is the outer model's, which caps no logits.
    head = {"tie_word_embeddings": tied, "final_logit_softcapping": None}
    text = settings.nested(values | head, "text_config")
    text.get("model_type")
    return text


def _head_dim(settings: Settings, hidden_size: int, num_heads: int) -> int:
    if hidden_size % num_heads:
        raise settings.error(
            f"the hidden size ({hidden_size}) must be a multiple of the heads ({num_heads})"
        )
    return hidden_size // num_heads


def _activation(settings: Settings, key: str, default: str) -> str:
    return _ACTIVATIONS[settings.choice(key, _ACTIVATIONS, default)]


def _gpt2(settings: Settings) -> DecoderConfig:
    if settings.flag("add_cross_attention", False):
        raise settings.error("not implemented: add_cross_attention = true")
    hidden_size = settings.size("n_embd", "hidden_size", default=768)
    num_heads = settings.size("n_head", "num_attention_heads", default=12)
    return DecoderConfig(
        family="gpt2",
        vocab_size=settings.size("vocab_size", default=50257),
        context_length=settings.size("n_positions", "max_position_embeddings", default=1024),
        hidden_size=hidden_size,
        intermediate_size=settings.size("n_inner", default=4 * hidden_size),
        num_layers=settings.size("n_layer", "num_hidden_layers", default=12),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=_head_dim(settings, hidden_size, num_heads),
        activation=_activation(settings, "activation_function", "gelu_new"),
        norm_epsilon=settings.positive("layer_norm_epsilon", default=1e-5),
        tied_embeddings=settings.flag("tie_word_embeddings", True),
        norm_bias=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        score_scale=None if settings.flag("scale_attn_weights", True) else 1.0,
        scale_by_layer=settings.flag("scale_attn_by_inverse_layer_idx", False),
    )


def _rotary_family(
    settings: Settings,
    family: str,
    *,
    context: int,
    epsilon: tuple[str, float] = ("rms_norm_eps", 1e-6),
    activation: tuple[str, str] = ("hidden_act", "silu"),
    tied: bool = False,
    kv_heads: int | None = None,
    rope: Callable[[Settings, int, int], tuple[Rope, int]] = read_rope,
) -> DecoderConfig:
    """What the families with RoPE share. The keywords are transformers' defaults for each."""
    hidden_size = settings.size("hidden_size")
    num_heads = settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", default=0) or _head_dim(settings, hidden_size, num_heads)
    if kv_heads is None or settings.mentions("num_key_value_heads"):
        kv_heads = settings.size("num_key_value_heads", default=num_heads)
    context = settings.size("max_position_embeddings", default=context)
    rotation, context = rope(settings, head_dim, context)
    return DecoderConfig(
        family=family,
        vocab_size=settings.size("vocab_size"),
        context_length=context,
        hidden_size=hidden_size,
        intermediate_size=settings.size("intermediate_size"),
        num_layers=settings.size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        activation=_activation(settings, *activation),
        norm_epsilon=settings.positive(epsilon[0], default=epsilon[1]),
        tied_embeddings=settings.flag("tie_word_embeddings", tied),
        rope=rotation,
    )


def _llama(settings: Settings) -> DecoderConfig:
    attention_bias = settings.flag("attention_bias", False)
    return replace(
        _rotary_family(settings, "llama", context=2048),
        rms_norm=True,
        gated_mlp=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=settings.flag("mlp_bias", False),
    )


def _window(settings: Settings) -> int:
    """Here null differs from absent: it switches the window off."""
    return settings.size(
        "sliding_window", default=0 if settings.mentions("sliding_window") else 4096
    )


def _sliding(
    settings: Settings, config: DecoderConfig, window: int, slides: Callable[[int], bool]
) -> DecoderConfig:
    """Put the window on the layers that `layer_types` names, or else where `slides` says."""
    layers = tuple(filter(slides, range(config.num_layers)))
    if (kinds := settings.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != config.num_layers:
            raise settings.error(f"layer_types must list {config.num_layers} layers")
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention"):
                raise settings.error(f"{kind!r} in layer_types is not implemented")
        layers = tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
        if layers and not window:
            raise settings.error(
                "layer_types has sliding layers, but sliding_window or use_sliding_window is off"
            )
    if layers and window and (window < config.context_length or config.sliding_rope):
        return replace(config, window=window, sliding_layers=layers)
    return config


def _mistral(settings: Settings) -> DecoderConfig:
    config = _rotary_family(settings, "mistral", context=131072, kv_heads=8)
    config = replace(config, rms_norm=True, gated_mlp=True)
    return _sliding(settings, config, _window(settings), lambda layer: True)


def _qwen2(settings: Settings) -> DecoderConfig:
    config = _rotary_family(settings, "qwen2", context=32768, kv_heads=32)
    return _qwen_windows(settings, replace(config, rms_norm=True, gated_mlp=True, qkv_bias=True))


def _qwen3(settings: Settings) -> DecoderConfig:
    settings.default(head_dim=128)
    attention_bias = settings.flag("attention_bias", False)
    config = replace(
        _rotary_family(settings, "qwen3", context=32768, kv_heads=32),
        rms_norm=True,
        gated_mlp=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        qk_norm=True,
    )
    return _qwen_windows(settings, config)


def _qwen_windows(settings: Settings, config: DecoderConfig) -> DecoderConfig:
    window = _window(settings)
    if not settings.flag("use_sliding_window", False):
        window = 0
    first = settings.size("max_window_layers", default=28, least=0)
    return _sliding(settings, config, window, lambda layer: layer >= first)


def _gemma3(settings: Settings) -> DecoderConfig:
    if settings.flag("use_bidirectional_attention", False):
        raise settings.error("not implemented: use_bidirectional_attention = true")
    # The published files of the larger models leave out whatever has its default.
    settings.default(vocab_size=262208, hidden_size=2304, intermediate_size=9216, head_dim=256)
    settings.default(num_hidden_layers=26, num_attention_heads=8)
    config = _rotary_family(
        settings,
        "gemma3_text",
        context=131072,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        tied=True,
        kv_heads=4,
        rope=partial(read_rope, default_theta=1e6, layer_type="full_attention"),
    )
    sliding_rope, context = read_rope(
        settings, config.head_dim, config.context_length, layer_type="sliding_attention"
    )
    attention_bias = settings.flag("attention_bias", False)
    config = replace(
        config,
        context_length=min(context, config.context_length),
        sliding_rope=sliding_rope,
        rms_norm=True,
        norm_offset=1.0,
        output_norms=True,
        gated_mlp=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        qk_norm=True,
        embedding_scale=config.hidden_size**0.5,
        score_scale=settings.positive("query_pre_attn_scalar", default=256) ** -0.5,
        logit_cap=settings.positive("final_logit_softcapping", default=0.0),
    )
    period = settings.size("sliding_window_pattern", default=6)
    window = _window(settings) or config.context_length
    return _sliding(settings, config, window, lambda layer: (layer + 1) % period > 0)


def _gpt_neox(settings: Settings) -> DecoderConfig:
    attention_bias = settings.flag("attention_bias", True)
    config = _rotary_family(
        settings,
        "gpt_neox",
        context=2048,
        epsilon=("layer_norm_eps", 1e-5),
        activation=("hidden_act", "gelu"),
        rope=partial(read_rope, neox=True),
    )
    if config.head_dim * config.num_heads != config.hidden_size:
        raise settings.error("head_dim is not implemented for gpt_neox")
    return replace(
        config,
        num_kv_heads=config.num_heads,
        norm_bias=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=True,
        parallel_residual=settings.flag("use_parallel_residual", True),
    )


def _cohere(settings: Settings) -> DecoderConfig:
    attention_bias = settings.flag("attention_bias", False)
    config = _rotary_family(
        settings,
        "cohere",
        context=8192,
        epsilon=("layer_norm_eps", 1e-5),
        tied=True,
        rope=partial(read_rope, default_theta=500000.0, interleaved=True),
    )
    return replace(
        config,
        gated_mlp=True,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        qk_norm=settings.flag("use_qk_norm", False),
        parallel_residual=True,
        shared_norm=True,
        logit_scale=settings.positive("logit_scale", default=0.0625),
    )


_FAMILIES: dict[str, tuple[str, Callable[[Settings], DecoderConfig]]] = {
    "gpt2": ("GPT2LMHeadModel", _gpt2),
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "ministral": ("MinistralForCausalLM", _mistral),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "gemma3_text": ("Gemma3ForCausalLM", _gemma3),
    "gemma3": ("Gemma3ForConditionalGeneration", _gemma3),
    "gpt_neox": ("GPTNeoXForCausalLM", _gpt_neox),
    "cohere": ("CohereForCausalLM", _cohere),
}
