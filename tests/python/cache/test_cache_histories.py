"""Seeded histories through the cache, with NaN in every unused slot."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reference
from arrays import FLOAT_TYPES, FP8, assert_same_bits, normal, to_numpy
from cache_model import CheckedCache, builtin, empty, random_tree

MLA = {"attn_kind": "mla", "num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
MIXED = {"attn_kind": ["mha_sliding", "mha"], "layer_sliding_window_size": 20}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 64},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [1.5, 3.0, 6.0, 12.0],
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 64,
    },
    "gptj": {"rope_type": "gptj"},
}
SCALINGS["llama4"] = SCALINGS["llama3"] | {"rope_type": "llama4"}


both_managers = pytest.mark.parametrize("manager", ["ropewalk", "tvm"])


def play(checked, moves, trees=False, longest=40):
    """Prefill, decode, mixed batches, forks, pops and removals, in a pool that never fills."""
    rng, page_size = checked.rng, checked.settings["page_size"]
    for new_id in range(moves):
        ids = [int(i) for i in rng.permutation(list(checked.sequences))]
        move = rng.choice(["add", "fork", "pop", "remove", "decode", "decode", "mixed", "tree"])
        batch = ids[: rng.integers(1, 4)]
        if ids and checked.cache.free_pages < 3 * (longest // page_size + 1):
            move = "remove"
        if not ids or move == "add":
            checked.start(new_id, int(rng.integers(1, longest)))
        elif move == "fork":
            checked.fork(ids[0], new_id, int(rng.integers(len(checked.sequences[ids[0]]) + 1)))
            checked.step({ids[0]: 1, new_id: 1})
        elif move == "pop":
            checked.pop(ids[0], int(rng.integers(len(checked.sequences[ids[0]]) + 1)))
            checked.poison_last_page(ids[0])
        elif move == "remove":
            checked.remove(ids[0])
            checked.poison_free_pages()
        elif move == "decode":
            checked.step(dict.fromkeys(ids[: max(checked.cache.free_pages, 1)][:8], 1))
        elif move == "tree" and trees:
            # TVM's manager needs the last sequence to have a real tree.
            forest = {i: random_tree(rng, int(rng.integers(1, longest // 2))) for i in batch}
            forest[batch[-1]] = [-1, -1, *random_tree(rng, 9, first=2)]
            checked.step(forest)
            checked.commit({i: int(rng.integers(-1, len(tree))) for i, tree in forest.items()})
            checked.step(dict.fromkeys(batch, 1))
        else:
            checked.step({i: int(rng.choice([1, rng.integers(2, longest)])) for i in batch})
    checked.check_everything()
    checked.check_no_leak()


@both_managers
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rope_mode", ["none", "normal", "inline"])
def test_history(device, dtype, rope_mode, manager):
    settings = {"dtype": dtype, "rope_mode": rope_mode, "head_dim": 64, "manager": manager}
    checked = CheckedCache(device, "builtins", 1, **settings)
    play(checked, 50, trees=rope_mode != "inline")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [
        (1, 1, 8, 1),
        (5, 1, 72, 3),
        (28, 4, 128, 16),
        (16, 1, 80, 32),
        (2, 2, 256, 7),
        (6, 2, 136, 64),
    ],
)
def test_any_shape(device, heads, kv_heads, head_dim, page_size):
    shape = {"num_qo_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
    settings = {"page_size": page_size, "dtype": "float16", "rope_mode": "normal"}
    play(CheckedCache(device, "builtins", 2, **shape, **settings), 25, trees=True)


@pytest.mark.parametrize(
    ("rope_mode", "manager"), [("normal", None), ("inline", None), ("inline", "tvm")]
)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_partial_rope(device, rope_mode, scaling, manager):
    rope = {"rope_theta": 500.0, "rope_scale": 0.5, "rotary_dim": 8, "manager": manager}
    checked = CheckedCache(device, rope_mode=rope_mode, rope_scaling=SCALINGS[scaling], **rope)
    play(checked, 12)


@pytest.mark.parametrize("scaling", ["dynamic", "longrope"])
def test_length_dependent_scaling_is_fixed_for_the_cache(device, scaling):
    rope = {"rope_mode": "normal", "rotary_dim": 8, "rope_scaling": SCALINGS[scaling]}
    checked = CheckedCache(device, rope_scaling_length=64, **rope)
    checked.start(0, 100)
    checked.check_everything()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rope_mode", ["none", "normal", "inline"])
@pytest.mark.parametrize("window", [1, 5, 20])
def test_history_with_sliding_layers(device, dtype, rope_mode, window):
    settings = MIXED | {"layer_sliding_window_size": window, "page_size": 4, "dtype": dtype}
    checked = CheckedCache(device, "builtins", window, rope_mode=rope_mode, **settings)
    play(checked, 35, trees=rope_mode != "inline")


@pytest.mark.parametrize("rope_mode", ["normal", "inline"])
def test_gemma_3_has_its_own_rope_on_sliding_layers(device, rope_mode):
    rope = {"rope_theta": 1e6, "rope_scaling": SCALINGS["linear"], "rope_mode": rope_mode}
    own = {"sliding_rope_theta": 100.0, "sliding_rope_scale": 0.75}
    play(CheckedCache(device, "builtins", **MIXED, **rope, **own), 25)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [MIXED, {"manager": "tvm"}], ids=["ropewalk", "tvm"])
def test_gemma_2_caps_its_scores(device, dtype, settings):
    scores = {"soft_cap": 0.7, "attn_score_scaling_factor": 1.5}
    play(CheckedCache(device, "builtins", dtype=dtype, **scores, **settings), 25, trees=True)


@both_managers
@pytest.mark.parametrize(
    ("dtype", "scaling"), list(zip(FLOAT_TYPES, ["yarn", None, "gptj"], strict=True))
)
def test_windows_on_sequences(device, dtype, scaling, manager):
    rope = {"rope_mode": "normal", "rotary_dim": 8, "rope_scaling": SCALINGS.get(scaling)}
    rope["manager"] = manager
    checked = CheckedCache(device, "builtins", support_sliding_window=True, dtype=dtype, **rope)
    checked.start(0, 20)
    checked.fork(0, 1, 18)
    checked.add(2, 3, 4)
    for seq_id, size, sinks in [(1, 40, 19), (2, 1, 0), (3, 24, 4), (4, 50, 32)]:
        checked.window(seq_id, size, sinks)
    for longest in [1, 20, 1, 25, 25, 1, 1, 25, 3, 1]:
        checked.step({i: int(checked.rng.integers(1, longest + 1)) for i in range(5)})
        checked.poison_free_pages()
    checked.step({3: 100})
    checked.check_everything()
    checked.check_no_leak()


@both_managers
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_mla_history(device, dtype, manager):
    checked = CheckedCache(device, "builtins", dtype=dtype, num_qo_heads=16, manager=manager, **MLA)
    play(checked, 30, trees=manager == "ropewalk")


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_mla_chunked_prefill_equals_uncompressed_attention(device, dtype):
    """DeepSeek's way: the chunk with full heads, the past through the latents, then a merge."""
    originals = {"mla_original_qk_head_dim": 192, "mla_original_v_head_dim": 128}
    checked = CheckedCache(device, dtype=dtype, num_layers=1, **MLA, **originals)
    cache, rng, past, new, scale = checked.cache, checked.rng, 21, 9, 192**-0.5
    latent = normal(rng, (past + new, 576), dtype)
    q = normal(rng, (new, 4, 192), dtype).astype(np.float64)
    to_k, to_v = rng.standard_normal((2, 4, 512, 128)) / 512**0.5
    compressed, k_rope = np.split(latent.astype(np.float64), [512], axis=1)
    k = np.einsum("tc,hcd->thd", compressed, to_k)
    k = np.concatenate([k, k_rope[:, None].repeat(4, 1)], -1)
    v = np.einsum("tc,hcd->thd", compressed, to_v)
    absorbed = np.concatenate([np.einsum("thd,hcd->thc", q[..., :128], to_k), q[..., 128:]], -1)

    cache.add(0)
    with cache.step([0], [past]):
        cache.append_mla(0, checked.tensor(latent[:past]))
    with cache.step([0], [new]):
        cache.append_mla(0, checked.tensor(latent[past:]))
        out, lse = cache.self_attention(0, *map(checked.tensor, (q, k[past:], v[past:])))
        old, old_lse = cache.cross_attention(0, checked.tensor(absorbed), sm_scale=scale)
        old = checked.tensor(np.einsum("thc,hcd->thd", to_numpy(old).astype(np.float64), to_v))
        builtin("merge_attn_output_inplace")(cache.raw, out, lse, old, old_lse)
    # Rounded on the way: the projected inputs, each part, the projected past, and the merge.
    expected = reference.attention(q, k, v)
    reference.assert_attention_close(out, expected, dtype, lse=lse, roundings=4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_window_decodes_on_either_side_of_a_tile_edge(device, dtype):
    sizes = {"max_total_seq_len": 1200, "head_dim": 128, "num_layers": 1, "rope_mode": "normal"}
    checked = CheckedCache(device, "builtins", support_sliding_window=True, dtype=dtype, **sizes)
    for seq_id, length in enumerate([0, 14, 126, 254, 600]):
        checked.start(seq_id, length)
    checked.window(2, 128)
    checked.window(4, 505, 7)
    for _ in range(4):
        checked.step(dict.fromkeys(range(5), 1))
        checked.poison_free_pages()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_long_sequences(device, dtype):
    sizes = {"max_total_seq_len": 2600, "prefill_chunk_size": 700, "num_layers": 1}
    checked = CheckedCache(device, "builtins", dtype=dtype, head_dim=128, **sizes)
    checked.start(0, 1300)
    checked.fork(0, 1, 1111)
    checked.add(2)
    for batch in [{0: 1, 1: 1}, {0: 1, 2: 300, 1: 1}, {1: 150}, {0: 1, 1: 1, 2: 1}]:
        checked.step(batch)
    checked.step({0: random_tree(checked.rng, 256)})
    checked.commit({0: 255})
    checked.check_everything()


def test_few_tokens_over_a_window_that_is_cut_into_pieces(device):
    sizes = {"max_total_seq_len": 6800, "prefill_chunk_size": 512, "num_layers": 1}
    checked = CheckedCache(
        device, "builtins", dtype="float16", support_sliding_window=True, **sizes
    )
    checked.start(0, 6400)
    checked.window(0, 6300, 5)
    for _ in range(3):
        checked.step({0: 21})


def test_few_tokens_over_a_past_that_is_cut_into_pieces(device):
    window = MIXED | {"layer_sliding_window_size": 6800}
    sizes = {"max_total_seq_len": 8192, "prefill_chunk_size": 512, "head_dim": 64}
    checked = CheckedCache(device, dtype="float16", rope_mode="normal", **window, **sizes)
    checked.start(0, 6400)
    checked.step({0: random_tree(checked.rng, 30)})
    checked.step({0: random_tree(checked.rng, 40, 30)})
    checked.commit({0: -1})
    checked.step({0: 500})
    checked.fork(0, 1, 6850)
    checked.step({0: 25, 1: 40})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("forked", [False, True])
def test_tree_grown_in_several_rounds(device, dtype, forked):
    checked = CheckedCache(device, dtype=dtype, rope_mode="normal")
    checked.start(0, 37)
    checked.fork(0, 1, 20) if forked else checked.start(1, 5)
    nodes = 0
    for size in [3, 1, 20, 1]:
        checked.step({i: random_tree(checked.rng, size, nodes) for i in (0, 1)})
        nodes += size
    checked.commit({0: 24, 1: 9})
    checked.check_everything()


@pytest.mark.parametrize("rope_mode", ["none", "inline"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("local", [{"window": 20}, {"chunk": 24}])
def test_split_and_shared_attention(device, dtype, rope_mode, local):
    checked = CheckedCache(device, dtype=dtype, rope_mode=rope_mode, layers=[local, {}])
    cache = checked.cache

    def check(layer, q, k, v, expected):
        scale, inputs = 0.25 / (layer + 1), [checked.tensor(x) for x in (q, k, v)]
        lengths = list(batch.values())
        shared = cache.attention_with_shared_kv(layer, *inputs, sm_scale=scale)
        checked.assert_close(shared, expected, lengths)
        out, lse = cache.cross_attention(layer, inputs[0], sm_scale=scale)
        keys = "all" if max(lengths) == 1 else "past"
        paged = checked.expected(layer, batch, lengths, q, scale, keys)
        checked.assert_close(out, paged, lengths, lse)
        out, lse = cache.self_attention(layer, *inputs, sm_scale=scale)
        new = checked.expected(layer, batch, lengths, q, scale, "new")
        checked.assert_close(out, new, lengths, lse)
        out, lse = cache.cross_attention(layer, inputs[0], sm_scale=scale)
        past = checked.expected(layer, batch, lengths, q, scale, "past")
        checked.assert_close(out, past, lengths, lse)

    checked.add(0, 2)
    batch = {0: 45}
    checked.step(batch, after_layer=check)
    checked.fork(0, 1, 35)
    for batch in [{0: 30, 1: 2, 2: 25}, {0: 1, 1: 1, 2: 1}, {1: 1}]:
        checked.step(batch, after_layer=check)


@pytest.mark.parametrize("settings", [{}, MLA], ids=["mha", "mla"])
def test_stored_keys_read_back_exactly(device, settings):
    checked = CheckedCache(device, dtype="bfloat16", **settings)
    checked.start(0, 40)
    checked.fork(0, 1, 21)
    sequence = checked.sequences[1]
    if settings:
        latent = empty((2, 18, 576), "bfloat16", device)
        builtin("debug_get_kv_mla")(checked.cache.raw, 1, 3, 21, latent)
        assert_same_bits(latent, checked.tensor(sequence.k[:, 3:, 0]))
        return
    k, v = (empty((2, 18, 2, 16), "bfloat16", device) for _ in range(2))
    builtin("debug_get_kv")(checked.cache.raw, 1, 3, 21, k, v)
    assert_same_bits(k, checked.tensor(sequence.k[:, 3:]))
    assert_same_bits(v, checked.tensor(sequence.v[:, 3:]))


def test_two_caches_on_two_threads(device):
    settings = [
        {"dtype": "float16", "rope_mode": "normal", "head_dim": 64},
        {"dtype": "bfloat16", "rope_mode": "normal", "sliding_rope_theta": 50.0, **MIXED},
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda s: play(CheckedCache(device, **s), 60, trees=True), settings))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16", "rope_mode": "normal", "head_dim": 128},
        {"dtype": "bfloat16", "head_dim": 64, "soft_cap": 2.0},
        {"dtype": "float32", "rope_mode": "normal", "page_size": 3},
        {"dtype": "float16", "rope_mode": "inline", "rotary_dim": 32, "head_dim": 72},
        {"dtype": "float16", "rope_mode": "normal", "head_dim": 256, **MIXED},
        {"dtype": "bfloat16", "rope_mode": "inline", "head_dim": 64, **MIXED},
        {"dtype": "float16", "rope_mode": "inline", "head_dim": 64, "support_sliding_window": True},
        {"dtype": "float16", "num_qo_heads": 16, **MLA},
        {"dtype": "float16", "head_dim": 64, "kv_dtype": FP8, "sinks": True, "chunk": 12},
        {"dtype": "float16", "rope_mode": "normal", "head_dim": 64, "manager": "tvm"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_every_kernel_briefly(device, settings):
    checked = CheckedCache(device, max_total_seq_len=112, **settings)
    checked.start(0, 21)
    checked.fork(0, 1, 19)
    if "support_sliding_window" in settings:
        checked.window(1, 22, 18)
    checked.step({0: 5, 1: 6})
    checked.step({0: 1, 1: 1})
    if settings.get("rope_mode") == "inline" or "v_head_dim" in settings:
        return
    checked.step({0: [-1, 0, 0, 2], 1: [-1, -1]})
    checked.commit({0: 3, 1: 1})
    if not settings.keys() & {"attn_kind", "kv_dtype", "manager"}:
        checked.step({0: [-1, 0, 0], 1: [-1]})
        checked.step({0: [1, 2], 1: [0]})
        checked.commit({0: -1, 1: -1})
        k, v = (empty(checked.sequences[0].k.shape, checked.dtype, device) for _ in range(2))
        builtin("debug_get_kv")(checked.cache.raw, 0, 0, len(checked.sequences[0]), k, v)
        assert_same_bits(v, checked.tensor(checked.sequences[0].v))
    checked.step({0: 1, 1: 1})
