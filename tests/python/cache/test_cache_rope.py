"""In the cache: the heads' norm, multimodal positions, and RoPE from a whole config."""

import numpy as np
import pytest

import reference
import ropewalk
from arrays import FP8, normal, to_numpy, to_torch
from cache_model import SMALL, CheckedCache, builtin

MROPE = {"type": "mrope", "mrope_section": [2, 3, 3]}
BETA = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LINEAR = {"rope_type": "linear", "factor": 4.0}
# Two tokens of text, an image of 2 x 3, and one more token.
PROMPT = np.array(
    [[0, 1, 2, 2, 2, 2, 2, 2, 5], [0, 1, 2, 2, 2, 3, 3, 3, 5], [0, 1, 2, 3, 4, 2, 3, 4, 5]]
)


def create(device="cpu", **settings):
    cache = ropewalk.KVCache.create(
        device=device, **SMALL | {"num_layers": 1, "rope_mode": "normal"} | settings
    )
    cache.add(0)
    return cache


def draw(tokens, dtype="float32", dim=16):
    return normal(np.random.default_rng(tokens), (tokens, 8, dim), dtype)


def run(cache, device, batch, qkv, parents=None, positions=None, **options):
    with cache.step(batch, batch.values(), parents, positions=positions):
        return to_numpy(cache.attention(0, to_torch(qkv, device), **options))


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16", "head_dim": 128},
        {"dtype": "float16", "head_dim": 72, "rope_mode": "none"},
        {"dtype": "float32", "head_dim": 16, "rope_mode": "inline"},
    ],
    ids=["normal", "none", "inline"],
)
@pytest.mark.parametrize("normalize_v", [False, True])
def test_the_norm_comes_before_rope_and_the_write(device, settings, normalize_v):
    dtype, dim = settings["dtype"], settings["head_dim"]
    qkv, weights = draw(41, dtype, dim), normal(np.random.default_rng(0), (2, dim), dtype) / 4
    weights = weights.astype(qkv.dtype)
    cache = create(device, **settings)
    norm = ropewalk.QKNorm(*to_torch(weights, device), 1e-3, 0.5, normalize_v)
    out = [
        run(cache, device, {0: len(part)}, part, qk_norm=norm) for part in np.split(qkv, [33, 40])
    ]

    q, k, v = np.split(qkv, [4, 6], axis=1)
    positions = np.arange(41) * (settings.get("rope_mode") != "none")
    q, k = (
        reference.rope(reference.rms_norm(x, weight, 1e-3, 0.5), positions)
        for x, weight in zip((q, k), weights, strict=True)
    )
    expected = reference.attention(q, k, reference.rms_norm(v, eps=1e-3) if normalize_v else v)
    reference.assert_attention_close(
        np.concatenate(out), expected, dtype, roundings=2 + normalize_v
    )


@pytest.mark.parametrize(
    ("settings", "norm", "message"),
    [
        ({}, ropewalk.QKNorm(np.ones(8, "float32"), None), "q_weight has shape"),
        ({}, ropewalk.QKNorm(None, None, -1.0), "eps is -1"),
        ({"manager": "tvm"}, ropewalk.QKNorm(None, None), "cannot serve"),
    ],
)
def test_a_refused_norm_undoes_the_step(settings, norm, message):
    cache = create(**settings)
    with pytest.raises(ValueError, match=message):
        run(cache, "cpu", {0: 3}, draw(3), qk_norm=norm)
    assert cache.length(0) == 0


@pytest.mark.parametrize("manager", ["ropewalk", "tvm"])
def test_llama_4_scaling_beta(device, manager):
    cache = create(device, rope_scaling=BETA | {"llama_4_scaling_beta": 0.1}, manager=manager)
    qkv, positions = draw(30), np.arange(30)
    out = [run(cache, device, {0: len(part)}, part) for part in np.split(qkv, [29])]
    q, k = (reference.rope(x, positions, scaling=BETA) for x in (qkv[:, :4], qkv[:, 4:6]))
    q *= 1 + 0.1 * np.log1p(positions // 8)[:, None, None]
    expected = reference.attention(q, k, qkv[:, 6:])
    reference.assert_attention_close(np.concatenate(out), expected, "float32", roundings=2)


@pytest.mark.parametrize(
    ("keys", "beta"),
    [
        ({}, 0.1),
        ({"attn_temperature_tuning": 4, "attn_scale": 0.5}, 0.5),
        ({"attn_temperature_tuning": False}, 0),
    ],
)
def test_llama_4s_fourth_layer_is_tuned_and_not_rotated(device, keys, beta):
    config = {"model_type": "llama4_text", "rope_theta": 5e5, "floor_scale": 8} | keys
    cache = create(device, num_layers=4, rope_scaling={"text_config": config})
    qkv, out = draw(24), []
    for part in np.split(qkv, [23]):
        with cache.step([0], [len(part)]):
            results = [cache.attention(layer, to_torch(part, device)) for layer in range(4)]
        out.append(to_numpy(results[3]))
    q = qkv[:, :4] * (1 + beta * np.log1p(np.arange(1, 25) // 8))[:, None, None]
    expected = reference.attention(q, qkv[:, 4:6], qkv[:, 6:])
    reference.assert_attention_close(np.concatenate(out), expected, "float32", roundings=2)


def test_layer_types_choose_the_rope_of_a_layer_without_a_window():
    config = {
        "model_type": "gemma2",
        "layer_types": ["sliding_attention"],
        "rope_local_base_freq": 50.0,
    }
    qkv = draw(9)
    out = run(create(rope_scaling=config), "cpu", {0: 9}, qkv)
    q, k = (reference.rope(x, np.arange(9), theta=50.0) for x in (qkv[:, :4], qkv[:, 4:6]))
    expected = reference.attention(q, k, qkv[:, 6:])
    reference.assert_attention_close(out, expected, "float32", roundings=2)


def assert_last_rows(out, qkv, positions, scaling=MROPE):
    q, k = (reference.rope(x, positions, scaling=scaling) for x in (qkv[:, :4], qkv[:, 4:6]))
    expected = reference.attention(q[-len(out) :], k, qkv[:, 6:])
    reference.assert_attention_close(out, expected, "float32", roundings=2)


def then(positions, *text):
    return np.concatenate([positions, np.tile(text, (3, 1))], axis=1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_text_goes_on_after_the_highest_position_of_an_image(device, interleaved):
    scaling = {"mrope_section": [4, 2, 2], "mrope_interleaved": interleaved}
    cache, qkv = create(device, rope_scaling=scaling), draw(12)
    cache.add(1)
    for rows in (slice(0, 4), slice(4, 9)):  # cut inside the image
        given = to_torch(PROMPT[:, rows], device)
        out = run(cache, device, {0: given.shape[1]}, qkv[rows], positions=given)
        assert_last_rows(out, qkv[: rows.stop], PROMPT[:, : rows.stop], scaling)
    out = run(cache, device, {1: 3, 0: 2}, np.concatenate([qkv[:3], qkv[9:11]]))
    assert_last_rows(out[:3], qkv[:3], np.arange(3), scaling)
    assert_last_rows(out[3:], qkv[:11], then(PROMPT, 6, 7), scaling)


@pytest.mark.parametrize(("kept", "position"), [(9, 6), (8, 5), (6, 5), (4, 4), (2, 2)])
def test_forks_pops_and_trees_keep_their_place_after_an_image(device, kept, position):
    cache, qkv = create(device, rope_scaling=MROPE), draw(9)
    run(cache, device, {0: 9}, qkv, positions=PROMPT)
    with pytest.raises(KeyError), cache.step([0], [1], positions=[[70], [80], [90]]):
        raise KeyError
    cache.fork(0, 1, kept)
    cache.pop(0, 9 - kept)
    history = np.concatenate([qkv[:kept], draw(2)])
    assert_last_rows(
        run(cache, device, {0: 2}, draw(2)), history, then(PROMPT[:, :kept], position, position + 1)
    )
    out = run(cache, device, {1: 3}, draw(2)[[0, 0, 1]], parents=[[-1, -1, 1]])
    assert_last_rows(out[1:], history, then(PROMPT[:, :kept], position, position + 1))


@pytest.mark.cuda
def test_a_graph_follows_the_positions_of_later_steps():
    import torch

    cache, qkv, graph = create("cuda", rope_scaling=MROPE), draw(10), torch.cuda.CUDAGraph()
    cache.add(1)
    token, norm = to_torch(qkv[9:], "cuda"), ropewalk.QKNorm(None, None)
    run(cache, "cuda", {0: 9}, qkv[:9], positions=PROMPT, qk_norm=norm)
    with cache.step([1], [1]):
        with torch.cuda.graph(graph):
            out = cache.attention(0, token, qk_norm=norm)
        graph.replay()
    with cache.step([0], [1]):
        graph.replay()
    qkv[:, :6] = reference.rms_norm(qkv[:, :6])
    assert_last_rows(to_numpy(out), qkv, then(PROMPT, 6))


@pytest.mark.parametrize(
    ("settings", "step", "message"),
    [
        ({"rope_scaling": None}, {}, "only with an mrope_section"),
        ({"support_sliding_window": True}, {}, "not inline"),
        ({"manager": "tvm"}, {}, "cannot serve"),
        ({}, {"parents": [[-1] * 9]}, "none with parents"),
        ({}, {"positions": PROMPT[:2]}, r"18 elements, expected \[3, 9\]"),
        ({}, {"positions": PROMPT.T}, r"expected integers of shape \[axes, 9\]"),
        ({}, {"positions": PROMPT / 2}, "positions is float64"),
        ({}, {"positions": PROMPT - 1}, "positions holds -1"),
    ],
)
def test_bad_positions_are_refused(settings, step, message):
    cache = create(**{"rope_scaling": MROPE} | settings)
    with pytest.raises(ValueError, match=message):
        run(cache, "cpu", {0: 9}, draw(9), **{"positions": PROMPT} | step)
    assert_last_rows(run(cache, "cpu", {0: 9}, draw(9)), draw(9), np.arange(9))


def test_a_checkpoint_cannot_hold_an_images_positions():
    cache = create(rope_scaling=MROPE)
    run(cache, "cpu", {0: 9}, draw(9), positions=PROMPT)
    with pytest.raises(ValueError, match="has multimodal positions"):
        builtin("get_checkpoint_metadata")(cache.raw, 0)


PLAIN, NONE = {"rope_theta": 20.0}, {"rope_mode": "none"}
SCALED = {"rope_theta": 500.0, "rope_scaling": LINEAR}


@pytest.mark.parametrize(
    ("config", "sliding", "full"),
    [
        (SCALED | {"rope_local_base_freq": 20.0}, PLAIN, SCALED),
        (SCALED | {"model_type": "gemma3_text"}, {}, SCALED),
        (SCALED | {"model_type": "olmo3"}, {"rope_theta": 500.0}, SCALED),
        (LINEAR | {"global_rope_theta": 500.0, "local_rope_theta": 20.0}, SCALED | PLAIN, SCALED),
        ({"rope_parameters": {"sliding_attention": PLAIN, "full_attention": None}}, PLAIN, NONE),
        (PLAIN | {"no_rope_layers": [0, 1]}, NONE, PLAIN),
        (PLAIN | {"no_rope_layers": [], "no_rope_layer_interval": 2}, PLAIN, NONE),
        (SCALED | {"rope_scaling_layers": [1]}, {"rope_theta": 500.0}, SCALED),
        ({"layer_rope_theta": [20.0, 0]}, PLAIN, NONE),
        ({"rope_theta": [20.0, 1e4], "partial_rotary_factors": [1, 0.5]}, PLAIN, {"rotary_dim": 8}),
    ],
)
def test_a_config_gives_each_layer_its_own_rope(config, sliding, full):
    settings = SMALL | {"rope_mode": "normal", "layers": [{"window": 8}, {}]}
    raw = ropewalk.create_paged_kv_cache(device="cpu", rope_scaling=config, **settings)
    settings["layers"] = [{"window": 8} | sliding, full]
    CheckedCache("cpu", raw=raw, **settings).start(0, 20)


def test_rope_interleave_pairs_neighbours_under_any_scaling(device):
    qkv = draw(9)
    out = run(create(device, rope_scaling=BETA | {"rope_interleave": True}), device, {0: 9}, qkv)
    q, k = (
        reference.rope(x, range(9), scaling=BETA, interleave=True)
        for x in (qkv[:, :4], qkv[:, 4:6])
    )
    reference.assert_attention_close(
        out, reference.attention(q, k, qkv[:, 6:]), "float32", roundings=2
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"model_type": "gemma3_text"}}, 'lacks the key "rope_theta"'),
        ({"rope_scaling": {"mrope_section": [1, 1, 1]}}, "adds up to 3, expected the 8"),
        ({"rope_scaling": {"no_rope_layers": [1]}, "num_layers": 2}, "a number for each layer"),
        ({"rope_scaling": {"no_rope_layers": [1, 0]}, "num_layers": 2, "manager": "tvm"}, "differ"),
        (
            {"rope_scaling": BETA | {"llama_4_scaling_beta": 1}, "rope_mode": "inline"},
            "inline RoPE",
        ),
        ({"dtype": "float16", "kv_dtype": FP8, "k_scale": [1, 2, 3]}, "each of the 2 KV heads"),
        ({"dtype": "float16", "kv_dtype": FP8, "v_scale": [1, 0]}, r"v_scale is \[1,0\]"),
        ({"head_dim": 512, "support_sliding_window": True}, "more than 256 only without inline"),
        ({"k_scale": [1, 2]}, "expected 1 without kv_dtype"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        create(**settings)
