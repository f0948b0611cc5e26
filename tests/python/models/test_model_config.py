"""Reading config.json as people have it, and refusing what the decoder would get wrong."""

import contextlib
import json
import re

import pytest

from ropewalk._models.config import parse_config, read_config
from ropewalk._models.errors import UserError

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "vocab_size": 100,
}
LLAMA = {"model_type": "llama", **SHAPE}
NEOX = {"model_type": "gpt_neox", **SHAPE}
MISTRAL = {"model_type": "mistral", **SHAPE}
MINISTRAL = {"model_type": "ministral", "head_dim": 8, **SHAPE}
QWEN2 = {"model_type": "qwen2", **SHAPE}
QWEN3 = {"model_type": "qwen3", **SHAPE}
GEMMA3 = {"model_type": "gemma3_text"}
COHERE = {"model_type": "cohere", **SHAPE}
GPT2 = {"model_type": "gpt2"}
FAMILIES = [GPT2, LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, GEMMA3, NEOX, COHERE]
LINEAR = {"rope_type": "linear", "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(encoding, tmp_path):
    text = json.dumps({**LLAMA, "_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_config(tmp_path / "config.json") == parse_config(LLAMA)


@pytest.mark.parametrize(
    ("base", "old", "new"),
    [
        (
            LLAMA,
            {"rope_theta": 5e5},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        ),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_parameters": LINEAR}),
        (
            LLAMA,
            {
                "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
                "rope_scaling": LINEAR,
            },
            {"rope_parameters": {**LINEAR, "rope_theta": 5e5}},
        ),
        (
            NEOX,
            {"rotary_pct": 0.5, "rotary_emb_base": 500},
            {"rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 500.0}},
        ),
        (
            GEMMA3,
            {"rope_theta": 5e5, "rope_local_base_freq": 50, "rope_scaling": LINEAR},
            {
                "rope_parameters": {
                    "full_attention": {**LINEAR, "rope_theta": 5e5},
                    "sliding_attention": {"rope_theta": 50},
                }
            },
        ),
        (GPT2, {"n_layer": 2}, {"num_hidden_layers": 2.0}),
    ],
)
def test_old_and_new_keys_mean_the_same(base, old, new):
    assert parse_config({**base, **old}) == parse_config({**base, **new}) != parse_config(base)


@pytest.mark.parametrize(
    "extra",
    [
        dict.fromkeys(["rope_scaling", "rope_theta", "head_dim", "num_key_value_heads", "novel"]),
        {"rope_scaling": {}},
        {"layer_types": ["full_attention"] * 4, "remarks": "checked"},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},  # It starts beyond the context.
        {"rope_interleaved": False, "attention_dropout": 0.1, "unsloth_version": "1", "top_k": 5},
        {"sliding_window": 2048, "bias": False, "is_causal": True, "seq_length": 2048},
        {"custom_pipelines": {"a": {}}, "num_steps": "global_step301000", "eos_token_ids": [0]},
        {"trained_by": "me", "finetuned_from": "x/y", "my_notes": "", "version": 2, "seed": 1},
        {"pad_token": "<pad>", "tokenizer_padding_side": "right", "max_new_tokens": 9},
        {"num_kv_shared_layers": 0, "kv_sharing_modes": []},
        {"per_layer_config": {}, "fusion_config": {}},
        {"architectures": ["LlamaModel"]},
        {"architectures": ["FSDPLlamaModel"]},
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["MistralForCausalLM"]},
        {"model_type": None, "architectures": ["FSDPLlamaForCausalLM"]},
        {"model_type": None, "architectures": ["LlamaForCausalLM"]},
    ],
)
def test_what_changes_nothing_is_accepted(extra):
    config = parse_config({**LLAMA, **extra})
    assert config == parse_config(LLAMA)
    assert config.ignored_keys == ()


@pytest.mark.parametrize(
    ("values", "extra"),
    [
        (QWEN2, {"dual_chunk_attention_config": {"chunk_size": 8}}),
        (GPT2, {"line_by_line": True, "n_vocab": 50257, "num_key_value_heads": 1}),
        (QWEN2, {"partial_rotary_factor": 0.5}),
        (LLAMA, {"attn_logit_softcapping": 50.0, "bias": True, "rope_interleaved": True}),
    ],
)
def test_what_transformers_does_not_read_is_named_and_ignored(values, extra):
    config = parse_config(values | extra)
    assert config == parse_config(values)
    assert config.ignored_keys == tuple(extra)


@pytest.mark.parametrize("family", [LLAMA, QWEN3, COHERE], ids=lambda values: values["model_type"])
@pytest.mark.parametrize(
    ("rope", "extra"),
    [
        ({"rope_type": "default"}, {"factor": 2.0, "partial_rotary_factor": 0.5}),
        (LINEAR, {"attn_factor": 0.9, "beta_fast": 16, "llama_4_scaling_beta": 0.1}),
        ({**LINEAR, "rope_type": "dynamic"}, {"alpha": 1000.0, "attention_factor": 2.0}),
        ({**LINEAR, "rope_type": "yarn"}, {"apply_yarn_scaling": False, "low_freq_factor": 2.0}),
        ({**LONGROPE, "factor": 2.0}, {"long_mscale": 1.2, "short_mscale": 1.2}),
    ],
    ids=["default", "linear", "dynamic", "yarn", "longrope"],
)
def test_a_rope_key_that_transformers_does_not_read_is_named_and_ignored(family, rope, extra):
    import torch
    import transformers

    small = {"num_hidden_layers": 1, "num_key_value_heads": 32, "head_dim": 8, "pad_token_id": 0}
    plain, more = (family | small | {"rope_parameters": rope | keys} for keys in ({}, extra))
    assert parse_config(more) == parse_config(plain)
    assert parse_config(more).ignored_keys == tuple(extra)

    def logits(values):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**values)
        return transformers.AutoModelForCausalLM.from_config(config)(torch.arange(9)[None]).logits

    assert torch.equal(logits(more), logits(plain))


@pytest.mark.parametrize("values", [*FAMILIES, {"model_type": "gemma3"}], ids=str)
def test_defaults_are_those_of_transformers(values):
    import transformers

    written = json.loads(transformers.AutoConfig.for_model(**values).to_json_string(use_diff=False))
    assert parse_config(written) == parse_config(values)
    assert parse_config(written).ignored_keys == ()


@pytest.mark.parametrize("values", FAMILIES, ids=lambda values: values["model_type"])
def test_no_key_that_transformers_reads_is_ignored(values, monkeypatch):
    import torch
    import transformers

    small = SHAPE | {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 8}
    if values.get("model_type") in ("mistral", "ministral", "qwen2", "qwen3"):
        small["num_key_value_heads"] = 8
    config, read = transformers.AutoConfig.for_model(**values | small), set()
    look_up = type(config).__getattribute__
    with monkeypatch.context() as patch:
        patch.setattr(
            type(config), "__getattribute__", lambda own, key: read.add(key) or look_up(own, key)
        )
        transformers.AutoModelForCausalLM.from_config(config).eval()(torch.tensor([[1, 2]]))
    ignored = set()
    for key in read - set(dir(transformers.PreTrainedConfig)):
        with contextlib.suppress(UserError):
            ignored.update(parse_config(values | {key: 3}).ignored_keys)
    assert "vocab_size" in read
    # These are looked up to no effect: for images, for nested models, and by Gemma 3.
    unused = r"vision_.*|text_config|decoder|generator|output_.*|attn_logit_softcapping"
    assert [key for key in ignored if not re.fullmatch(unused, key)] == []


def test_a_yarn_mscale_of_zero_is_not_set():
    yarn = {"type": "yarn", "factor": 4.0, "mscale": 1.0}
    with_zero = parse_config({**LLAMA, "rope_scaling": yarn | {"mscale_all_dim": 0}})
    assert with_zero == parse_config({**LLAMA, "rope_scaling": yarn})


def test_null_switches_a_window_off():
    assert parse_config(MISTRAL).sliding_layers == (0, 1, 2, 3)
    assert parse_config({**MISTRAL, "sliding_window": None}).sliding_layers == ()
    qwen2 = {**QWEN2, "sliding_window": 64, "max_window_layers": 3}
    assert parse_config(qwen2).sliding_layers == ()
    assert parse_config({**qwen2, "use_sliding_window": True}).sliding_layers == (3,)


def test_mistral_may_name_its_sliding_layers():
    kinds = ["full_attention", "sliding_attention"] * 2
    assert parse_config({**MISTRAL, "layer_types": kinds}).sliding_layers == (1, 3)


def test_keys_of_other_families_are_accepted_where_they_agree():
    extra = {"intermediate_size": 3072, "num_key_value_heads": 12, "head_dim": 64}
    assert parse_config({**GPT2, **extra}) == parse_config(GPT2)
    assert parse_config({**QWEN2, "attention_bias": True}) == parse_config(QWEN2)


def test_longrope_ends_where_its_long_factors_begin():
    values = {**LLAMA, "rope_scaling": LONGROPE, "original_max_position_embeddings": 512}
    assert parse_config(values).context_length == 512


def test_yarn_extends_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_config({**QWEN2, "rope_scaling": yarn}).context_length == 131072


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({}, "model_type is missing"),
        ({"model_type": "bert"}, "unknown architecture 'bert'"),
        ({"model_type": ["llama"]}, "unknown architecture"),
        ({**LLAMA, "architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({**QWEN2, "architectures": ["Qwen2ForRewardModel"]}, "RewardModel"),
        ({**LLAMA, "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({**LLAMA, "quantization_config": {"bits": 4}}, "quantization_config"),
        ({**LLAMA, "attention_chunk_size": 64}, "attention_chunk_size"),
        ({**LLAMA, "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({**LLAMA, "sliding_window": 128}, "sliding_window"),
        ({**LLAMA, "hidden_act": "mish"}, 'hidden_act = "mish"'),
        ({**LLAMA, "partial_rotary_factor": 0.5, "rope_scaling": LINEAR}, "partial_rotary_factor"),
        ({**LLAMA, "rope_scaling": {"rope_type": "longrope"}}, "long_factor is missing"),
        ({**LLAMA, "rope_scaling": {**LONGROPE, "short_factor": [1]}}, "short_factor.*list of 4"),
        ({**LLAMA, "rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ({**LLAMA, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({**LLAMA, "rope_scaling": {"full_attention": LINEAR}}, "full_attention"),
        ({**LLAMA, "rope_scaling": {**LINEAR, "type": "yarn"}}, "rope_type"),
        ({**LLAMA, "rope_scaling": "linear"}, "rope_scaling"),
        ({**LLAMA, "rope_theta": "10000"}, "rope_theta"),
        ({**LLAMA, "rope_theta": float("nan")}, "rope_theta"),
        ({**LLAMA, "hidden_size": None}, "hidden_size is missing"),
        ({**LLAMA, "num_hidden_layers": 0}, "num_hidden_layers"),
        ({**LLAMA, "num_hidden_layers": True}, "num_hidden_layers"),
        ({**LLAMA, "num_key_value_heads": 5}, "num_key_value_heads"),
        ({**LLAMA, "head_dim": 20}, "head_dim"),
        ({**LLAMA, "tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({**LLAMA, "layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({**MISTRAL, "layer_types": ["full_attention"] * 3}, "layer_types"),
        ({**LLAMA, "is_causal": False}, "is_causal"),
        ({**QWEN2, "layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({**GEMMA3, "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma3", "text_config": {"head_dim": 0}}, "text_config: head_dim"),
        ({**NEOX, "rotary_pct": 0.4}, "rotary_pct"),
        ({**GPT2, "add_cross_attention": True}, "add_cross_attention"),
        ({**GPT2, "n_embd": 768, "hidden_size": 512}, "contradicts"),
    ],
)
def test_refusal_names_the_setting(values, named):
    with pytest.raises(UserError, match=named):
        parse_config(values)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "not valid JSON"),
        ('{"model_type": "gp', "truncated"),
        ("[]", "JSON object"),
        ('{"model_type": "gpt2", "n_layer": 2, "n_layer": 3}', "n_layer twice"),
    ],
)
def test_broken_file(text, named, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=named):
        read_config(tmp_path / "config.json")
