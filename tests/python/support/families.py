"""Small seeded models of transformers' families, on ropewalk and on eager attention.

python tests/python/support/families.py [MODEL_TYPE...]  # prints the lists of docs/drop-ins.md
"""

import collections
import copy
import re
import sys
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import ropewalk.transformers

KINDS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": {"whisper"},
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForImageClassification": {"vit", "dinov2", "siglip", "clip", "deit", "ijepa"},
}
_SIZES = {
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "index_n_heads swa_num_attention_heads linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "num_experts_per_token num_global_key_value_heads swa_num_key_value_heads "
    "linear_num_key_heads depth index_kpool attn_layer_period",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups n_shared_experts "
    "attn_layer_offset",
    6: "sliding_window attention_chunk_size local_attention index_topk",
    8: "qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_num_heads mamba_n_heads "
    "mamba_chunk_size chunk_size patch_size max_source_positions",
    16: "head_dim d_kv kv_channels qk_nope_head_dim v_head_dim swa_head_dim mamba_head_dim "
    "mamba_d_head index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "hidden_size_per_layer_input",
    32: "kv_lora_rank q_lora_rank o_lora_rank global_head_dim image_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "intermediate_size intermediate_size_mlp d_ff ffn_dim ffn_hidden_size encoder_ffn_dim "
    "decoder_ffn_dim hidden_dim out_hidden_size text_hidden_size",
    128: "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
DEPTHS = {
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    *("encoder_layers", "decoder_layers", "num_decoder_layers"),
}
# What some default configs leave for a checkpoint to fill in.
OPEN = {
    *("head_dim", "num_key_value_heads", "vocab_size", "moe_intermediate_size"),
    *("num_experts_per_tok", "n_routed_experts", "n_shared_experts"),
}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 30_000_000
TOLERANCE = 2e-4  # of the largest logit


def _shrunk(config):
    """The arguments of a small config like this one. Lists with an entry a layer keep each kind."""
    values = config.to_dict()
    depth = next((values[key] for key in sorted(DEPTHS) if isinstance(values.get(key), int)), 0)
    kinds = values.get("layer_types") or values.get("layers_block_type") or []
    firsts = sorted({kinds.index(kind) for kind in kinds} | {0, 1})
    small = {}
    for key, value in values.items():
        inner = getattr(config, key, None) if isinstance(value, dict) else None
        if isinstance(inner, transformers.PreTrainedConfig):
            small[key] = _shrunk(inner) | {"model_type": inner.model_type}
        elif key in DEPTHS and value:
            small[key] = len(firsts)
        elif key in SIZES and (
            (isinstance(value, int) and value > 0) or (key in OPEN and value is None)
        ):
            small[key] = SIZES[key]
        elif isinstance(value, list) and len(value) == depth > 2:
            small[key] = [value[index] for index in firsts]
        elif key.endswith("_token_id") and isinstance(value, int) and value >= 100:
            small[key] = 127
    if values.get("is_encoder_decoder") and values.get("decoder_start_token_id") is None:
        small["decoder_start_token_id"] = 0
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = SIZES["num_attention_heads"]
        small.pop("head_dim", None)
    if "num_kv_shared_layers" in values:
        small["num_kv_shared_layers"] = 0
    rope = values.get("rope_parameters") or {}
    if "mrope_section" in rope or re.match("glm4v|glm_ocr|.*_vl", config.model_type):
        sections = [2, 1, 1] if rope.get("partial_rotary_factor") == 0.5 else [2, 3, 3]
        small["rope_parameters"] = rope | {"mrope_section": sections}
    return small


def seeded_pair(model_type, **changes):
    """The eager model, and a function that makes its twin on ropewalk."""
    kind = getattr(transformers, next(key for key, names in KINDS.items() if model_type in names))
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**_shrunk(default) | SPECIAL.get(model_type, {}) | changes)

    def build(implementation):
        torch.manual_seed(0)
        return kind.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()

    with torch.device("meta"):
        if sum(each.numel() for each in build("eager").parameters()) > MOST_PARAMETERS:
            raise ValueError("it stays too large")
    eager = build("eager")
    for name, parameter in eager.named_parameters():  # large enough that attention is sharp
        if parameter.ndim > 1 or "sink" in name:
            parameter.data.normal_(0, 1 if "sink" in name or "relative" in name else 0.15)

    def twin():
        model = build("ropewalk")
        model.load_state_dict(eager.state_dict())
        return model.to(eager.device, eager.dtype)

    return eager, twin


@torch.no_grad()
def logits(model, case):
    """Those of the tokens that are no padding, or of each step of a generation."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(4, 100, (3, 16), generator=generator).to(model.device)
    mask = torch.arange(16, device=model.device) < ids.new_tensor([[16], [11], [3]])
    mask = {"whole": mask | True, "right": mask}.get(case, mask.flip(1)).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    if model.main_input_name in ("pixel_values", "input_features"):
        shape = (3, 3, 32, 32) if model.main_input_name == "pixel_values" else (3, 80, 16)
        values = torch.randn(shape, generator=generator).to(model.device, model.dtype)
        inputs = {model.main_input_name: values}
    if case in ("dynamic", "static"):
        steps = model.generate(
            **inputs,
            **{"cache_implementation": "static", "disable_compile": True}
            if case == "static"
            else {},
            prefix_allowed_tokens_fn=lambda row, so_far: [4 + len(so_far) + row],
            max_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(steps.logits)
    if model.config.is_encoder_decoder:
        return model(**inputs, decoder_input_ids=ids[:, :5]).logits
    result = model(**inputs).logits
    return result[mask.bool()] if "input_ids" in inputs else result


def compare(eager, ours):
    """The error in each case that eager attention can run, and whether ropewalk was called."""
    errors = {}
    function = ropewalk.transformers.dense_attention
    with mock.patch("ropewalk.transformers.dense_attention", wraps=function) as calls:
        for case in ("whole", "left", "right", "dynamic", "static"):
            try:
                expected = logits(eager, case)
            except Exception:  # such as generation by an encoder
                continue
            if (known := expected.isfinite()).any():
                error = (logits(ours, case) - expected)[known].abs().max()
                errors[case] = float(error / expected[known].abs().max())
    return errors, calls.called


def outcome(model_type):
    try:
        eager, twin = seeded_pair(model_type)
        logits(eager, "whole")
    except Exception as error:
        return "no small eager model", repr(error)
    try:
        errors, called = compare(eager, twin())
    except Exception as error:
        return "raises", repr(error)
    if not errors:
        return "no small eager model", "no finite logits"
    if not all(error < TOLERANCE for error in errors.values()):
        return "differs", errors
    return "agrees" if called else "keeps its own attention", errors


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups = collections.defaultdict(list)
    for model_type in sys.argv[1:] or sorted(set().union(*KINDS.values())):
        group, detail = outcome(model_type)
        print(model_type, group, str(detail)[:200], sep="\t", file=sys.stderr, flush=True)
        groups[group].append(model_type)
    for group, names in groups.items():
        print(f"{group} ({len(names)}): {', '.join(names)}\n")


if __name__ == "__main__":
    main()
