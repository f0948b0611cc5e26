"""A sequence's bits depend on its own data and lengths, and on nothing else."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arrays import assert_same_bits
from attention_batch import Batch, Case, make_sequence, make_sequences
from attention_cases import MLA, TINY_CASES
from sample_calls import CALLS

LENGTHS = ((1, 2500), (1, 7), (3, 1100), (0, 30), (17, 40), (150, 420), (2, 0), (1, 257))
SETTINGS = {
    "float16": {"dim": 128, "heads": (8, 2)},
    "bfloat16": {"dtype": "bfloat16", "heads": (3, 3)},
    "float32": {"dtype": "float32"},
    "ragged": {"layout": "ragged", "dim": 128},
    "options": {"heads": (7, 1), "dim": 72, "window": 300, "soft_cap": 5.0, "sinks": True},
    "rising": {"scores": "rising", "page_size": 3},
    "fp8": {"fp8": True, "layout": "pair", "dim": 128},
    "mla": {"heads": (4, 1), **MLA},
}
every_setting = pytest.mark.parametrize("name", SETTINGS)


def by_sequence(batch):
    out, lse = batch.run()
    return [(out[batch.rows(i)], lse[batch.rows(i)]) for i in range(len(batch.sequences))]


def assert_all_same(results, expected):
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_same_bits(result[0], wanted[0], f"out of sequence {i}")
        assert_same_bits(result[1], wanted[1], f"lse of sequence {i}")


@every_setting
def test_from_run_to_run(device, name):
    batch = Batch(Case(LENGTHS, **SETTINGS[name]), device)
    first = by_sequence(batch)
    for _ in range(3):
        assert_all_same(by_sequence(batch), first)


@every_setting
def test_alone_or_in_a_batch(device, name):
    case = Case(LENGTHS, **SETTINGS[name])
    batch = Batch(case, device)
    alone = [by_sequence(Batch(case, device, [sequence]))[0] for sequence in batch.sequences]
    assert_all_same(alone, by_sequence(batch))


@every_setting
def test_in_any_order_and_on_any_pages(device, name):
    case = Case(LENGTHS, **SETTINGS[name])
    batch = Batch(case, device)
    expected = by_sequence(batch)
    for seed in (1, 2):
        order = np.random.default_rng(seed).permutation(len(LENGTHS))
        moved = Batch(case, device, [batch.sequences[i] for i in order], placement=seed)
        assert_all_same(by_sequence(moved), [expected[i] for i in order])


@every_setting
def test_whatever_the_strides_and_index_width(device, name):
    case = Case(LENGTHS, **SETTINGS[name])
    other = case.but(strided=True, index="int64")
    assert_all_same(by_sequence(Batch(other, device)), by_sequence(Batch(case, device)))


@pytest.mark.parametrize("layout", ["ragged", "paged", "pair", "mla"])
@pytest.mark.parametrize("others", [63, 400])
def test_one_decode_row_among_many(device, layout, others):
    case = Case(((1, 4096),), layout, heads=(8, 2))
    [sequence] = make_sequences(case)
    rng = np.random.default_rng(1)
    crowd = [make_sequence(case, rng, 1, keys) for keys in rng.integers(1, 40000 // others, others)]
    crowd.insert(others // 2, sequence)
    among = by_sequence(Batch(case, device, crowd))[others // 2]
    assert_all_same([among], by_sequence(Batch(case, device, [sequence])))


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [(8, 2), (2, 2), (7, 1)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "keys"), [(3, 2900), (4, 900), (8, 1535), (8, 1536), (40, 4000)]
)
def test_among_empty_sequences_that_make_the_batch_look_like_a_decode(heads, tokens, keys):
    case = Case(((tokens, keys), *[(0, 0)] * 50), heads=heads, dim=128)
    batch = Batch(case, "cuda")
    batch.check(*batch.run_guarded())
    assert_all_same(by_sequence(batch)[:1], by_sequence(Batch(case, "cuda", batch.sequences[:1])))


@pytest.mark.cuda
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 512), (512, 128), (128, 128), (256, 40)])
def test_workers_that_begin_within_a_group_of_splits(dim, v_dim):
    case = Case(((1, 1024),) * 8, "pair", heads=(9, 9), dim=dim, v_dim=v_dim)
    batch = Batch(case, "cuda")
    batch.check(*batch.run_guarded())
    assert_all_same(by_sequence(batch)[:1], by_sequence(Batch(case, "cuda", batch.sequences[:1])))


@pytest.mark.cuda
@pytest.mark.parametrize("copies", [3, 7, 12, 20, 37])
@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (700, {"heads": (16, 1), **MLA}),
        (3900, {"heads": (13, 1), **MLA}),
        (1500, {"heads": (48, 4), "dim": 128}),
        (1500, {"heads": (112, 4), "dim": 64}),
    ],
)
def test_decodes_of_several_blocks_of_rows_however_workers_share_them(keys, settings, copies):
    case = Case(((1, keys),), **settings)
    alone = Batch(case, "cuda")
    alone.check(*alone.run_guarded())
    many = Batch(case, "cuda", list(alone.sequences) * copies)
    assert_all_same(by_sequence(many), by_sequence(alone) * copies)


def test_kv_splits_in_parallel_or_in_series(device):
    parallel, serial = (Batch(TINY_CASES[x], device) for x in ("tiny-splits", "tiny-splits-serial"))
    assert_all_same(by_sequence(parallel), by_sequence(serial)[:1])


SHORT_SPLITS = """
from attention_batch import Batch, Case
from attention_cases import MLA
from digests import digest

for case in (
    Case(((5, 1000), (1, 70), (40, 700)), heads=(8, 2), dim=128),
    Case(((1, 2000), (1, 300)), heads=(16, 1), **MLA),
    Case(((1, 1500),), heads=(128, 1), **MLA),
):
    batch = Batch(case, "cuda")
    results = batch.run_guarded()
    batch.check(*results)
    print(digest(results))
"""


def short_splits(setting):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"ROPEWALK_BATCH_INVARIANT": setting, "PYTHONPATH": path}
    command = [sys.executable, "-c", SHORT_SPLITS]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.cuda
def test_without_batch_invariance_a_small_batch_is_split_further():
    with ThreadPoolExecutor() as pool:
        on, off, wrong = pool.map(short_splits, ["1", "0", "no"])
    assert on.returncode == off.returncode == 0, on.stderr + off.stderr
    assert on.stdout.split()[0] != off.stdout.split()[0]
    assert 'ROPEWALK_BATCH_INVARIANT is "no"; expected 1 or 0' in wrong.stderr


@pytest.mark.parametrize("name", ["apply_rope_pos_ids", "rotary_embedding", "merge_states"])
def test_a_token_alone_or_among_many(device, name):
    call = CALLS[name]
    per_token = set(call.names("ifV")) - {"cos_sin_cache"}

    def results(tokens):
        picked = {n: call.arguments[n][tokens] for n in per_token}
        return call._replace(arguments=call.arguments | picked).results(device)

    for many, one in zip(results(np.arange(3000) % 48), results([5]), strict=True):
        assert_same_bits(many[5::48], np.repeat(one, len(many[5::48]), axis=0))
