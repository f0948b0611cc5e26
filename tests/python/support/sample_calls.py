"""One small valid call of each direct function, for the tests that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ropewalk
from arrays import FP8, indptr, normal, to_numpy, to_torch
from attention_batch import block_table, page_table

TOKENS, KEYS, PAGES = 48, 700, 48
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DYNAMIC = {"type": "dynamic", "factor": 2.0, "max_position_embeddings": 16}
MROPE = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}


class Call(NamedTuple):
    function: Callable
    arguments: dict  # NumPy arrays and scalars
    written: tuple = ()

    def names(self, kinds):
        """The tensors whose NumPy kind is among `kinds`: "i" for indices, "fV" for floats."""
        arrays = {n: x for n, x in self.arguments.items() if isinstance(x, np.ndarray)}
        return [name for name, array in arrays.items() if array.dtype.kind in kinds]

    def converted(self, convert):
        return self.arguments | {n: convert(self.arguments[n]) for n in self.names("ifV")}

    def on(self, device):
        return self.converted(lambda array: to_torch(array, device))

    def run(self, arguments):
        """What the call returned and what it wrote, as one list of tensors."""
        returned = self.function(**arguments)
        if not isinstance(returned, tuple):
            returned = () if returned is None else (returned,)
        return [*returned, *(arguments[name] for name in self.written)]

    def results(self, device):
        return [to_numpy(tensor) for tensor in self.run(self.on(device))]


def fused_rope(value, k_buffer, v_buffer, cache_loc, k_scale=None, v_scale=None, **arguments):
    write = ropewalk.FusedSetKVBufferArg(value, k_buffer, v_buffer, k_scale, v_scale, cache_loc)
    ropewalk.apply_rope_with_cos_sin_cache_inplace(**arguments, fused_set_kv_buffer_arg=write)


def normed(function):
    def call(q_weight, k_weight, normalize_v=False, **arguments):
        norm = ropewalk.QKNorm(q_weight, k_weight, 1e-5, 1.0, normalize_v)
        return function(**arguments, qk_norm=norm)

    return call


def pair_attention(pages, v_pages, **arguments):
    return ropewalk.paged_attention(pages=(pages, v_pages), **arguments)


def pair_append(pages, v_pages, **arguments):
    ropewalk.append_paged_kv(pages=(pages, v_pages), **arguments)


def sample_calls(dtype="float16", seed=0):
    """Another seed changes every tensor's contents, lengths included, and no shape."""
    rng = np.random.default_rng(seed)

    def floats(*shape, dtype=dtype):
        return normal(rng, shape, dtype)

    def indices(values):
        return np.asarray(values, np.int32)

    starts = indptr(np.roll([1, 3, 44], seed))
    lengths = np.roll([570, 30, 100], seed)
    page_indptr, page_indices, last_page_len, _ = page_table(lengths, 16, seed)
    table = {
        "page_indptr": page_indptr,
        "page_indices": indices(page_indices),
        "last_page_len": indices(last_page_len),
    }
    q, k, v = floats(TOKENS, 4, 64), floats(TOKENS, 2, 64), floats(TOKENS, 2, 64)
    positions = indices(rng.integers(0, 100, TOKENS))
    by_id = {"q": q, "k": k, "pos_ids": positions}
    by_request = {"q": q, "k": k, "indptr": starts, "offsets": indices(rng.integers(0, 99, 3))}
    by_table = {"positions": positions, "query": q.reshape(TOKENS, -1), "key": k, "head_size": 64}
    by_table["cos_sin_cache"] = ropewalk.cos_sin_cache(32, 100, 500.0 + seed)
    buffers = {"value": v, "k_buffer": floats(60, 2, 64), "v_buffer": floats(60, 128)}
    buffers["cache_loc"] = indices(rng.permutation(61)[:TOKENS] - 1)

    queries = {"q": q, "q_indptr": starts, "return_lse": True}
    ragged = queries | {"k": floats(KEYS, 2, 64), "v": floats(KEYS, 2, 64)}
    ragged |= {"kv_indptr": indptr(lengths), "sinks": floats(4, dtype="float32")}
    paged = table | {"pages": floats(PAGES, 2, 2, 16, 64)}
    stored = {"dtype": dtype if dtype == "float32" else FP8}
    pair = table | {name: floats(PAGES, 2, 16, 64, **stored) for name in ("pages", "v_pages")}
    if dtype != "float32":
        pair |= {"k_scale": 0.5, "v_scale": 0.25}
    latent = table | {"pages": floats(PAGES, 16, 64)}
    mla = queries | latent | {"v_head_dim": 48}
    new = {"k": k, "v": v, "append_indptr": starts}
    states = {"out_a": q, "out_b": floats(TOKENS, 4, 64)}
    states |= {name: floats(TOKENS, 4, dtype="float32") for name in ("lse_a", "lse_b")}
    out = {"out": floats(TOKENS, 4, 64)}
    weights = {"q_weight": v[0, 0].copy(), "k_weight": v[0, 1].copy()}
    axes = np.stack([positions, positions[::-1], positions // 2])

    calls = {
        "apply_rope_pos_ids": (by_id | {"rope_scaling": YARN},),
        "apply_rope_pos_ids_inplace": (by_id | {"rope_scaling": DYNAMIC}, ("q", "k")),
        "apply_rope": (by_request | {"rotary_dim": 32, "rope_scale": 2.0},),
        "apply_rope_inplace": (by_request | {"interleave": True}, ("q", "k")),
        "rotary_embedding": (by_table, ("query", "key")),
        "rotary_embedding-no-key": (by_table | {"key": None}, ("query",)),
        "apply_rope_with_cos_sin_cache": (by_table | {"is_neox": False},),
        "apply_rope_with_cos_sin_cache_inplace": (by_table, ("query", "key")),
        "apply_rope_with_cos_sin_cache_inplace-fused": (
            by_table | buffers,
            ("query", "key", "k_buffer", "v_buffer"),
        ),
        "apply_rope_pos_ids-normed": (
            by_id | weights | {"pos_ids": axes, "rope_scaling": {"mrope_section": [8, 12, 12]}},
        ),
        "apply_rope_with_cos_sin_cache_inplace-normed": (
            by_table | buffers | weights | {"positions": axes, "mrope": MROPE, "normalize_v": True},
            ("query", "key", "k_buffer", "v_buffer"),
        ),
        "ragged_attention": (ragged,),
        "ragged_attention-out": (ragged | out | {"return_lse": False}, ("out",)),
        "paged_attention": (queries | paged | {"window": 300, "return_lse": False},),
        "paged_attention-pair": (queries | pair | out | {"soft_cap": 9.0}, ("out",)),
        "mla_attention": (mla,),
        "mla_attention-out": (mla | {"out": floats(TOKENS, 4, 48)}, ("out",)),
        "append_paged_kv": (new | paged, ("pages",)),
        "append_paged_kv-pair": (new | pair, ("pages", "v_pages")),
        "append_paged_kv-mla": (new | latent | {"k": floats(TOKENS, 64), "v": None}, ("pages",)),
        "merge_states": (states,),
        "merge_states-out": (states | out, ("out",)),
    }
    # Drawn last, so that the calls above keep their numbers and their digests.
    blocks = {
        "block_table": indices(block_table(page_indptr, page_indices)[:, 1:]),
        "kv_lens": indices(lengths),
    }
    blocks["pages"] = paged["pages"]
    masks = {"spans": indices([[[seed, 25], [560, 569]]] * 3), "chunk": 256}
    masks["alibi_slopes"] = abs(floats(3, 4, dtype="float32"))
    dense = {"q": floats(3, 4, 20, 64), "k": floats(3, 2, 70, 64), "v": floats(3, 2, 70, 64)}
    dense |= {"bias": floats(3, 4, 20, 70), "window_right": 2, "causal": False, "return_lse": True}
    dense |= {
        "kv_starts": indices(rng.integers(0, 9, 3)),
        "kv_lens": indices(rng.integers(40, 70, 3)),
    }
    calls |= {
        "paged_attention-blocks": (queries | blocks | masks,),
        "dense_attention-lengths": (dense,),
        "dense_attention-out": (dense | masks | {"out": floats(3, 4, 20, 64)}, ("out",)),
        "append_paged_kv-blocks": (new | blocks, ("pages",)),
    }
    wrappers = {
        "apply_rope_with_cos_sin_cache_inplace-fused": fused_rope,
        "apply_rope_pos_ids-normed": normed(ropewalk.apply_rope_pos_ids),
        "apply_rope_with_cos_sin_cache_inplace-normed": normed(fused_rope),
        "paged_attention-pair": pair_attention,
        "append_paged_kv-pair": pair_append,
    }
    return {
        name: Call(wrappers.get(name) or getattr(ropewalk, function_of(name)), *rest)
        for name, rest in calls.items()
    }


def function_of(name):
    return name.partition("-")[0]


CALLS = sample_calls()
