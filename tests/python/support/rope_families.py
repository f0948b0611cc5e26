"""The RoPE of each family in transformers, computed by that family's own code."""

import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import model_type_to_module_name


@functools.cache
def source(name):
    import transformers

    path = Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py"
    return path.read_text() if path.exists() else ""


def families():
    """(configuration class, rotary embedding class) wherever positions count tokens."""
    for model_type in CONFIG_MAPPING.keys():  # noqa: SIM118 (its iterator gives other things)
        name = model_type_to_module_name(model_type)
        if "RotaryEmbedding(" not in source(name):
            continue
        config = CONFIG_MAPPING[model_type]
        if "rope_parameters" not in config.__dataclass_fields__:
            continue
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        embeddings = [
            value
            for key, value in vars(module).items()
            if key.endswith("RotaryEmbedding")
            and "position_ids" in inspect.signature(value.forward).parameters
            and not hasattr(value, "compute_axial_rope_parameters")
        ]
        own = [x for x in embeddings if config.__name__ in str(inspect.signature(x.__init__))]
        if embeddings and config.default_rope_type == "default":
            yield config, (own or embeddings)[0]


def with_field(pattern):
    """The configuration classes of models with RoPE that have such a field, by `model_type`."""
    return {
        name: config
        for name, config in CONFIG_MAPPING.items()
        if any(re.fullmatch(pattern, field) for field in config.__dataclass_fields__)
        and "otary" in source(model_type_to_module_name(name))
    }


def layer_types(config):
    """[None], unless each type of layer has its own dict."""
    kinds = [key for key, value in config.rope_parameters.items() if isinstance(value, dict)]
    return [kind for kind in kinds if kind in config.layer_types] if kinds else [None]


def head_size(config, layer_type):
    """Of what the model hands to RoPE: with MLA, the last features alone."""
    if layer_type and config.is_heterogeneous:
        config = config.per_layer_config[config.layer_types.index(layer_type)]
    size = getattr(config, "qk_rope_head_dim", None) or getattr(config, "head_dim", None)
    return size or config.hidden_size // config.num_attention_heads


@torch.no_grad()
def rotated(config, embedding, layer_type, x, positions):
    """`x` is [tokens, 1, features]. Some families return the features in another order."""
    module = inspect.getmodule(embedding)
    positions, kind = torch.as_tensor(positions).unsqueeze(-2), [layer_type] * bool(layer_type)
    x = torch.as_tensor(x).transpose(0, 1)[None]
    angles = embedding(copy.deepcopy(config))(x, positions, *kind)
    if isinstance(angles, torch.Tensor):  # complex
        x = x.transpose(1, 2) if "llama4" in module.__name__ else x
        return module.apply_rotary_emb(x, x, angles)[0].reshape(-1, x.shape[-1]).numpy()
    code = source(module.__name__.split(".")[-2])
    apply = getattr(module, "apply_rotary_pos_emb_interleave", None)
    if not apply or not getattr(config, "rope_interleave", "audio" not in config.model_type):
        apply = getattr(module, re.search(r"def (apply_\w*rotary_pos_emb)\(", code)[1])
    width = angles[0].shape[-1] * (2 if "emb = freqs\n" in code else 1)
    part, rest = x[..., :width], x[..., width:]
    takes_both = list(inspect.signature(apply).parameters)[1] != "cos"
    turned = apply(part, part, *angles)[0] if takes_both else apply(part, *angles)
    return torch.cat([turned, rest], -1)[0, 0].numpy()
