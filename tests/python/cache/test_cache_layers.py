"""Each layer's own settings, FP8 pages, and the pages that sliding layers give back."""

import numpy as np
import pytest

import reference
import ropewalk
from arrays import E5M2, FP8, assert_same_bits, normal, to_float64, to_numpy, to_torch
from cache_model import SMALL, CheckedCache, builtin, empty, random_tree

LINEAR = {"rope_type": "linear", "factor": 4.0}
FAMILIES = {
    "gemma 4": {
        "rope_mode": "normal",
        "head_dim": 128,
        "rope_scaling": LINEAR,
        "layers": [
            {"head_dim": 64, "window": 24, "rope_theta": 50.0, "rope_scaling": None},
            {"num_kv_heads": 1, "rotary_dim": 32, "soft_cap": 2.0},
        ],
    },
    "llama 4": {
        "rope_mode": "normal",
        "head_dim": 64,
        "chunk": 40,
        "layers": [{}, {"rope_mode": "none", "chunk": None, "attn_score_scaling_factor": 0.5}],
    },
    "gpt-oss": {"head_dim": 64, "sinks": True, "layers": [{"window": 16}, {"num_qo_heads": 2}]},
    "both limits": {"head_dim": 64, "window": 30, "chunk": 50},
}


def grow(checked):
    checked.start(0, 150)
    checked.start(1, 3)
    checked.fork(0, 2, 141)
    for batch in [{0: 1, 1: 1, 2: 1}, {0: 60, 1: 45, 2: 1}, {1: 1}]:
        checked.step(batch)
    for first, size in [(0, 40), (40, 9)]:
        checked.step({i: random_tree(checked.rng, size, first) for i in range(3)})
    checked.commit({0: 48, 1: 20, 2: -1})
    checked.pop(0, 7)
    checked.check_everything()
    checked.check_no_leak()


@pytest.mark.parametrize(("dtype", "frees"), [("float32", False), ("float16", True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_with_their_own_settings(device, family, dtype, frees):
    grow(CheckedCache(device, dtype=dtype, free_sliding_pages=frees, **FAMILIES[family]))


def test_a_layers_theta_wins_over_that_of_an_inherited_dict():
    settings = SMALL | {"rope_mode": "normal", "layers": [{"rope_theta": 20.0}, {}]}
    scaling = LINEAR | {"rope_theta": 500.0}
    raw = ropewalk.create_paged_kv_cache(device="cpu", rope_scaling=scaling, **settings)
    CheckedCache("cpu", raw=raw, rope_theta=500.0, rope_scaling=LINEAR, **settings).start(0, 9)


@pytest.mark.parametrize("limit", ["window", "chunk"])
def test_the_sliding_theta_reaches_any_layer_with_a_limit(limit):
    settings = SMALL | {"rope_mode": "normal", "layers": [{limit: 8}, {}]}
    raw = ropewalk.create_paged_kv_cache(device="cpu", sliding_rope_theta=20.0, **settings)
    settings["layers"][0]["rope_theta"] = 20.0
    CheckedCache("cpu", raw=raw, **settings).start(0, 20)


def test_a_dict_for_each_type_of_layer():
    kinds = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 8}
    sliding, full = {"rope_type": "default", "rope_theta": 20.0}, LINEAR | {"rope_theta": 1e6}
    settings = SMALL | kinds | {"rope_mode": "normal"}
    by_type = {"sliding_attention": sliding, "full_attention": full}
    raw = ropewalk.create_paged_kv_cache(device="cpu", rope_scaling=by_type, **settings)
    layers = [{"rope_scaling": sliding}, {"rope_scaling": full}]
    CheckedCache("cpu", raw=raw, layers=layers, **settings).start(0, 20)


def test_shared_kv_must_have_the_heads_of_its_layer():
    checked = CheckedCache("cpu", layers=[{}, {"num_kv_heads": 1}])
    checked.add(0)

    def share_with_the_first(layer, q, k, v, _):
        if layer == 1:
            with pytest.raises(ValueError, match=r"k has shape \[3, 1, 16\], expected \[3, 2, 16"):
                checked.cache.attention_with_shared_kv(0, *map(checked.tensor, (q, k, v)))

    checked.step({0: 3}, after_layer=share_with_the_first)


def test_a_soft_cap_of_zero_is_none():
    CheckedCache("cpu", soft_cap=0.0).start(0, 5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fp8_pages(device, dtype):
    layers = [{"k_scale": 0.25, "window": 50}, {"v_scale": 2.0}]
    grow(CheckedCache(device, dtype=dtype, head_dim=128, kv_dtype=FP8, v_scale=0.5, layers=layers))


@pytest.mark.parametrize("kv_dtype", [FP8, E5M2])
def test_a_scale_for_each_kv_head(device, kv_dtype):
    # The small scales saturate, so a scale of the wrong head shows.
    layers = [{"k_scale": np.array([2.0**-16, 4]), "v_scale": [0.5]}, {"v_scale": (2.0, 2.0**-16)}]
    checked = CheckedCache(device, dtype="float16", head_dim=64, kv_dtype=kv_dtype, layers=layers)
    checked.start(0, 70)
    checked.fork(0, 1, 50)
    checked.step({0: 1, 1: 3})


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gemma_4s_heads_of_512_beside_heads_of_256(device, dtype):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    layers = [{"head_dim": 256, "window": 24}, {"num_kv_heads": 1, "rope_scaling": full}]
    checked = CheckedCache(device, dtype=dtype, head_dim=512, rope_mode="normal", layers=layers)
    checked.start(0, 70)
    checked.fork(0, 1, 50)
    checked.step({0: 1, 1: 3})


def test_fp8_latents(device):
    mla = {"attn_kind": "mla", "num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
    grow(CheckedCache(device, "builtins", dtype="float16", kv_dtype=FP8, k_scale=0.5, **mla))


def test_fp8_pages_hold_rotated_keys_over_their_scale(device):
    settings = {"num_layers": 1, "dtype": "float16", "rope_mode": "normal", "kv_dtype": FP8}
    cache = ropewalk.KVCache.create(device=device, k_scale=0.3, v_scale=0.7, **SMALL | settings)
    qkv = normal(np.random.default_rng(0), (40, 8, 16), "float16")
    cache.add(0)
    with cache.step([0], [40]):
        out = cache.attention(0, to_torch(qkv, device))
    stored = [to_torch(np.zeros((1, 40, 2, 16)), device, FP8) for _ in "kv"]
    builtin("debug_get_kv")(cache.raw, 0, 0, 40, *stored)
    k, v = to_float64(stored[0])[0] * 0.3, to_float64(stored[1])[0] * 0.7
    q, exact = (reference.rope(x, np.arange(40)) for x in (qkv[:, :4], qkv[:, 4:6]))
    np.testing.assert_allclose(k, exact, rtol=2**-4 + 2**-10, atol=0.3 * 2**-10)
    reference.assert_attention_close(out, reference.attention(q, k, v), "float16", roundings=2)


def test_a_sliding_layers_memory_follows_its_window(device):
    sizes = {"max_batch_size": 2, "prefill_chunk_size": 32, "max_total_seq_len": 64, "window": 20}
    checked = CheckedCache(device, free_sliding_pages=True, **sizes)
    checked.start(0, 400)
    assert checked.total_pages - checked.cache.free_pages <= 3
    for refused in (lambda: checked.fork(0, 1, 300), lambda: checked.pop(0, 100)):
        with pytest.raises(ValueError, match=r"position 300 of sequence 0.*has freed"):
            refused()
    k, v = (empty((2, 1, 2, 16), "float32", device) for _ in "kv")
    with pytest.raises(ValueError, match="token 5 of sequence 0 lies in a page that"):
        builtin("debug_get_kv")(checked.cache.raw, 0, 5, 6, k, v)
    checked.pop(0, 16)
    checked.fork(0, 1, 0)
    checked.check_everything()
    checked.check_no_leak()


def test_engines_are_told_the_stated_capacity_when_every_layer_frees_its_pages():
    settings = SMALL | {"max_total_seq_len": 32768, "window": 32, "free_sliding_pages": True}
    assert ropewalk.KVCache.create(device="cpu", **settings).free_pages == 32768 // 16 + 1


def test_refused_sinks_fail_the_layer():
    checked = CheckedCache("cpu", "builtins")
    checked.cache.raw = ropewalk.create_paged_kv_cache(device="cpu", **SMALL)
    checked.add(0)
    checked.sinks[1], drawn = np.zeros(3, "float32"), checked.draw(1)
    with checked.cache.step([0], [1]), pytest.raises(ValueError, match="sinks"):
        for layer in range(2):
            checked.prepare(layer, *checked.inputs(layer, drawn), 1.0)()
    assert checked.cache.length(0) == 0


def test_a_full_sliding_pool_says_what_sized_it():
    sizes = {"max_batch_size": 1, "prefill_chunk_size": 16, "layers": [{"window": 16}, {}]}
    checked = CheckedCache("cpu", free_sliding_pages=True, **sizes)
    with pytest.raises(ropewalk.CacheFullError, match=r"sliding layers.*max_batch_size"):
        for seq_id in range(9):
            checked.start(seq_id, 16)
    assert checked.cache.free_pages == 0


@pytest.mark.parametrize("length", [1, 19])
@pytest.mark.parametrize("windows", [False, True])
def test_same_bits_whatever_else_is_in_the_step(device, length, windows):
    """Alone, among decodes, beside prefills, and beside forks that read their prefix together."""
    settings = {"dtype": "float16", "rope_mode": "normal", "head_dim": 64, "num_layers": 3}
    settings |= {"layers": [{}, {"window": 100}, {"chunk": 128}], "support_sliding_window": windows}
    settings |= {"max_batch_size": 40, "max_total_seq_len": 2048, "prefill_chunk_size": 512}
    cache = ropewalk.KVCache.create(device=device, **SMALL | settings)
    rng = np.random.default_rng(0)

    def step(batch, qkv=None):
        others = normal(rng, (sum(batch.values()), 8, 64), "float16")
        qkv = others if qkv is None else np.concatenate([others[: -len(qkv)], qkv])
        with cache.step(batch, batch.values()):
            outputs = [cache.attention(layer, to_torch(qkv, device)) for layer in range(3)]
        return np.stack([to_numpy(out)[-length:] for out in outputs])

    for seq_id, past in enumerate([300, 512, 7]):
        cache.add(seq_id)
        step({seq_id: past})
    for child in range(3, 39):
        cache.fork(1, child)
    own, results = normal(rng, (length, 8, 64), "float16"), []
    for others in [{}, {1: 1, 2: 1}, {2: 200, 1: 3}, dict.fromkeys(range(3, 39), 1)]:
        results.append(step(others | {0: length}, own))
        cache.pop(0, length)
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16", "rope_mode": "normal", "sinks": True, "layers": [{"window": 9}, {}]},
        {"rope_mode": "inline", "support_sliding_window": True, "num_layers": 1},
        {"dtype": "bfloat16", "kv_dtype": FP8, "num_layers": 1},
        {"dtype": "float16", "attn_kind": "mla", "num_kv_heads": 1, "v_head_dim": 8},
    ],
    ids=["layers", "inline", "fp8", "mla"],
)
def test_forks_that_read_their_prefix_together(device, settings):
    """Two runs of siblings, with strangers before, between and after them."""
    sizes = {"max_batch_size": 24, "max_total_seq_len": 5000, "prefill_chunk_size": 256}
    checked = CheckedCache(device, "builtins", **sizes, **settings)
    checked.start(100, 2100)
    checked.fork(100, 200, 1000)
    for _ in range(5):
        checked.step({200: 220})
    for seq_id in range(23):
        if seq_id % 11 == 0:
            checked.start(seq_id, 20)
        else:
            checked.fork(100 if seq_id < 11 else 200, seq_id, 2090 + seq_id % 11)
    checked.step(dict.fromkeys(range(23), 1))
    checked.step(dict.fromkeys(range(23), 3) | {11: 90})
    if "support_sliding_window" not in settings:
        checked.step({seq_id: [-1, 0, 0] for seq_id in range(23)})


def test_the_cache_takes_what_the_functions_take():
    qkv = np.random.default_rng(0).standard_normal((9, 8, 16), "float32")
    sinks = np.arange(4, dtype="float16")
    settings = SMALL | {"num_layers": 1, "device": "cpu", "window": -1, "chunk": 0}
    cache = ropewalk.KVCache.create(**settings)
    cache.add(0)
    with cache.step([0], [9]):
        out = cache.attention(0, qkv, sinks=sinks)
    expected = reference.attention(qkv[:, :4], qkv[:, 4:6], qkv[:, 6:], sinks=sinks)
    reference.assert_attention_close(out, expected, "float32")
