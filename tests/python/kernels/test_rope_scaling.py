"""`rope_scaling`: the dicts of real configs, against transformers and against float64."""

import copy

import numpy as np
import pytest
import torch

import reference
import ropewalk
from arrays import assert_same_bits, normal, to_float64, to_torch

DIM, THETA = 64, 1e4
LENGTHS = {"original_max_position_embeddings": 4096, "max_position_embeddings": 131072}
BANDS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LENGTHS}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 3, DIM // 2).tolist(),
    "long_factor": np.linspace(1.5, 60, DIM // 2).tolist(),
    **LENGTHS,
}
FROM_TRANSFORMERS = {
    "default": {"rope_type": "default"},
    "own-theta": {"rope_type": "default", "rope_theta": 500000},
    "linear": {"type": "linear", "factor": 4},
    "both-keys": {"type": "dynamic", "rope_type": "linear", "factor": 2.5},
    "dynamic": {"type": "dynamic", "factor": 2.0, "max_position_embeddings": 4096},
    "llama3": {"rope_type": "llama3", **BANDS, "rope_theta": 5e5},
    "llama3-no-band": {"rope_type": "llama3", **BANDS, "high_freq_factor": 1.0},
    "yarn": YARN,
    "yarn-gpt-oss": YARN | {"rope_theta": 150000, "beta_fast": 32.0, "truncate": False},
    "yarn-deepseek": YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 0.707, "beta_slow": 2},
    "yarn-lone-mscale": YARN | {"mscale": 0.5},
    "yarn-own-factor": YARN | {"attention_factor": 0.9},
    "yarn-nulls": YARN | LENGTHS | {"factor": None, "attention_factor": None, "beta_fast": None},
    "yarn-partial": YARN | {"partial_rotary_factor": 0.25},
    "longrope": LONGROPE,
    "longrope-factor": LONGROPE | {"factor": 4.0},
    "longrope-own-factor": LONGROPE | {"attention_factor": 1.5},
}
FROM_MLC = {"gptj": {"rope_type": "gptj"}, "llama4": {"rope_type": "llama4", **BANDS}}
FROM_ONE_FAMILY = {
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    "mscales": LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.4},
    "mrope": {"type": "mrope", "mrope_section": [8, 12, 12]},
}
SCALINGS = FROM_TRANSFORMERS | FROM_MLC | FROM_ONE_FAMILY
# Around the length at which dynamic and longrope change.
HIGHEST_POSITIONS = [4095, 4096, 1_000_000]
CACHE = {"num_layers": 1, "num_qo_heads": 1, "num_kv_heads": 1, "head_dim": DIM, "device": "cpu"}
CACHE |= {"max_batch_size": 1, "max_total_seq_len": 16, "prefill_chunk_size": 16}
CACHE |= {"dtype": "float32", "rope_mode": "normal"}


def rotate(device, x, positions, scaling, **settings):
    x, positions = to_torch(x, device), to_torch(positions, device)
    return ropewalk.apply_rope_pos_ids(x, x, positions, rope_scaling=scaling, **settings)[0]


def cos_and_sin(device, positions, scaling, dim=DIM):
    """[tokens, dim]: what becomes of the pairs (1, 0)."""
    unit = np.zeros((len(positions), 1, DIM), np.float32)
    unit[..., : dim // 2] = 1
    return to_float64(rotate(device, unit, positions, scaling))[:, 0, :dim]


def transformers_embedding(scaling):
    from transformers import GPTNeoXConfig
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

    parameters = {"rope_theta": THETA, "partial_rotary_factor": 1.0} | copy.deepcopy(scaling)
    context = parameters.pop("max_position_embeddings", 131072)
    config = GPTNeoXConfig(
        hidden_size=DIM,
        num_attention_heads=1,
        max_position_embeddings=context,
        rope_parameters=parameters,
    )
    return GPTNeoXRotaryEmbedding(config)


@pytest.mark.parametrize("highest", HIGHEST_POSITIONS)
@pytest.mark.parametrize("name", FROM_TRANSFORMERS)
def test_follows_transformers(name, highest):
    positions = np.array([1, highest, 30])
    embedding = transformers_embedding(SCALINGS[name])
    cos, sin = (
        x[0].double().numpy() for x in embedding(torch.ones(1), torch.tensor(positions[None]))
    )
    pairs = cos.shape[-1] // 2
    ours = cos_and_sin("cpu", positions, SCALINGS[name], 2 * pairs)
    # transformers has float32 angles, so only early positions can be compared. The sines at
    # position 1 are compared relative to their size, which pins the slowest frequencies too.
    theirs = np.concatenate([cos[:, :pairs], sin[:, :pairs]], axis=1)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=3e-6)
    np.testing.assert_allclose(ours[2], theirs[2], atol=1e-5)


@pytest.mark.parametrize("highest", HIGHEST_POSITIONS)
@pytest.mark.parametrize("name", SCALINGS)
def test_matches_float64(device, name, highest):
    # The highest position is neither first nor last, and far from most tokens.
    positions = np.random.default_rng(0).integers(0, 4000, 1500)
    positions[1111] = highest
    x = normal(np.random.default_rng(1), (len(positions), 1, DIM), "float32")
    expected = reference.rope(x, positions, scaling=SCALINGS[name], position_scale=0.5)
    rotated = rotate(device, x, positions, SCALINGS[name], rope_scale=2.0)
    reference.assert_rope_close(rotated, expected, "float32")


@pytest.mark.parametrize("rows", [4096, 4097])
@pytest.mark.parametrize("name", SCALINGS)
def test_table_matches_float64(name, rows):
    table = ropewalk.cos_sin_cache(DIM, rows, THETA, SCALINGS[name])
    radians, magnitude = reference.frequencies(DIM, THETA, SCALINGS[name], length=rows)
    angles = np.arange(rows)[:, None] * radians
    assert table.dtype == np.float32
    expected = magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    np.testing.assert_allclose(table, expected, rtol=0, atol=2e-7)


def test_table_is_exact_at_position_one_million():
    angles = 1e6 * reference.frequencies(8)[0]
    last = ropewalk.cos_sin_cache(8, 1_000_001)[-1]
    np.testing.assert_allclose(last, np.concatenate([np.cos(angles), np.sin(angles)]), atol=1e-7)


@pytest.mark.parametrize(("truncate", "pair_12"), [(True, 7.01571e-3), (False, 6.79496e-3)])
def test_yarn_frequencies_worked_out_by_hand(device, truncate, pair_12):
    scaling = YARN | {"rope_theta": 150000, "beta_fast": 32, "beta_slow": 1, "truncate": truncate}
    table = ropewalk.cos_sin_cache(DIM, 101, rope_scaling=scaling)
    for row in (cos_and_sin(device, [100], scaling)[0], table[100]):
        cos, sin = np.split(row, 2)
        np.testing.assert_allclose(
            np.arctan2(sin, cos)[[12, 20]] / 100, [pair_12, 1.81883e-5], 1e-4
        )
        np.testing.assert_allclose(np.hypot(sin, cos), 1 + 0.1 * np.log(32), 1e-5)


@pytest.mark.parametrize(
    ("scaling", "same"),
    [
        ({}, None),
        ({"rope_type": None, "type": None}, None),
        ({"rope_theta": THETA}, None),
        (YARN | {"finetuned": True, "inv_theta_log_scale": 0.05}, YARN),
        (LONGROPE | {"type": "su"}, LONGROPE),
        (LONGROPE | {"type": "yarn"}, LONGROPE),
        (YARN | {"rope_type": "deepseek_yarn"}, YARN),
        (YARN | {"apply_yarn_scaling": False}, YARN | {"attention_factor": 1.0}),
        (YARN | {"apply_yarn_scaling": True, "attn_factor": 1, "llama_4_scaling_beta": 0}, YARN),
        ({"rotary_dim": 16}, {"partial_rotary_factor": 0.25}),
        ({"rotary_pct": 0.25}, {"partial_rotary_factor": 0.25}),
        ({"rope_pct": 0.25}, {"partial_rotary_factor": 0.25}),
        ({"qk_rope_head_dim": DIM, "partial_rotary_factor": 0.5}, None),
        ({"rotary_emb_base": 50}, {"rope_theta": 50}),
        ({"global_rope_theta": 50, "local_rope_theta": 7}, {"rope_theta": 50}),
        ({"layer_rope_theta": [50, 0, 50], "rope_theta": 7}, {"rope_theta": 50}),
        ({"rope_interleave": True}, {"rope_type": "gptj"}),
        ({"model_type": "cohere2"}, {"rope_type": "gptj"}),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, None),
        ({"model_type": "llama", "vocab_size": 9, "rope_scaling": None}, None),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama", "rope_scaling": YARN}},
            YARN,
        ),
        (YARN | {"rope_parameters": {"rope_theta": 50}}, YARN | {"rope_theta": 50}),
        (LONGROPE | {"long_factor": np.array(LONGROPE["long_factor"])}, LONGROPE),
    ],
)
def test_spellings_that_mean_the_same(scaling, same):
    for _ in range(2):  # the second call finds the dict remembered
        assert_same_bits(cos_and_sin("cpu", [9000], scaling), cos_and_sin("cpu", [9000], same))


@pytest.mark.parametrize("highest", [4095, 4096])
def test_a_config_merged_with_its_dict_follows_transformers(highest):
    """As in Phi-4-mini, the lengths, theta and the rotary part lie outside the dict."""
    from transformers import Phi3Config
    from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

    factors = {name: LONGROPE[name][:24] for name in ("short_factor", "long_factor")}
    config = {"hidden_size": DIM, "num_attention_heads": 1, "model_type": "phi3", **LENGTHS}
    config |= {"rope_theta": 5e4, "partial_rotary_factor": 0.75}
    config["rope_scaling"] = {"type": "longrope", **factors}
    embedding = Phi3RotaryEmbedding(Phi3Config.from_dict(copy.deepcopy(config)))
    cos, sin = embedding(torch.ones(1), torch.tensor([[1, highest]]))
    ours = cos_and_sin("cpu", [1, highest], config | config["rope_scaling"], 48)
    np.testing.assert_allclose(ours[0], torch.cat([cos[0, 0, :24], sin[0, 0, :24]]), rtol=3e-6)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"model_type": "gpt_neox"}, 'lacks the key "partial_rotary_factor"'),
        ({"rotary_dim": 2 * DIM}, "rotary_dim is 128, expected at most the head size"),
        ({"qk_rope_head_dim": 16}, "MLA rotates the last features"),
    ],
)
def test_a_width_that_the_config_leaves_open_must_be_given(scaling, message):
    x, positions = normal(np.random.default_rng(0), (2, 1, DIM), "float32"), np.array([3, 9])
    with pytest.raises(ValueError, match=message):
        rotate("cpu", x, positions, scaling)
    expected = reference.rope(x, positions, rotary_dim=16)
    reference.assert_rope_close(
        rotate("cpu", x, positions, scaling, rotary_dim=16), expected, "float32"
    )


def test_proportional_turns_a_quarter_of_gemma_4s_pairs(device):
    x = normal(np.random.default_rng(0), (3, 2, 512), "bfloat16")
    scaling = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    rotated = rotate(device, x, np.array([1, 700, 90000]), scaling)
    expected = reference.rope(x, [1, 700, 90000], scaling=scaling)
    reference.assert_rope_close(rotated, expected, "bfloat16")
    for still in (slice(64, 256), slice(320, 512)):
        assert_same_bits(rotated[..., still], x[..., still])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rotary_dim", [DIM, 6])
def test_llama_4_scaling_beta_grows_the_whole_query_and_not_the_key(device, dtype, rotary_dim):
    positions = np.array([0, 4095, 4096, 8191, 8192, 1_000_000, -5000])
    x, scaling = (
        normal(np.random.default_rng(0), (7, 3, DIM), dtype),
        YARN | {"llama_4_scaling_beta": 0.1},
    )
    tensors = [to_torch(array, device) for array in (x, x, positions)]
    ropewalk.apply_rope_pos_ids_inplace(*tensors, rotary_dim, rope_scaling=scaling)
    plain = reference.rope(x, positions, rotary_dim=rotary_dim, scaling=YARN)
    growth = 1 + 0.1 * np.log1p([0, 0, 1, 1, 2, 244, 0])
    reference.assert_rope_close(tensors[0], plain * growth[:, None, None], dtype)
    reference.assert_rope_close(tensors[1], plain, dtype)
    with pytest.raises(ValueError, match=r"llama_4_scaling_beta, which .* no place in a table"):
        ropewalk.cos_sin_cache(DIM, 4, rope_scaling=scaling)


def test_dynamic_without_a_length_serves_the_models_context_and_says_so():
    bare = {"type": "dynamic", "factor": 2.0}
    with pytest.warns(UserWarning, match="cos_sin_cache: .* nothing is scaled"):
        table = ropewalk.cos_sin_cache(DIM, 4096, rope_scaling=bare)
    assert_same_bits(table, ropewalk.cos_sin_cache(DIM, 4096, rope_scaling=SCALINGS["dynamic"]))

    with pytest.warns(UserWarning, match="create_paged_kv_cache: .* nothing is scaled"):
        cache = ropewalk.KVCache.create(**CACHE, rope_scaling=bare)
    qkv, results = normal(np.random.default_rng(0), (9, 3, DIM), "float32"), []
    for each in (cache, ropewalk.KVCache.create(**CACHE, rope_scaling=SCALINGS["dynamic"])):
        each.add(0)
        with each.step([0], [9]):
            results.append(each.attention(0, qkv))
    assert_same_bits(*results)

    with pytest.warns(UserWarning, match="apply_rope_pos_ids: .* nothing is scaled"):
        rotated = cos_and_sin("cpu", [4095], dict(bare))
    assert_same_bits(rotated, cos_and_sin("cpu", [4095], SCALINGS["dynamic"]))

    # This asks for the frequencies of a given length, which cannot be known.
    with pytest.raises(ValueError, match='lacks the key "max_position_embeddings"'):
        ropewalk.KVCache.create(**CACHE, rope_scaling=bare, rope_scaling_length=9000)


def test_a_dict_changed_between_calls_is_read_again():
    scaling = copy.deepcopy(LONGROPE)
    before = cos_and_sin("cpu", [5], scaling)
    scaling["short_factor"][0] = 5.0
    after = cos_and_sin("cpu", [5], scaling)
    assert np.arctan2(after[0, DIM // 2], after[0, 0]) == pytest.approx(1.0, abs=1e-5)
    assert np.flatnonzero(before != after).tolist() == [0, DIM // 2]


def without(scaling, *keys):
    return {key: value for key, value in scaling.items() if key not in keys}


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"rope_type": "axial"}, 'rope_type is "axial", expected one of default, linear'),
        ({"type": 3}, "type is 3, expected a string"),
        ({"factor": 2.0}, 'lacks "rope_type"'),
        ({"full_attention": YARN}, "pass the dict of one layer type"),
        ({"type": "linear"}, 'linear lacks the key "factor"'),
        (
            without(LONGROPE, *LENGTHS),
            '"original_max_position_embeddings", which config.json keeps',
        ),
        (without(SCALINGS["llama3"], "low_freq_factor"), 'lacks the key "low_freq_factor"'),
        (without(YARN, "factor"), 'lacks the key "factor"'),
        (without(YARN, *LENGTHS), 'lacks the key "original_max_position_embeddings"'),
        (without(LONGROPE, "long_factor"), 'lacks the key "long_factor"'),
        (without(LONGROPE, "max_position_embeddings"), 'lacks the key "max_position_embeddings"'),
        (LONGROPE | {"short_factor": [1.0] * 5}, "short_factor has 5 numbers, expected 32"),
        (LONGROPE | {"long_factor": [0.0] * 32}, "long_factor is 0, expected"),
        (LONGROPE | {"long_factor": ["1"] * 32}, "expected a list of finite numbers"),
        (LONGROPE | {"short_mscale": 1.2}, 'lacks the key "long_mscale"'),
        (YARN | {"short_mscale": 1.2}, "short_mscale is 1.2, expected it only with the type long"),
        (YARN | {"alpha": 1000}, "alpha is 1000, expected it only with the type dynamic"),
        (YARN | {"attn_factor": 0.5}, "attn_factor is 0.5, expected 1"),
        (YARN | {"llama_4_scaling_beta": -1}, "llama_4_scaling_beta is -1, expected"),
        ({"model_type": "gemma3_text", "rope_type": "default"}, 'lacks the key "rope_theta"'),
        ({"model_type": "chatglm", "rope_ratio": 500}, 'the key "rope_ratio" but lacks'),
        (YARN | {"layer_rope_theta": [50, 60]}, "expected one value for all layers"),
        (YARN | {"rope_scaling_layers": [1]}, "pass the dict of one layer"),
        (YARN | {"rotary_value": True}, "values do not rotate"),
        ({"mrope_section": [1.5, 2, 3]}, "expected a count of pairs for each axis"),
        ({"rope_interleave": 1}, "rope_interleave is 1, expected true or false"),
        (YARN | {"factor": "4"}, 'factor is "4", expected a finite number above 0'),
        (YARN | {"factor": -1}, "factor is -1, expected"),
        (YARN | {"factor": float("nan")}, "factor is NaN, expected"),
        (YARN | {"truncate": "no"}, "expected true or false"),
        (YARN | {"rope_theta": 1}, "rope_theta is 1, expected more than 1"),
        (YARN | {"original_max_position_embeddings": 0.5}, "expected a whole number"),
        (SCALINGS["llama3"] | {"high_freq_factor": 0.5}, "high_freq_factor is 0.5, expected"),
    ],
)
def test_a_bad_dict_is_refused_with_nothing_written(device, scaling, message):
    q, k = (to_torch(np.ones((1, 1, DIM)), device, "float32") for _ in range(2))
    with pytest.raises(ValueError, match=f"ropewalk.apply_rope_pos_ids_inplace: .*{message}"):
        ropewalk.apply_rope_pos_ids_inplace(q, k, to_torch([3], device), rope_scaling=scaling)
    assert (q == 1).all() and (k == 1).all()
    with pytest.raises(ValueError, match=f"ropewalk.cos_sin_cache: .*{message}"):
        ropewalk.cos_sin_cache(DIM, 4, rope_scaling=scaling)


@pytest.mark.parametrize("scaling", ["yarn", [YARN], {"factor": object()}])
def test_what_is_no_json_dict_is_refused(scaling):
    with pytest.raises(TypeError, match=r"ropewalk\.cos_sin_cache: rope_scaling is"):
        ropewalk.cos_sin_cache(DIM, 4, rope_scaling=scaling)
