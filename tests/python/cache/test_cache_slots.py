"""The slots as global functions, called directly with TVM's own argument lists."""

import numpy as np
import pytest
import tvm_ffi

import reference
import ropewalk
from arrays import assert_same_bits, indptr, normal, rounded, to_numpy, to_torch
from cache_model import SMALL, CheckedCache, empty

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 32, 8
NO_ROPE = 0, 1.0, 1e4
SCALE = 0.2

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float16"])


def slot(name):
    return tvm_ffi.get_global_func(f"ropewalk.{name}")


class Pool:
    """Sequences on shuffled pages, with NaN in every other slot."""

    def __init__(self, device, dtype, lengths, dim=DIM):
        self.device, self.dtype, self.rng = device, dtype, np.random.default_rng(0)
        counts = [-(-length // PAGE) for length in lengths]
        self.page_indptr, self.page_ids = indptr(counts), self.rng.permutation(sum(counts) + 1)[1:]
        self.last = [(length - 1) % PAGE + 1 if length else 0 for length in lengths]
        self.host = rounded(np.full((sum(counts) + 1, 2, KV_HEADS, PAGE, dim), np.nan), dtype)
        self.k, self.v = ([self.random(n, KV_HEADS, dim) for n in lengths] for _ in "kv")
        for sequence, length in enumerate(lengths):
            pages, slots = np.divmod(self.slots(sequence, length), PAGE)
            self.host[pages, 0, :, slots] = self.k[sequence]
            self.host[pages, 1, :, slots] = self.v[sequence]
        self.pages = self.tensor(self.host)

    def slots(self, sequence, count):
        pages, slots = np.divmod(np.arange(count), PAGE)
        return self.page_ids[self.page_indptr[sequence] + pages] * PAGE + slots

    def random(self, *shape):
        return normal(self.rng, shape, self.dtype)

    def tensor(self, values):
        return to_torch(values, self.device, self.dtype)

    def indices(self, values):
        return to_torch(np.asarray(values, "int32"), self.device)

    def table(self, *more_rows):
        length_info = [self.last, *more_rows] if more_rows else self.last
        return self.pages, *map(self.indices, (self.page_indptr, self.page_ids, length_info))

    def results(self, rows, dim=DIM):
        lse = to_torch(np.full((rows, HEADS), np.nan), self.device, "float32")
        return self.tensor(np.full((rows, HEADS, dim), np.nan)), lse

    def check(self, results, expected, roundings=1):
        out, lse = results
        expected = reference.concatenate(expected)
        reference.assert_attention_close(out, expected, self.dtype, lse=lse, roundings=roundings)


@pytest.mark.parametrize("apply", [0, 1])
def test_split_rotary(device, dtype, apply):
    pool, positions = Pool(device, dtype, []), [0, 131_071, 5]
    qkv = pool.random(3, HEADS + 2 * KV_HEADS, DIM)
    parts = np.split(qkv, [HEADS, HEADS + KV_HEADS], axis=1)
    outputs = [pool.tensor(np.zeros(part.shape)) for part in parts]
    slot("split_rotary")(pool.tensor(qkv), pool.indices(positions), *outputs, apply)
    for index, (output, part) in enumerate(zip(outputs, parts, strict=True)):
        if apply and index < 2:
            reference.assert_rope_close(output, reference.rope(part, positions), dtype)
        else:
            assert_same_bits(output, part)


def test_append_skips_padding_and_reads_back(device, dtype):
    pool = Pool(device, dtype, [20])
    k, v = pool.random(2, 3, KV_HEADS, DIM)
    slot("append")(pool.pages, pool.tensor(k), pool.tensor(v), pool.indices([9, -1, 0]))
    for token, (page, index) in {0: (1, 1), 2: (0, 0)}.items():
        pool.host[page, :, :, index] = k[token], v[token]
    assert_same_bits(pool.pages, pool.host)

    k_out, v_out = (pool.tensor(np.zeros((2, 2, KV_HEADS, DIM))) for _ in "kv")
    slot("debug_get_kv")(pool.pages, pool.indices([0, 9]), k_out, v_out, 1)
    for output, stored in [(k_out, k), (v_out, v)]:
        assert_same_bits(output, np.stack([np.zeros_like(stored[:2]), stored[[2, 0]]]))


def test_copy_page_and_compact(device, dtype):
    pool = Pool(device, dtype, [32])
    slot("copy_page")(pool.pages, 1, 3, 5)
    pool.host[3, :, :, :5] = pool.host[1, :, :, :5]
    # The second move overwrites the source of the first, and the last argument is stale.
    moves = [[10, 17, 30], [9, 10, 24]]
    slot("compact")(pool.pages, pool.indices([0, 2, 2, 3]), pool.indices(moves), 99)
    for source, target in zip(*moves, strict=True):
        pool.host[target // PAGE, :, :, target % PAGE] = pool.host[
            source // PAGE, :, :, source % PAGE
        ]
    assert_same_bits(pool.pages, pool.host)


@pytest.mark.parametrize("inline", [0, 1])
def test_ragged(device, dtype, inline):
    pool, starts = Pool(device, dtype, [3, 20]), [7, 100]
    q = [pool.random(n, HEADS, DIM) for n in (3, 20)]
    positions = [start + np.arange(len(rows)) for start, rows in zip(starts, q, strict=True)]
    flat_q, k, v = (pool.tensor(np.concatenate(x)) for x in (q, pool.k, pool.v))
    bounds, results = pool.indices([0, 3, 23]), pool.results(23)
    places = pool.indices(np.concatenate(positions)), pool.indices(starts)
    slot("ragged")(flat_q, bounds, k, v, bounds, *places, *results, 1, inline, 0.5, 300.0, SCALE)

    def turned(x, sequence):
        return (
            reference.rope(x, positions[sequence], theta=300, position_scale=0.5) if inline else x
        )

    expected = [
        reference.attention(turned(q[i], i), turned(pool.k[i], i), pool.v[i], sm_scale=SCALE)
        for i in range(2)
    ]
    pool.check(results, expected, 1 + inline)


@pytest.mark.parametrize("causal", [0, 1])
def test_prefill_with_an_empty_entry_and_a_byte_offset(device, dtype, causal):
    import tvm

    pool = Pool(device, dtype, [0, 21])
    q, results = pool.random(5, HEADS, DIM), pool.results(5)
    if device == "cuda":
        ropewalk._library.load_tvm_cuda_runtime()
    buffer = tvm.runtime.tensor(np.array([9, 9, 9, 9, 0, 2, 5], "int32"), tvm.device(device))
    bounds = buffer._create_view((3,), "int32", 16)
    places = pool.indices([0, 0]), pool.indices([0] * 5)
    slot("prefill")(
        pool.tensor(q), bounds, *pool.table(), *places, *results, causal, *NO_ROPE, SCALE
    )
    expected = [
        reference.attention(rows, k, v, causal=causal, sm_scale=SCALE)
        for rows, k, v in zip((q[:2], q[2:]), pool.k, pool.v, strict=True)
    ]
    pool.check(results, expected)


@pytest.mark.parametrize("name", ["decode", "decode_sw", "prefill_sw"])
def test_one_row_each(device, dtype, name):
    pool = Pool(device, dtype, [1, 30])
    q, results = pool.random(2, HEADS, DIM), pool.results(2)
    table, kept = pool.table(), np.arange(30)
    if name != "decode":
        table, kept = pool.table([0, 11], [0, 3]), np.r_[0:3, 11:30]
    places = pool.indices([0, 4]), pool.indices([0, 50])
    bounds, causal = ([pool.indices([0, 1, 2])], [0]) if name == "prefill_sw" else ([], [])
    slot(name)(pool.tensor(q), *bounds, *table, *places, *results, *causal, 1, 1.0, 1e4, SCALE)
    k = reference.rope(pool.k[1][kept], 4 + np.arange(len(kept)))
    expected = [
        reference.attention(q[:1], pool.k[0], pool.v[0], sm_scale=SCALE),
        reference.attention(reference.rope(q[1:], [50]), k, pool.v[1][kept], sm_scale=SCALE),
    ]
    pool.check(results, expected, 2)


def test_prefill_sw_takes_causal_to_mean_a_layers_window(device, dtype):
    pool = Pool(device, dtype, [1024])
    q, results = pool.random(3, HEADS, DIM), pool.results(3)
    places = pool.indices([0]), pool.indices([1024, 1025, 1026])
    arguments = pool.tensor(q), pool.indices([0, 3]), *pool.table([0], [0]), *places, *results
    slot("prefill_sw")(*arguments, 1, *NO_ROPE, SCALE)
    mask = np.arange(1024) > np.arange(3)[:, None]
    pool.check(results, [reference.attention(q, *pool.k, *pool.v, mask=mask, sm_scale=SCALE)])


def test_trees(device, dtype):
    pool = Pool(device, dtype, [14])
    q, (k,), (v,) = pool.random(4, HEADS, DIM), pool.k, pool.v
    tree = pool.indices([0, 4]), pool.indices([[0, 4], [1, 3], [3, 4], [2, 3]])
    mask = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]], bool)

    results, own = pool.results(4), (pool.tensor(k[10:]), pool.tensor(v[10:]))
    arguments = pool.tensor(q), tree[0], *own, tree[0], pool.indices([10, 11, 11, 12])
    slot("tree_ragged")(*arguments, *tree, *results, *NO_ROPE, SCALE)
    pool.check(results, [reference.attention(q, k[10:], v[10:], mask=mask, sm_scale=SCALE)])

    results, places = pool.results(2), (pool.indices([0]), pool.indices([11, 12]))
    arguments = pool.tensor(q[2:]), pool.indices([0, 2]), *pool.table(), *places
    slot("tree_paged")(*arguments, *results, *NO_ROPE, SCALE, *tree)
    mask = np.hstack([np.ones((2, 10), bool), mask[2:]])
    pool.check(results, [reference.attention(q[2:], k, v, mask=mask, sm_scale=SCALE)])


def test_mla(device, dtype):
    pool = Pool(device, dtype, [])
    pages = pool.tensor(np.full((3, PAGE, 576), np.nan))
    kv, q, results = pool.random(11, 576), pool.random(2, HEADS, 576), pool.results(2, 512)
    slot("append_mla")(pages, pool.tensor(kv), pool.indices([*range(16, 24), 8, 9, 10]))
    slot("copy_page")(pages, 1, 0, 3)
    table = map(pool.indices, ([0, 2], [2, 0], [3]))
    slot("mla")(pool.tensor(q), pool.indices([0, 2]), pages, *table, *results, 0, 0.05)
    k = kv[:, None]
    pool.check(results, [reference.attention(q, k, k[..., :512], causal=False, sm_scale=0.05)])
    stored = pool.tensor(np.zeros((1, 2, 576)))
    slot("debug_get_kv_mla")(pages, pool.indices([17, 2]), stored, 0)
    assert_same_bits(stored, kv[None, [1, 10]])


def test_merge_is_base_2_and_keeps_empty_rows_empty(device, dtype):
    pool, nothing = Pool(device, dtype, []), -np.inf
    out, other = (pool.tensor(np.tile(x, (1, 8, 1)).T) for x in ([1, 0, 0], [0, 0, 3]))
    lse, other_lse = (
        to_torch(np.array(x)[:, None], device, "float32")
        for x in ([2, nothing, nothing], [0, nothing, -9e4])
    )
    slot("merge")(out.view(3, 1, 8), lse, other.view(3, 1, 8), other_lse)
    np.testing.assert_allclose(to_numpy(out)[:, 0, 0], [0.8, 0, 3], rtol=1e-3)
    np.testing.assert_allclose(to_numpy(lse)[:, 0], [np.log2(5), nothing, -9e4], rtol=1e-6)


def test_bad_arguments_are_named_and_nothing_is_written(device, dtype):
    pool = Pool(device, dtype, [20])
    k, slots = pool.tensor(pool.random(3, KV_HEADS, DIM)), pool.indices([0, 1, 2])
    for name, arguments, message in [
        ("append", (pool.pages, k, k), "3 arguments, expected 4"),
        ("append", (pool.pages, k, k[:2], slots), r"\bv "),
        ("append", (pool.pages, k, k.double(), slots), "v .*float64"),
        ("append", (pool.pages, k, k, slots.float()), "position_map .*float32"),
        ("append", (pool.pages, pool.pages[0, :, :, 0], k[:2], slots[:2]), "overlaps"),
        ("copy_page", (pool.pages, 0, 2**32, 1), "target_page is 4294967296"),
        ("copy_page", (pool.pages, 0, 1, PAGE + 1), "count is 9"),
        ("debug_get_kv", (pool.pages, slots, k[None], k[None].clone(), 1), "layer is 1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"ropewalk.{name}: .*{message}"):
            slot(name)(*arguments)
    assert_same_bits(pool.pages, pool.host)


def test_the_globals_can_fill_tvms_cache(device, dtype):
    CheckedCache(device)  # loads TVM's CUDA runtime
    names = "ragged prefill decode prefill_sw decode_sw tree_paged tree_ragged mla"
    raw = tvm_ffi.get_global_func("vm.builtin.paged_attention_kv_cache_create")(
        *(tvm_ffi.Shape(x) for x in ([8, SMALL["max_total_seq_len"], 128, 16, 0], [0, 2])),
        *(4, 2, 16, 16, tvm_ffi.Shape([0, 0]), False, 1, 1.0, 1e4, None, empty(1, dtype, device)),
        *(slot("append"), slot("append_mla"), *(["tirx", slot(name)] for name in names.split())),
        [slot("merge")],
        *map(slot, ["split_rotary", "copy_page", "debug_get_kv", "compact"]),
    )
    checked = CheckedCache(device, "builtins", raw=raw, dtype=dtype, rope_mode="normal")
    checked.start(0, 20)
    checked.fork(0, 1, 18)
    checked.step({0: [-1], 1: [-1, 0, 0]})
    checked.commit({0: 0, 1: 2})
    checked.check_everything()
    with pytest.raises(TypeError, match="expected one from ropewalk"):
        ropewalk.KVCache(raw)
