"""Sweeps transformers' configuration classes: a config gets its family's RoPE, or is refused."""

import copy
import re

import numpy as np
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import rope_families
import ropewalk
from arrays import normal

POSITIONS = np.array([0, 1, 5, 17, 40, 97])
AXES = np.stack([POSITIONS, POSITIONS[::-1], POSITIONS * 2 % 31])
LENGTH = {"original_max_position_embeddings": 32}
TYPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {
        "factor": 4.0,
        "beta_fast": 4,
        "beta_slow": 2,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        **LENGTH,
    },
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LENGTH},
    "longrope": {"short_factor": [1.5] * 32, "long_factor": [4.0] * 32, **LENGTH},
    "proportional": {"partial_rotary_factor": 0.25, "factor": 2.0},
}
YARN = {"rope_type": "yarn", "factor": 4.0, **LENGTH}
# These classes' defaults describe no model that transformers can run, or none with RoPE.
FIXES = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
    },
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "zamba2": {"use_mem_rope": True},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "hunyuan_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [16, 24, 24]}},
}
NO_TEXT_ROPE = {"blt", "llama4_vision_model", "molmo3"}
REFUSED = {
    "deepseek_v4": "pass the dict of one layer",
    "minimax_m3_vl_text": "expected partial_rotary_factor too",
    "mistral_large4_text": "expected one whose RoPE is supported",
    "nanochat": "expected one whose RoPE is supported",
}


@pytest.fixture(scope="module")
def families():
    found = {
        config.model_type: (config, embedding) for config, embedding in rope_families.families()
    }
    assert len(found) > 150
    return {name: family for name, family in found.items() if name not in NO_TEXT_ROPE}


def build(config_class, **keys):
    return config_class(**copy.deepcopy(FIXES.get(config_class.model_type, {}) | keys))


def ours(given, x, positions):
    return ropewalk.apply_rope_pos_ids(x, x, positions, rope_scaling=given)[1][:, 0]


def dict_for(config, layer_type):
    """All of config.json, merged with the dict of one type of layer if there are several."""
    whole = config.to_dict()
    if layer_type and config.is_heterogeneous:
        whole = config.per_layer_config[config.layer_types.index(layer_type)].to_dict()
    return whole | whole["rope_parameters"][layer_type] if layer_type else whole


def agrees(given, config, embedding, layer_type, positions=POSITIONS):
    """By the scores between tokens, which the order of the features does not change."""
    shape = positions.shape[-1], 1, rope_families.head_size(config, layer_type)
    x = normal(np.random.default_rng(0), shape, "float32")
    result = ours(given, x, positions)
    expected = rope_families.rotated(config, embedding, layer_type, x, positions)
    return np.allclose(result @ result.T, expected @ expected.T, rtol=1e-5, atol=1e-3)


def test_every_familys_own_config(families):
    wrong = []
    for name, (config_class, embedding) in families.items():
        config = build(config_class)
        for kind in rope_families.layer_types(config) or [None]:
            if name in REFUSED:
                with pytest.raises(ValueError, match=REFUSED[name]):
                    ours(dict_for(config, kind), np.ones((6, 1, 64), "float32"), POSITIONS)
            elif not agrees(dict_for(config, kind), config, embedding, kind):
                wrong.append((name, kind))
    assert wrong == []


def test_a_key_that_a_config_leaves_to_its_family_is_asked_for(families):
    wrong = []
    for name, (config_class, embedding) in families.items():
        config = build(config_class)
        for kind in rope_families.layer_types(config) if name not in REFUSED else []:
            whole = dict_for(config, kind)
            whole |= {} if kind else whole["rope_parameters"]
            for key in ("rope_theta", "partial_rotary_factor", "rope_interleave"):
                if (
                    whole.get("rope_type") == "proportional"
                    or key in FIXES.get(name, {})
                    or "rope_parameters" in FIXES.get(name, {})
                ):
                    continue
                given = whole | {key: None, "rope_parameters": None}
                try:
                    if key in whole and not agrees(given, config, embedding, kind):
                        wrong.append((name, key))
                except ValueError as error:
                    assert f'lacks the key "{key}"' in str(error), name
    assert wrong == []


@pytest.mark.parametrize("rope_type", ROPE_INIT_FUNCTIONS)
def test_every_type(families, rope_type):
    config_class, embedding = families["llama"]
    parameters = {"rope_type": rope_type, "rope_theta": 500.0, **TYPES[rope_type]}
    config = build(
        config_class, head_dim=64, max_position_embeddings=64, rope_parameters=parameters
    )
    assert agrees(config.to_dict(), config, embedding, None)


def test_every_arrangement_of_three_axes(families):
    # The first has two axes, and the second only shares a module with a multimodal model.
    served, skipped = [], {"neomme", "qwen3_omni_moe_talker_code_predictor", *REFUSED}
    for name, (config_class, embedding) in families.items():
        if not hasattr(embedding, "recomposition_frequencies") or name in skipped:
            continue
        config = build(config_class)
        kind = rope_families.layer_types(config)[0]
        sections = embedding(config).mrope_section
        given = dict_for(config, kind) | {"mrope_section": sections[kind] if kind else sections}
        if name == "hunyuan_vl_text":
            with pytest.raises(ValueError, match="different axes"):
                agrees(given, config, embedding, kind, AXES)
        else:
            assert agrees(given, config, embedding, kind, AXES), name
            served.append(name)
    assert {"qwen2_vl_text", "qwen3_vl_text", "glm4v_text", "ernie4_5_vl_moe_text"} <= set(served)


# Phi-MoE's code reads only the short ones.
FACTORS = TYPES["longrope"] | {"long_factor": [1.5] * 32}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("minimax_m2", {"rotary_dim": 16, "rope_theta": 5e6}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("hunyuan_v1_dense", {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
        (
            "phimoe",
            {
                "rope_scaling": {
                    "type": "longrope",
                    "short_mscale": 1.2,
                    "long_mscale": 1.4,
                    **FACTORS,
                },
                "rope_theta": 1e4,
            },
        ),
        ("phi3", {"rope_scaling": {"type": "yarn", **TYPES["longrope"]}, **LENGTH}),
        (
            "qwen2_5_vl_text",
            {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}, "rope_theta": 1e6},
        ),
        ("modernbert", {"global_rope_theta": 500.0}),
        (
            "gemma3_text",
            {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
@pytest.mark.parametrize("tokens", [4, 6], ids=["short", "long"])
def test_the_spellings_of_published_configs(families, name, keys, tokens):
    config_class, embedding = families[name]
    raw = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    raw |= {"max_position_embeddings": 4096, **keys}
    config = build(config_class, **raw)
    kind = "full_attention" if rope_families.layer_types(config) != [None] else None
    raw["model_type"] = name
    for given in (raw, raw | raw.get("rope_scaling", {"rope_type": "default"})):
        assert agrees(given, config, embedding, kind, POSITIONS[:tokens])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 512}),
        ("llama", {"rope_scaling": YARN | {"truncate": None}}),
    ],
    ids=["two-lengths", "null-truncate"],
)
def test_what_transformers_prefers(families, name, keys):
    config_class, embedding = families[name]
    raw = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 8192, **keys}
    assert agrees(raw | {"model_type": name}, build(config_class, **raw), embedding, None)


SWITCHES = [
    ("falcon", "alibi", True, False),
    ("esm", "position_embedding_type", "absolute", "rotary"),
    ("granitemoehybrid", "position_embedding_type", "nope", "rope"),
    ("seamless_m4t", "position_embeddings_type", "relative", "rotary"),
    ("wav2vec2-bert", "position_embeddings_type", "relative_key", "rotary"),
    ("wav2vec2-conformer", "position_embeddings_type", "relative", "rotary"),
    ("zamba2", "use_mem_rope", None, True),
]


@pytest.mark.parametrize(("name", "key", "off", "on"), SWITCHES)
def test_a_config_that_turns_rope_off_is_refused(name, key, off, on):
    x = np.ones((6, 1, 64), "float32")
    with pytest.raises(ValueError, match=f"{key} is .* no RoPE"):
        ours({"model_type": name, key: off}, x, POSITIONS)
    assert (ours({"model_type": name, key: on}, x, POSITIONS) == ours(None, x, POSITIONS)).all()


def test_every_switch_is_known():
    found = rope_families.with_field(r"alibi|position_embeddings?_type|use_\w*(rope|rotary)\w*")
    assert set(found) - {name for name, *_ in SWITCHES} == {"clvp_encoder"}
    for on in (True, False):
        with pytest.raises(ValueError, match=r"clvp_encoder|use_rotary_embedding"):
            given = {"model_type": "clvp_encoder", "use_rotary_embedding": on}
            ours(given, np.ones((6, 1, 64), "float32"), POSITIONS)


def test_every_original_length_that_a_family_has_by_default(families):
    found = rope_families.with_field("original_max_position_embeddings")
    raw = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 8192}
    raw["rope_scaling"] = {"type": "longrope", **TYPES["longrope"]}
    assert "phi3" in found
    for name, config_class in found.items():
        config = build(config_class, **raw)
        assert agrees(raw | {"model_type": name}, config, families[name][1], None), name


def test_every_familys_layers_without_rope():
    """A config that leaves them to its family gets what transformers fills in."""
    qkv = normal(np.random.default_rng(0), (9, 3, 16), "float32")

    def layers(**settings):
        sizes = {"max_batch_size": 1, "max_total_seq_len": 16, "prefill_chunk_size": 16}
        sizes |= {"num_layers": 8, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": 16}
        cache = ropewalk.KVCache.create(**sizes, dtype="float32", device="cpu", **settings)
        cache.add(0)
        with cache.step([0], [9]):
            return np.stack([cache.attention(layer, qkv) for layer in range(8)])

    found = rope_families.with_field("no_rope_layers|attn_temperature_tuning")
    assert "llama4_text" in found
    for name in found.keys() - REFUSED:
        config = found[name](num_hidden_layers=8)
        given = {"model_type": name, "rope_theta": 500.0, "floor_scale": 2}
        spelled = {"no_rope_layers": config.no_rope_layers}
        spelled["attn_temperature_tuning"] = getattr(config, "attn_temperature_tuning", False)
        results = [layers(rope_mode="normal", rope_scaling=x) for x in (given, given | spelled)]
        assert (results[0] == results[1]).all() and (results[0][2] != results[0][3]).any(), name


def test_every_key_that_a_model_reads_from_its_dict_is_known(families):
    """A new one needs its meaning, or a refusal, in tvm_wrapper/rope_scaling.cc."""
    from transformers.modeling_rope_utils import RopeParameters

    read = set(RopeParameters.__annotations__)
    for config_class, _ in families.values():
        source = rope_families.source(config_class.__module__.split(".")[-2])
        read |= set(re.findall(r'rope_param\w*(?:\[\w+\])?(?:\[|\.get\()"(\w+)"', source))
        read |= set(config_class.ignore_keys_at_rope_validation)
    known = {key for parameters in TYPES.values() for key in parameters}
    known |= {"rope_type", "rope_theta", "attention_factor", "truncate", "max_position_embeddings"}
    known |= {"alpha", "short_mscale", "long_mscale", "llama_4_scaling_beta"}
    known |= {"mrope_section", "mrope_interleaved", "interleaved"}
    assert read - known == set()
